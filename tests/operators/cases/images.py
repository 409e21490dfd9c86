"""Pooling, resizing and grid sampling."""

import numpy as np

from tests.operators.harness import Case, floats, given, image, integers

SINGLE = {"precisions": ["float32"]}
INF, NAN = float("inf"), float("nan")
SPECIAL = given(np.resize([1, NAN, 3, NAN, -INF, -INF, 0, INF, -INF, -INF, -INF], (1, 2, 4, 5)))
TIED = integers(1, 2, 19, 23, low=0, high=60, dtype="float32")

POOLING = [
    Case("max_pool2d_with_indices", image(2, 8, 11, 13), [3, 3], [2, 2], [1, 1]),
    Case("max_pool2d_with_indices", image(1, 4, 7, 7), [5], [1], [2]),
    Case("max_pool2d_with_indices", floats(1, 3, 5, 7), [2, 2], [], [0, 0], [1, 1], True),
    Case("max_pool2d_with_indices", floats(5, 11, 9), [3, 2], [2, 3], [1, 1], [2, 3], True),
    Case("max_pool2d_with_indices", SPECIAL, [1, 2], [1, 1], [0, 1], **SINGLE),
    Case("max_pool2d_with_indices", TIED, [17, 18], [1, 2], [3, 4], **SINGLE),
    Case("max_pool2d_with_indices", integers(1, 3, 5, 7, dtype="int8"), [2, 3], **SINGLE),
    Case("max_pool2d_with_indices", floats(0, 3, 5, 7), [2], **SINGLE),
    Case("max_pool3d_with_indices", floats(2, 3, 5, 7, 6), [2, 3, 2], [2, 1, 3], [1, 1, 0]),
    Case("adaptive_max_pool2d", floats(2, 5, 11, 7), [4, 9]),
    Case("adaptive_max_pool3d", floats(3, 6, 7, 5), [2, 3, 1]),
    Case("avg_pool1d", floats(2, 3, 11), [3], [2], [1]),
    Case("avg_pool2d", floats(1, 3, 6, 8), [3, 3], [2, 2], [1, 1], True, True),
    Case("avg_pool2d", image(2, 8, 7, 5), [3, 2], [2, 2], [1, 1], True, False),
    Case("avg_pool2d", floats(3, 7, 5), [2], [], [0], False, True, 3),
    Case("avg_pool2d", floats(1, 2, 23, 19), [17, 16], [3, 2], [5, 1], True, False, -7, **SINGLE),
    Case("avg_pool2d", floats(1, 1, 301, 299, mean=20), [300, 290], [1, 5]),
    Case("avg_pool3d", floats(1, 3, 5, 7, 6), [2, 3, 2], [2, 1, 3], [1, 1, 0], True),
    Case("adaptive_avg_pool1d", floats(3, 11), [4]),
    Case("_adaptive_avg_pool2d", image(2, 5, 11, 6), [7, 3]),
    Case("_adaptive_avg_pool2d", floats(1, 2, 3, 47), [8, 2]),
    Case("_adaptive_avg_pool2d", floats(1, 2, 43, 47), [2, 3], **SINGLE),
    Case("_adaptive_avg_pool3d", floats(1, 3, 5, 7, 4), [3, 2, 4]),
]

RESIZING = [
    Case("upsample_nearest1d.vec", floats(2, 3, 14), [46], None),
    Case("upsample_nearest2d.vec", image(2, 8, 5, 3), None, [2, 2]),
    Case("upsample_nearest2d.vec", floats(1, 3, 7, 11), None, [1.7, 0.6]),
    Case("upsample_nearest2d.vec", integers(1, 3, 7, 5, low=0, dtype="uint8"), [3, 13], None),
    Case("upsample_nearest3d.vec", floats(1, 2, 3, 5, 4), [5, 3, 9], None),
    Case("_upsample_nearest_exact1d.vec", floats(2, 3, 7), None, [2.3]),
    Case("_upsample_nearest_exact2d.vec", floats(1, 3, 7, 11), [13, 5], None),
    Case("_upsample_nearest_exact3d.vec", floats(1, 2, 3, 5, 4), [5, 3, 9], None),
    Case("upsample_linear1d.vec", floats(2, 3, 7), [19], False, None),
    Case("upsample_bilinear2d.vec", image(2, 8, 5, 7), [10, 14], False, None),
    Case("upsample_bilinear2d.vec", image(1, 5, 5, 7), [13, 1], True, None),
    Case("upsample_bilinear2d.vec", floats(1, 3, 11, 7), None, False, [0.6, 1.7]),
    Case("upsample_bilinear2d.vec", floats(1, 3, 5, 7), None, False, [1.1, 2.1], **SINGLE),
    Case("upsample_bilinear2d.vec", floats(1, 3, 1, 1), [3, 2], False, None, **SINGLE),
    Case("upsample_trilinear3d.vec", floats(1, 2, 3, 5, 4), [5, 3, 9], False, None),
    Case("upsample_bicubic2d.vec", floats(2, 3, 5, 7), [13, 4], False, None),
    Case("upsample_bicubic2d.vec", image(1, 4, 5, 7), None, True, [1.7, 2.0]),
    Case("upsample_bicubic2d.vec", floats(1, 3, 5, 7), None, False, [1.1, 2.1], **SINGLE),
    Case("_upsample_bilinear2d_aa.vec", floats(2, 3, 17, 7), [5, 11], False, None),
    Case("_upsample_bilinear2d_aa.vec", floats(1, 3, 17, 7), [5, 7], True, None, **SINGLE),
    Case("_upsample_bicubic2d_aa.vec", floats(1, 5, 17, 13), None, False, [0.3, 1.4]),
    *(
        Case(
            "grid_sampler_2d", image(2, 5, 4, 7), floats(2, 3, 11, 2), mode, pad, corners, **SINGLE
        )
        for mode in range(3)
        for pad in range(3)
        for corners in (False, True)
    ),
    Case("grid_sampler_2d", floats(1, 3, 1, 5), floats(1, 3, 5, 2, scale=3), 0, 2, True),
    Case("grid_sampler_3d", floats(2, 3, 3, 4, 5), floats(2, 2, 3, 5, 3), 0, 0, False),
    Case("grid_sampler_3d", floats(1, 3, 3, 4, 5), floats(1, 2, 3, 5, 3), 1, 2, True, **SINGLE),
]

CASES = POOLING + RESIZING
