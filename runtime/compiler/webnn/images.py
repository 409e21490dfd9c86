"""Convolution, pooling and resizing. WebNN's own have two sides, and are called channels-last."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.sizes import example, largest, maximum, varies
from wgtorch.runtime.compiler.webnn.graph import FLOAT, INT, Node, Site, constant, lowers
from wgtorch.runtime.compiler.webnn.movement import pad
from wgtorch.runtime.compiler.webnn.pointwise import clamp

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_Taps = tuple[NDArray[Any], NDArray[Any]]
"""For each place along an axis of the result, the places that it reads and their weights."""


def _sides(numbers: Sequence[int], count: int) -> list[int]:
    return list(numbers) * (count if len(numbers) == 1 else 1)


def _planar(x: Node) -> Node:
    return x if x.rank == 4 else x.reshape([*x.shape[:2], 1, x.shape[2]])


@lowers("convolution et_vk.conv_with_clamp")
def convolution(site: Site, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    stride, padding, dilation, transposed, extra, groups, *bounds = settings
    count = x.rank - 2
    require(count < 3, "WebNN has no 3-D convolution")
    require(x.dtype == FLOAT, "WebNN convolves only floats")

    def pair(numbers: Sequence[int], neutral: int) -> list[int]:
        return [neutral, *_sides(numbers or [neutral], count)][-2:]

    x, weight = _planar(x).permute(_TO_LAST), _planar(weight)
    options = {
        "strides": pair(stride, 1),
        "dilations": pair(dilation, 1),
        "padding": [n for side in pair(padding, 0) for n in (side, side)],
        "groups": groups,
        "inputLayout": "nhwc",
        "filterLayout": "ohwi",
        "bias": bias,
    }
    shape = [site.shape[0], *pair(site.shape[2:], 1), site.shape[1]]
    if transposed:
        # Not every backend takes padding here, so the whole result is cropped.
        sides = zip(x.shape[1:3], pair(stride, 1), weight.shape[2:], pair(dilation, 1), strict=True)
        shape[1:3] = [(n - 1) * step + (taps - 1) * gap + 1 for n, step, taps, gap in sides]
        options |= {"padding": None, "bias": None}
        y = x.then("convTranspose2d", weight.permute([1, 2, 3, 0]), options, shape=shape)
        (top, left), (below, beside) = pair(padding, 0), pair(extra, 0)
        y = pad(y, [0, 0, -left, beside - left, -top, below - top])
        y = y + bias if bias else y
    elif groups == x.shape[3] != 1:
        options["filterLayout"] = "ihwo"
        y = x.then("conv2d", weight.permute([1, 2, 3, 0]), options, shape=shape)
    else:
        y = x.then("conv2d", weight.permute(_TO_LAST), options, shape=shape)
    return clamp(site, y, *bounds or (None, None)).permute(_TO_FIRST).reshape(site.shape)


def _pooled(op: str, x: Node, sides: Sequence[int], *settings: Sequence[int]) -> Node:
    """Padding is spelled out, since backends differ on it. Three sides take two passes."""
    window, stride, padding, dilation = (_sides(each, len(sides)) for each in settings)
    lengths = x.shape[-len(sides) :]
    spans = [
        (n - 1) * s + (w - 1) * d + 1
        for n, s, w, d in zip(sides, stride, window, dilation, strict=True)
    ]
    ends = [maximum(span - n - p, 0) for span, n, p in zip(spans, lengths, padding, strict=True)]
    options = {
        "windowDimensions": window,
        "strides": stride,
        "dilations": dilation,
        "layout": "nhwc",
    }
    fill = -math.inf if op == "maxPool2d" else 0
    if x.rank == 4 and len(sides) == 2:
        x = pad(x.permute(_TO_LAST), [0, 0, padding[1], ends[1], padding[0], ends[0]], value=fill)
        return x.then(op, options, shape=[x.shape[0], *sides, x.shape[3]]).permute(_TO_FIRST)
    for at, axis in enumerate(range(x.rank - len(sides), x.rank)):
        before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        line = x.reshape([before, 1, x.shape[axis], after])
        line = pad(line, [0, 0, padding[at], ends[at]], value=fill)
        own = {key: [1, n[at]] if isinstance(n, list) else n for key, n in options.items()}
        x = line.then(op, own, shape=line.sized(2, sides[at])).reshape(x.sized(axis, sides[at]))
    return x


def _max_pool(count: int, site: Site, x: Node, window: Any, stride: Any, *rest: Any) -> Node:
    return _pooled("maxPool2d", x, site.shape[-count:], window, stride or window, *rest[:2])


def _average_pool(count: int, site: Site, x: Node, window: Any, stride: Any, *rest: Any) -> Node:
    padding, ceiling, with_padding = rest[:3]
    divisor: int | None = rest[3] if count > 1 else None
    window, stride, padding = (_sides(each, count) for each in (window, stride or window, padding))
    y = _pooled("averagePool2d", x, site.shape[-count:], window, stride, padding, [1])
    if divisor:
        return y * float(math.prod(window) / divisor)
    for axis in range(-count, 0):
        if ceiling or (padding[axis] and not with_padding):
            require(not varies(x.shape[axis]), "its windows at the edges need fixed sizes")
            margin = padding[axis] * with_padding
            starts = np.arange(site.shape[axis]) * stride[axis] - padding[axis]
            ends = np.minimum(starts + window[axis], x.shape[axis] + margin)
            y = y * _along(window[axis] / (ends - np.maximum(starts, -margin)), axis)
    return y


def _along(weights: NDArray[Any], axis: int) -> Node:
    """`axis` counts from the end."""
    return constant(weights.astype(FLOAT).reshape(-1, *[1] * (-axis - 1)))


def _adaptive(kind: str, count: int, site: Site, x: Node, sides: Sequence[int]) -> Node:
    if all(side == 1 for side in site.shape[-count:]):
        return x.reduce(kind, range(-count, 0))
    for axis in range(-count, 0):
        old, new = x.shape[axis], site.shape[axis]
        require(not varies(old, new), "its windows need fixed sizes")
        starts, ends = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
        places = starts[:, None] + np.arange((ends - starts).max())
        windows = x.take(axis, constant(np.minimum(places, ends[:, None] - 1).astype(INT)))
        if kind == "Mean":
            shares = (places < ends[:, None]) / (ends - starts)[:, None]
            windows = windows * constant(
                shares.astype(FLOAT).reshape(*shares.shape, *[1] * (-axis - 1))
            )
        x = windows.reduce("Sum" if kind == "Mean" else kind, [axis]).reshape(x.sized(axis, new))
    return x


for _count in (1, 2, 3):
    lowers(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    lowers(f"{'_' * (_count > 1)}adaptive_avg_pool{_count}d")(
        functools.partial(_adaptive, "Mean", _count)
    )
for _count in (2, 3):
    lowers(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    lowers(f"adaptive_max_pool{_count}d")(functools.partial(_adaptive, "Max", _count))


def _nearest(shift: float, site: Site, x: Node, sides: Any, factors: Any) -> Node:
    for axis in range(2, x.rank):
        old, new = x.shape[axis], site.shape[axis]
        if varies(old, new):
            require(
                new == old * (times := example(new) // example(old)), "its factor must be whole"
            )
            require(not factors or factors[axis - 2] == times, "its factor must be whole")
            x = _take(
                x, axis, constant(np.arange(largest(new), dtype=INT) // times).narrow(0, 0, new)
            )
            continue
        step = np.float32(1 / factors[axis - 2] if factors else old / new)
        places = np.floor((np.arange(new, dtype=FLOAT) + shift) * step)
        x = _take(x, axis, np.minimum(places, old - 1))
    return x


def _take(x: Node, axis: int, places: NDArray[Any] | Node) -> Node:
    at = places if isinstance(places, Node) else constant(places.astype(INT))
    if x.rank == 4:
        return x.permute(_TO_LAST).take(axis - 1, at).permute(_TO_FIRST)
    return x.take(axis, at)


def _triangle(gap: NDArray[Any], antialias: bool) -> NDArray[Any]:
    return np.where(gap < 1, 1 - gap, 0)


def _cubic(gap: NDArray[Any], antialias: bool) -> NDArray[Any]:
    a = -0.5 if antialias else -0.75
    near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, (((gap - 5) * gap + 8) * gap - 4) * a
    return np.where(gap < 1, near, np.where(gap < 2, far, 0))


def _taps(curve: Callable[..., Any], antialias: bool, old: int, centres: Any, step: float) -> _Taps:
    stretch = max(step, 1) if antialias else 1
    reach = math.ceil((1 if curve is _triangle else 2) * stretch)
    places = np.floor(centres)[:, None] + np.arange(1 - reach, 1 + reach)
    weights = curve(np.abs(places - centres[:, None]) / stretch, antialias)
    if antialias:
        weights = weights * ((places >= 0) & (places < old))
        weights /= weights.sum(1, keepdims=True)
    return np.clip(places, 0, old - 1), weights


def _interpolated(
    curve: Callable[..., Any], antialias: bool, site: Site, x: Node, *rest: Any
) -> Node:
    _, corners, factors = rest
    require(x.dtype == FLOAT, "WebNN interpolates only floats")
    require(not (antialias and corners), "antialiasing with aligned corners has no lowering")
    whole = all(factor % 1 == 0 for factor in factors or ())
    if x.rank == 4 and curve is _triangle and whole and not (antialias or corners):
        options = {"mode": "linear", "sizes": list(site.shape[2:]), "axes": [1, 2]}
        shape = [site.shape[axis] for axis in _TO_LAST]
        return x.permute(_TO_LAST).then("resample2d", options, shape=shape).permute(_TO_FIRST)
    for axis in range(2, x.rank):
        old, new = x.shape[axis], site.shape[axis]
        require(not varies(old, new), "its table of positions needs fixed sizes")
        if old == new and (antialias or curve is _triangle):
            continue  # As torch does, whatever the factor.
        step = 1 / factors[axis - 2] if factors else old / new
        centres = np.linspace(0, old - 1, new) if corners else (np.arange(new) + 0.5) * step - 0.5
        places, weights = _taps(curve, antialias, old, centres, step)
        pairs = zip(places.T, weights.T, strict=True)
        terms = [_take(x, axis, at) * _along(share, axis - x.rank) for at, share in pairs]
        x = functools.reduce(Node.__add__, terms)
    return x


for _count, (_name, _shift) in itertools.product(
    (1, 2, 3), (("upsample_nearest", 0), ("_upsample_nearest_exact", 0.5))
):
    lowers(f"{_name}{_count}d.vec")(functools.partial(_nearest, _shift))
lowers("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(
    functools.partial(_interpolated, _triangle, False)
)
lowers("upsample_bicubic2d.vec")(functools.partial(_interpolated, _cubic, False))
lowers("_upsample_bilinear2d_aa.vec")(functools.partial(_interpolated, _triangle, True))
lowers("_upsample_bicubic2d_aa.vec")(functools.partial(_interpolated, _cubic, True))
