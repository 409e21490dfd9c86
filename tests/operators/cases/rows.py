"""Reductions, softmax, normalisation, attention and constant padding."""

import math

import numpy as np

from tests.operators.harness import Case, bools, floats, given, image, integers, weights

ONCE = {"precisions": ("float32",)}
INF, NAN = math.inf, math.nan
SPECIAL = given([[1e4, 9999, -INF], [-INF, -INF, -INF], [1, NAN, 2], [INF, 0, 1]])
HIDDEN_ROW = np.tril(np.ones((5, 5), bool)) & (np.arange(5) != 2)[:, None]
BAND = np.abs(np.arange(150) - 4 * np.arange(45)[:, None]) < 9
"""Whole tiles are hidden, and so is every key from the last queries."""
LOWEST_OFF_THE_BAND = np.where(BAND, 0, np.finfo(np.float32).min)
LATE = np.where(np.arange(701) < 300, -INF, np.linspace(0, 3, 701))
ATTENTION = "scaled_dot_product_attention"

CASES = [
    Case("mean.dim", image(2, 12, 37, 29, mean=1), [2, 3], True, None),
    Case("mean.dim", floats(3, 5, 7), [0, -1], False, None, **ONCE),
    Case("mean.dim", floats(3, 0), [1], False, None, **ONCE),
    Case("mean", floats(70_001, mean=3), None, **ONCE),
    Case("sum.dim_IntList", floats(5, 301, 3), [1], False, None),
    Case("sum.dim_IntList", integers(5, 7), [], True, None, **ONCE),
    Case("sum.dim_IntList", floats(), [0], False, None, **ONCE),
    Case("sum", bools(11, 3), None, **ONCE),
    Case("prod.dim_int", floats(4, 9), 1, True, None, **ONCE),
    Case("prod", integers(5, low=1, high=9, dtype="int8"), None, **ONCE),
    Case("amax", SPECIAL, [1], False, **ONCE),
    Case("amax", integers(3, 5, 4), [0, 1], True, **ONCE),
    Case("amin", image(2, 8, 5, 3), [1], False, **ONCE),
    Case("any.dims", floats(2, 3), [], False, **ONCE),
    Case("any.dim", integers(9, 2, low=0, high=2, dtype="uint8"), 1, False, **ONCE),
    Case("any", bools(0, 2), **ONCE),
    Case("_softmax", floats(7, 1031, scale=4), -1, False, floor=0.01),
    Case("_softmax", image(2, 12, 3, 5), 1, False, **ONCE),
    Case("_softmax", floats(2, 13, 3), 1, False, **ONCE),
    Case("_softmax", SPECIAL, 1, False, **ONCE),
    Case("_softmax", floats(1, 140_001), 1, False, **ONCE),
    Case("_log_softmax", SPECIAL, 1, False, **ONCE),
    Case("_log_softmax", floats(67, 260, scale=4), 1, False, **ONCE),
    Case("layer_norm", floats(3, 5, 772, mean=3), [772], weights(772), weights(772), 1e-5),
    Case("layer_norm", given(np.zeros((2, 8))), [8], None, None, 1e-12, **ONCE),
    Case("layer_norm", floats(1, 140_000, mean=1), [140_000], None, None, 1e-5, **ONCE),
    Case("native_layer_norm", floats(4, 3, 7, mean=1), [3, 7], floats(3, 7), None, 0.1, **ONCE),
    Case("rms_norm", floats(5, 3, 11), [3, 11], None, None, **ONCE),
    Case("et_vk.rms_norm.default", floats(2, 3, 36), weights(36), 1e-6),
    Case(
        "native_group_norm",
        image(2, 12, 5, 7, mean=2),
        weights(12),
        weights(12),
        2,
        12,
        35,
        3,
        1e-5,
    ),
    Case("native_group_norm", floats(3, 6, 7, mean=1), None, floats(6), 3, 6, 7, 6, 0.1, **ONCE),
    # Long groups are condensed first: once, and twice.
    Case(
        "native_group_norm", image(2, 12, 38, 39, mean=9), None, None, 2, 12, 1482, 2, 0.1, **ONCE
    ),
    Case(
        "native_group_norm",
        image(1, 8, 210, 196, mean=1),
        None,
        None,
        1,
        8,
        41_160,
        1,
        1e-5,
        **ONCE,
    ),
    Case(ATTENTION, floats(2, 3, 37, 16), floats(2, 3, 41, 16), floats(2, 3, 41, 72)),
    Case(ATTENTION, floats(19, 7), floats(1103, 7), floats(1103, 5), floats(1, 1103), **ONCE),
    Case(ATTENTION, floats(1, 531, 4), floats(1, 523, 4), floats(1, 523, 4), None, 0, True, **ONCE),
    Case(ATTENTION, *[floats(1, 2, 5, 8)] * 3, given(HIDDEN_ROW), **ONCE),
    Case(ATTENTION, floats(2, 45, 44), floats(2, 150, 44), floats(2, 150, 20), given(BAND), **ONCE),
    Case(ATTENTION, floats(45, 8), *[floats(150, 8)] * 2, given(LOWEST_OFF_THE_BAND), **ONCE),
    Case(
        ATTENTION,
        floats(2, 3, 1, 22),
        floats(2, 3, 67, 22),
        floats(2, 3, 67, 9),
        bools(2, 1, 1, 67),
    ),
    Case(ATTENTION, floats(4, 1, 64), *[floats(2, 701, 64)] * 2, given(LATE), 0, False, None, True),
    Case(ATTENTION, floats(1, 200), *[floats(77, 200)] * 2, given(np.zeros(77, bool)), **ONCE),
    Case(
        ATTENTION,
        floats(2, 6, 3, 8),
        floats(2, 2, 5, 8),
        floats(2, 3, 5, 8),
        *(None, 0.0, False, 0.7, True),
        **ONCE,
    ),
    Case("constant_pad_nd", image(2, 8, 3, 5), [0, 1, 2, 1], 0),
    Case("constant_pad_nd", floats(3, 5, 4), [-1, 2, 1, -2, 0, 1], -INF, **ONCE),
    Case("constant_pad_nd", integers(5), [2, 0], 7, **ONCE),
    Case("constant_pad_nd", floats(2, 0), [1, 1], 1.5, **ONCE),
]
