"""Resizing and grid sampling: reading an image between its pixels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import example, largest, maximum, smallest, varies
from wgtorch.ops.core.spatial import channels_first, channels_last, per_axis
from wgtorch.ops.core.target import LOOP_BUDGET
from wgtorch.ops.core.value import Value

_TAPS = {"nearest": 1, "nearest_exact": 1, "linear": 2, "cubic": 4}


@dataclass(frozen=True)
class Side:
    """An axis of `length` pixels resized to `count`, which lie `scale` old pixels apart.

    The scale is WGSL for the very float that torch would use, and `widest` bounds it.
    """

    length: int
    count: int
    scale: str
    widest: float


def _sides(
    image: Value, size: Sequence[int] | None, factors: Sequence[float] | None, align_corners: bool
) -> list[Side]:
    lengths = image.shape[1:-1]
    require((size is None) != (factors is None), "give either an output size or scale factors")
    if factors is not None:
        valid = len(factors) in (1, len(lengths)) and all(0 < f < 2**28 for f in factors)
        require(valid, f"expected {len(lengths)} positive scale factors")
        factors = list(factors) * (len(lengths) // len(factors))
        size = [_scaled(n, factor) for n, factor in zip(lengths, factors, strict=True)]
    sides = []
    for axis, count in enumerate(per_axis("output_size", size or [], len(lengths), 1)):
        length = lengths[axis]
        if align_corners:  # A single pixel is at 0, whatever the scale.
            scale = _ratio(length - 1, maximum(count - 1, 1)) if count != 1 else _float(0)
        else:
            scale = _float(1 / factors[axis]) if factors else _ratio(length, count)
        sides.append(Side(length, count, *scale))
    return sides


def _scaled(length: int, factor: float) -> int:
    """torch rounds a product of doubles down, which is not always the exact product's floor."""
    if not varies(length):
        return math.floor(length * factor)
    top, bottom = Fraction(factor).limit_denominator(2**12).as_integer_ratio()
    every = np.arange(smallest(length), largest(length) + 1)
    same = np.array_equal(np.floor(every * factor), every * top // bottom)
    require(same, f"{length} times {factor} rounds unevenly: give the output size instead")
    return length * top // bottom


def _float(scale: float) -> tuple[str, float]:
    rounded = float(np.float32(scale))
    return f"{rounded!r}f", rounded


def _ratio(length: int, count: int) -> tuple[str, float]:
    if length * example(count) == count * example(length):
        return _float(example(length) / example(count))
    require(max(largest(length), largest(count)) < 2**24, f"{length} is too long to resize")
    return f"rounded_ratio({length}, {count})", largest(length) / smallest(count)


def _disregard_factor(side: Side, mode: str, sides: list[Side]) -> Side:
    """Where a factor rounds down to a whole multiple, some of torch's CPU kernels use that."""
    small = sum(each.count for each in sides) - 128
    if mode == "nearest" and len(sides) == 2 and smallest(small) <= 0:
        multiples, condition = [1, 2], f"{small} <= 0"
    else:
        multiples, condition = [1] * (mode == "linear"), "true"
    scale = side.scale
    for multiple in multiples:
        excess, exact = side.count - multiple * side.length, _float(1 / multiple)[0]
        if exact != scale and smallest(excess) <= 0 <= largest(excess):
            scale = f"select({scale}, {exact}, {condition} && {excess} == 0)"
    return replace(side, scale=scale)


def resize(
    mode: str,
    rank: int,
    graph: Graph,
    x: Value,
    size: Sequence[int] | None,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Value:
    require(x.rank == rank, f"expected {rank} dimensions, not {list(x.shape)}")
    require(x.is_float or _TAPS[mode] == 1, "interpolation takes floats")
    image = channels_last(x, rank - 2)
    sides = _sides(image, size, factors, align_corners)
    sides = [_disregard_factor(side, mode, sides) for side in sides]
    shape = (x.shape[0], *(side.count for side in sides), x.shape[1])
    constants = {"mode": mode, "sides": sides, "taps": _TAPS[mode], "align_corners": align_corners}
    kernel = each("direct", "resize.wgsl", shape, 0, vector=True, **constants)
    return channels_first(graph.launch("resize", [kernel], {"x": image}, shape, x.dtype), rank)


def resize_nearest(
    mode: str,
    rank: int,
    graph: Graph,
    x: Value,
    size: Sequence[int] | None,
    factors: Sequence[float] | None,
) -> Value:
    return resize(mode, rank, graph, x, size, False, factors)


def resize_antialiased(
    mode: str,
    graph: Graph,
    x: Value,
    size: Sequence[int] | None,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Value:
    """Filter one axis at a time, with a kernel as wide as the new pixels."""
    require(x.rank == 4 and x.is_float, f"expected floats in 4 dimensions, not {list(x.shape)}")
    image = channels_last(x, 2)
    for side in reversed(_sides(image, size, factors, align_corners)):
        # Each pass resizes axis 2 and swaps the sides, so two passes restore their order.
        if side.count != side.length:
            trips = int(_TAPS[mode] * max(side.widest, 1)) + 3
            require(trips <= LOOP_BUDGET, f"cannot shrink {side.length} pixels to {side.count}")
            shape = (*image.shape[:2], side.count, image.shape[3])
            constants = {"side": side, "REACH": _TAPS[mode] / 2, "mode": mode}
            kernel = each("direct", "antialias.wgsl", shape, trips, vector=True, **constants)
            image = graph.launch("antialias", [kernel], {"x": image}, shape)
        image = image.permute((0, 2, 1, 3))
    return channels_first(image, 4)


def grid_sample(
    rank: int, graph: Graph, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    fits = x.rank == grid.rank == rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank - 2)
    require(fits, f"a grid of {list(grid.shape)} cannot sample {list(x.shape)}")
    require(x.is_float and grid.is_float, "grid sampling takes floats")
    modes = ("linear", "nearest", "cubic")[: 3 if rank == 4 else 2]
    require(0 <= mode < len(modes) and 0 <= padding < 3, "unknown interpolation or padding mode")
    image = channels_last(x, rank - 2)
    points = grid.reshape((x.shape[0], math.prod(grid.shape[1:-1]), rank - 2))
    shape = (*points.shape[:2], x.shape[1])
    constants = {
        "mode": modes[mode],
        "taps": _TAPS[modes[mode]],
        "padding": ("zeros", "border", "reflection")[padding],
        "lengths": x.shape[2:],
        "ALIGN_CORNERS": align_corners,
    }
    kernel = each("direct", "grid_sample.wgsl", shape, 32, vector=True, **constants)
    sampled = graph.launch("grid_sample", [kernel], {"x": image, "grid": points}, shape)
    return channels_first(sampled.reshape((*grid.shape[:-1], x.shape[1])), rank)


_NEAREST = "Tensor input, int[]? output_size, float[]? scale_factors"
_SMOOTH = "Tensor input, int[]? output_size, bool align_corners, float[]? scale_factors"
_GRID = "Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners"


def _coordinate_terms(x: Value, *arguments: object) -> int:
    """Not a sum, but a coordinate's error grows with its size as fast as a sum's of this length."""
    return max(x.shape[2:]) ** 2 // 4


for _name, _signature, _lowering in (
    ("upsample_nearest1d.vec", _NEAREST, functools.partial(resize_nearest, "nearest", 3)),
    ("upsample_nearest2d.vec", _NEAREST, functools.partial(resize_nearest, "nearest", 4)),
    ("upsample_nearest3d.vec", _NEAREST, functools.partial(resize_nearest, "nearest", 5)),
    *(
        (
            f"_upsample_nearest_exact{n}d.vec",
            _NEAREST,
            functools.partial(resize_nearest, "nearest_exact", n + 2),
        )
        for n in (1, 2, 3)
    ),
    ("upsample_linear1d.vec", _SMOOTH, functools.partial(resize, "linear", 3)),
    ("upsample_bilinear2d.vec", _SMOOTH, functools.partial(resize, "linear", 4)),
    ("upsample_trilinear3d.vec", _SMOOTH, functools.partial(resize, "linear", 5)),
    ("upsample_bicubic2d.vec", _SMOOTH, functools.partial(resize, "cubic", 4)),
    ("_upsample_bilinear2d_aa.vec", _SMOOTH, functools.partial(resize_antialiased, "linear")),
    ("_upsample_bicubic2d_aa.vec", _SMOOTH, functools.partial(resize_antialiased, "cubic")),
    ("grid_sampler_2d.default", _GRID, functools.partial(grid_sample, 4)),
    ("grid_sampler_3d.default", _GRID, functools.partial(grid_sample, 5)),
):
    if _signature == _NEAREST:
        operator(f"aten.{_name}", _signature, traits="moves homogeneous")(_lowering)
    else:
        operator(f"aten.{_name}", _signature, traits="resamples", terms=_coordinate_terms)(
            _lowering
        )
