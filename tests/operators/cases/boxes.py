"""Region pooling and non-maximum suppression."""

import numpy as np

from tests.operators.harness import Case, Tensor, floats, given, image, integers
from wgtorch.ops.detection import NMS

SINGLE = {"precisions": ["float32"]}
ALIGN = "torchvision.roi_align.default"
# Inside, over every edge, smaller than a pixel, and inside out.
REGIONS = given([[0, 1, 1.5, 8, 9], [1, -7, -5, 31, 27.5], [1, 3, 3, 3.25, 3.5], [0, 9, 8, 2, 1]])


def boxes(*shape, field=40):
    """Whole coordinates, so that many overlaps are exactly at the threshold."""

    def fill(random, size):
        corners = random.integers(0, field, (*shape, 2))
        return np.concatenate([corners, corners + random.integers(0, 12, corners.shape)], -1)

    return Tensor((*shape, 4), "float32", fill)


CASES = [
    Case(ALIGN, image(2, 5, 11, 13), REGIONS, 0.5, 3, 2, -1, True),
    Case(ALIGN, floats(2, 4, 11, 13), REGIONS, 1.0, 2, 3, 2, False, **SINGLE),
    Case(NMS, boxes(2, 301), floats(2, 301), integers(2, 301, low=0, high=3), 0.5, 290, -0.5),
    # So long a list takes two launches.
    Case(NMS, boxes(3500, field=25), floats(3500), None, 0.3, 2048, None, **SINGLE),
]
