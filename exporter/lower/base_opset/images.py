"""Convolution, pooling and resizing: the forms that the base set takes, and rules for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.exporter.lower.base_opset.rewrites import Writer, rule
from wgtorch.program.builder import Ref

MAX_POOL = "aten.max_pool2d_with_indices.default"
MOST_REPEATS = 8
"""Resizing by a fraction passes through an image this many times as long, at most."""


def _both(sides: Sequence[int]) -> list[int]:
    """One number stands for both sides."""
    return [*sides, *sides][:2]


def takes_convolution(x: Ref, weight: Ref, bias: Ref | None, *window: Any) -> bool:
    stride, _, _, transposed, extra, _ = window
    pairs = zip(_both(extra or [0]), _both(stride), strict=True)
    return len(x.shape) == 4 and not (transposed and any(more >= step for more, step in pairs))


@rule("convolution.default")
def _convolution(w: Writer, x: Ref, weight: Ref, bias: Ref | None, *window: Any) -> Any:
    require(len(x.shape) <= 4, "only in one or two dimensions")
    stride, padding, dilation, transposed, extra, groups = window
    if len(x.shape) == 3:
        x, weight = (w.view(t, *t.shape[:2], 1, t.shape[2]) for t in (x, weight))
        window = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups
        result = w.call("aten.convolution.default", x, weight, bias, *window)
        return w.view(result, *result.shape[:2], result.shape[3])
    # A whole stride of output padding is what one more row of zeros in the input gives.
    (rows, below), (columns, beside) = map(divmod, _both(extra), _both(stride))
    x = w.call("aten.constant_pad_nd.default", x, [0, columns, 0, rows], 0)
    window = stride, padding, dilation, transposed, [below, beside], groups
    return w.call("aten.convolution.default", x, weight, bias, *window)


@rule("avg_pool2d.default")
def _average_pool(w: Writer, x: Ref, kernel: list[int], *window: Any) -> Any:
    stride, padding, ceil_mode, count_padding, divisor = window
    plain = len(x.shape) == 4 and not ceil_mode and (count_padding or not any(padding))
    require(plain, "only on a batch, with whole windows that count their padding")
    kernel, stride, padding = map(_both, (kernel, stride or kernel, padding))
    weight = w.constant(np.full((x.shape[1], 1, *kernel), 1 / (divisor or math.prod(kernel))))
    window = stride, padding, [1, 1], False, [0, 0], x.shape[1]
    return w.call("aten.convolution.default", x, weight, None, *window)


@rule("_adaptive_avg_pool2d.default")
def _adaptive_average_pool(w: Writer, x: Ref, size: list[int]) -> Any:
    pairs = [divmod(length, wanted) for length, wanted in zip(x.shape[-2:], size, strict=True)]
    require(not any(rest for _, rest in pairs), "only to a size that divides the input's")
    return _average_pool(w, x, [side for side, _ in pairs], [], [0], False, True, None)


def _drops_a_window(length: int, taps: int, step: int, margin: int, spacing: int) -> bool:
    """Under `ceil_mode`, torch leaves out a last window that would start past the input."""
    last = -(-(length + 2 * margin - (taps - 1) * spacing - 1) // step)
    return last * step >= length + margin


def takes_max_pool(x: Ref, kernel: list[int], stride: list[int], *window: Any) -> bool:
    padding, dilation, ceil_mode = window
    if len(x.shape) != 4 or not stride:
        return False
    settings = map(_both, (kernel, stride, padding, dilation))
    return not (ceil_mode and any(map(_drops_a_window, x.shape[2:], *settings)))


@rule("max_pool2d_with_indices.default")
def _max_pool(w: Writer, x: Ref, kernel: list[int], stride: list[int], *window: Any) -> Any:
    """Indices can have no reader, since the base set has no integers."""
    padding, dilation, ceil_mode = window
    settings = [_both(sides) for sides in (kernel, stride or kernel, padding, dilation)]
    pooled = x if len(x.shape) == 4 else w.view(x, 1, *x.shape)
    # Rounding down gives the same windows on a side where torch drops one.
    ceil = [ceil_mode and not dropped for dropped in map(_drops_a_window, x.shape[-2:], *settings)]
    if ceil[0] == ceil[1]:
        pooled = w.call(MAX_POOL, pooled, *settings, ceil[0])[0]
    else:
        (heights, widths), neutral = zip(*settings, strict=True), (1, 1, 0, 1)
        pooled = w.call(MAX_POOL, pooled, *map(list, zip(heights, neutral, strict=True)), ceil[0])[
            0
        ]
        pooled = w.call(MAX_POOL, pooled, *map(list, zip(neutral, widths, strict=True)), ceil[1])[0]
    return (w.view(pooled, *x.shape[:-2], *pooled.shape[2:]),)


@rule("upsample_bilinear2d.vec")
def _bilinear(w: Writer, x: Ref, _: None, align_corners: bool, scales: list[float]) -> Any:
    size = list(w.shape[2:])
    whole = [length * scale for length, scale in zip(x.shape[2:], scales, strict=True)] == size
    require(whole or align_corners, "only with scales that give a whole size")
    return w.call("aten.upsample_bilinear2d.vec", x, size, align_corners, None)


def takes_nearest(x: Ref, size: list[int] | None, scales: list[float]) -> bool:
    return size is None and all(float(scale).is_integer() for scale in scales)


def _repeats_and_step(length: int, count: int, factor: float) -> tuple[int, int]:
    """Repeating each pixel, then keeping one in every step, picks the pixels that torch does."""
    if float(factor).is_integer():
        return int(factor), 1
    ratio = Fraction(1 / factor).limit_denominator(MOST_REPEATS)
    places = np.arange(count)
    # torch multiplies in float32, and some of its kernels disregard a factor near 1 or 2.
    scales = [1 / factor, *([length / count] if count in (length, 2 * length) else [])]
    picked = places * ratio.numerator // ratio.denominator
    same = all((picked == (places.astype("f4") * np.float32(s)).astype(int)).all() for s in scales)
    require(ratio and same, f"only by a fraction whose numerator is at most {MOST_REPEATS}")
    return ratio.denominator, ratio.numerator


@rule("upsample_nearest2d.vec")
def _nearest(w: Writer, x: Ref, size: list[int] | None, scales: list[float] | None) -> Any:
    lengths, counts = x.shape[2:], w.shape[2:]
    factors = (scales * 2)[:2] if scales else [a / b for a, b in zip(counts, lengths, strict=True)]
    repeats, steps = zip(*map(_repeats_and_step, lengths, counts, factors), strict=True)
    if max(repeats) > 1:
        x = w.call("aten.upsample_nearest2d.vec", x, None, list(map(float, repeats)))
    for dim, count, step in zip((2, 3), counts, steps, strict=True):
        x = w.call("aten.slice_copy.Tensor", x, dim, 0, count * step, step)
    return x
