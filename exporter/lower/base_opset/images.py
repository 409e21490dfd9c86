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
    """The engine's other convolutions are wrong at a batch over 1, unless they have a clamp."""
    stride, _, _, transposed, extra, _ = window
    pairs = zip(_both(extra or [0]), _both(stride), strict=True)
    return len(x.shape) == 4 and transposed and all(more < step for more, step in pairs)


@rule("convolution.default")
def _convolution(w: Writer, x: Ref, weight: Ref, bias: Ref | None, *window: Any) -> Any:
    require(len(x.shape) <= 4, "only in one or two dimensions")
    stride, padding, dilation, transposed, extra, groups = window
    if len(x.shape) == 3:
        x, weight = (w.view(t, *t.shape[:2], 1, t.shape[2]) for t in (x, weight))
        window = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups
        result = w.call("aten.convolution.default", x, weight, bias, *window)
        return w.view(result, *result.shape[:2], result.shape[3])
    if not transposed:
        return w.call("et_vk.conv_with_clamp.default", x, weight, bias, *window, None, None)
    # A whole stride of output padding is what one more row of zeros in the input gives.
    (rows, below), (columns, beside) = map(divmod, _both(extra), _both(stride))
    x = w.call("aten.constant_pad_nd.default", x, [0, columns, 0, rows], 0)
    window = stride, padding, dilation, transposed, [below, beside], groups
    return w.call("aten.convolution.default", x, weight, bias, *window)


def _taps_counted(length: int, count: int, taps: int, step: int, margin: int, padded: bool) -> Any:
    """What torch divides each window of an average pool by, along one side."""
    starts, beyond = np.arange(count) * step - margin, margin * padded
    return np.minimum(starts + taps, length + beyond) - np.maximum(starts, -beyond)


@rule("avg_pool2d.default")
def _average_pool(w: Writer, x: Ref, kernel: list[int], *window: Any) -> Any:
    stride, padding, _, count_padding, divisor = window
    kernel, stride, padding = map(_both, (kernel, stride or kernel, padding))
    x = x if len(x.shape) == 4 else w.view(x, 1, *x.shape)
    sides = list(zip(x.shape[2:], w.shape[-2:], kernel, stride, padding, strict=True))
    # Under `ceil_mode`, the last window may reach past the padding.
    below, beside = (max((count - 1) * s + k - n - 2 * p, 0) for n, count, k, s, p in sides)
    if below or beside:
        x = w.call("aten.constant_pad_nd.default", x, [0, beside, 0, below], 0)
    weight = w.constant(np.full((x.shape[1], 1, *kernel), 1 / (divisor or math.prod(kernel))))
    window = stride, padding, [1, 1], False, [0, 0], x.shape[1]
    x = w.call("aten.convolution.default", x, weight, None, *window)
    scale = math.prod(kernel) / np.outer(*(_taps_counted(*side, count_padding) for side in sides))
    return w.view(x if divisor or (scale == 1).all() else w.mul(x, w.constant(scale)), *w.shape)


@rule("_adaptive_avg_pool2d.default")
def _adaptive_average_pool(w: Writer, x: Ref, size: list[int]) -> Any:
    pairs = [divmod(length, wanted) for length, wanted in zip(x.shape[-2:], size, strict=True)]
    if not any(rest for _, rest in pairs):
        return _average_pool(w, x, [side for side, _ in pairs], [], [0], False, True, None)
    return w.transpose(_window_means(w, w.transpose(_window_means(w, x, size[1:])), size[:1]))


@rule("avg_pool1d.default")
def _average_pool_1d(w: Writer, x: Ref, kernel: list[int], stride: list[int], *rest: Any) -> Any:
    (padding, *flags), shape = rest, w.shape
    w.shape = (*shape[:-1], 1, shape[-1])
    row = w.view(x, *x.shape[:-1], 1, x.shape[-1])
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding]
    return w.view(_average_pool(w, row, *window, *flags, None), *shape)


@rule("adaptive_avg_pool1d.default")
def _window_means(w: Writer, x: Ref, size: list[int]) -> Any:
    """Windows of any lengths are the rows of a matrix."""
    (count,), length = size, x.shape[-1]
    window, pixel = np.ogrid[:count, :length]
    inside = (window * length // count <= pixel) & (pixel * count < (window + 1) * length)
    return w.call("aten.linear.default", x, w.constant(inside / inside.sum(1)[:, None]), None)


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
