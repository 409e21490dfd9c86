"""Ranking, scans, variance and batch norm."""

import numpy as np

from tests.operators.harness import Case, Tensor, bools, floats, given, image, integers, weights

SINGLE = {"precisions": ["float32"]}
INF, NAN = float("inf"), float("nan")
SPECIAL = given([[1, NAN, -INF, -NAN, INF], [-INF] * 5, [-0.0, 0.0, -1, -0.0, -1]])
EXTREMES = given([0, -(2**31), 2**31 - 1, -(2**31), 5], "int32")


def distinct(*shape):
    """No ties, even in float16 if there are at most 4096: torch leaves their order open."""
    return Tensor(shape, "float32", lambda random, size: random.permutation(np.prod(size)) - 2048)


def positive(*shape, **options):
    return Tensor(shape, "float32", lambda random, size: random.uniform(0.1, 2, size), **options)


RANKING = [
    *(
        case
        for kind in ("max", "min")
        for case in (
            Case(f"{kind}.dim", image(2, 21, 3, 5), 1),
            Case(f"{kind}.dim", SPECIAL, -1, True, **SINGLE),
            Case(f"arg{kind}", integers(3, 4999, 2, low=0, high=300), 1, **SINGLE),
            Case(f"arg{kind}", image(2, 3, 5, 7), None, True, **SINGLE),
            Case(f"arg{kind}", EXTREMES, 0, **SINGLE),
            Case(kind, floats(3, 5)),
        )
    ),
    Case("max.dim", floats(), 0, **SINGLE),
    Case("topk", distinct(3, 131, 2), 7, 1),
    Case("topk", distinct(2, 8401), 300, -1, False, **SINGLE),
    Case("topk", distinct(3, 500), 1, **SINGLE),
    Case("topk", floats(3, 70), 0, **SINGLE),
    Case("sort", distinct(5, 3), 0, True),
    Case("sort", floats(0, 3), 0, **SINGLE),
    Case("sort.stable", integers(2, 1201), True, -1, True, **SINGLE),
    *(Case("sort.stable", SPECIAL, True, 1, down, **SINGLE) for down in (False, True)),
    Case("sort.stable", EXTREMES, True, 0, True, **SINGLE),
    Case("kthvalue", distinct(3, 71), 29),
    Case("median.dim", distinct(10, 3), 0, True),
    Case("median.dim", SPECIAL, 1, results=[0], **SINGLE),
    Case("median", integers(3, 5), **SINGLE),
    Case("nanmedian.dim", given([[3, NAN, 1, 2, NAN], [5, 4, NAN, 7, 6]]), 1, **SINGLE),
    Case("nanmedian", given([NAN, NAN]), **SINGLE),
    Case("searchsorted.Tensor", given([[1, 3, 3, 7], [0, 0, 2, 2]]), integers(2, 19), False, True),
    Case(
        "searchsorted.Tensor", given([5.0, 1, 3]), floats(9), True, False, "left", given([1, 2, 0])
    ),
    Case("bucketize.Tensor", SPECIAL, given([-1.0, 0, 1], constant=True), **SINGLE),
]

SCANS = [
    Case("cumsum", floats(3, 7, 5), 1),
    Case("cumsum", floats(2, 70_001, mean=1), -1, **SINGLE),
    Case("cumsum", bools(257, 3), 0, **SINGLE),
    Case("cumsum", integers(5), 0, dtype="float32", **SINGLE),
    Case("cumsum", floats(), 0, **SINGLE),
    Case("cumsum", floats(3, 0), 1, **SINGLE),
    Case("cumprod", floats(3, 7), 1),
    Case("cumprod", given([0.0] + [1e30] * 300), 0, **SINGLE),
    Case("cumprod", integers(7, 3), 0, **SINGLE),
    Case("logcumsumexp", floats(3, 301, scale=30), 1),
    Case("logcumsumexp", SPECIAL, 0, **SINGLE),
    Case("cummax", integers(2, 301, low=0, high=99), 1, **SINGLE),
    Case("cummin", SPECIAL, 1, **SINGLE),
]

_NORM = "_native_batch_norm_legit_no_training"
MOMENTS = [
    Case("var.correction", floats(3, 7, 5, mean=100), [0, -1], 2, True),
    Case("var.correction", floats(3, 1), [1], **SINGLE),
    Case("var.correction", floats(), None, 0, True, **SINGLE),
    Case("var.dim", floats(3, 7), [1], False),
    Case("std.correction", floats(3, 1001, scale=400)),
    Case("var_mean.correction", image(2, 5, 3, 7), [2, 3], 0),
    Case(_NORM, image(2, 5, 3, 7), *[weights(5)] * 3, positive(5, constant=True), 0.1, 1e-3),
    Case(_NORM, floats(3, 5), None, floats(5), floats(5), positive(5), 0.1, 1e-5),
    Case("_native_batch_norm_legit.no_stats", floats(2, 5, 7), weights(5), None, True, 0.1, 1e-5),
    *(
        Case("_cdist_forward", floats(2, 1, 5, 7), floats(3, 4, 7), order, None, **SINGLE)
        for order in (0.0, 1.0, 2.0, 2.5, INF)
    ),
    Case("_pdist_forward", floats(7, 5)),
]

CASES = RANKING + SCANS + MOMENTS
