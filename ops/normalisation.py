"""Softmax, and layer, group and RMS normalisation: each row is rescaled by its own statistics."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.lines import line_length
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.matmul import add_bias, require_floats
from wgtorch.ops.matvec import RmsNorm
from wgtorch.ops.reduction import reduce

LONGEST_ROW = 2**17
"""A longer row is too much for one workgroup, and goes through the general reductions."""
LONGEST_GROUP = 2**13
"""Of a group norm. It has few groups, so a workgroup for each would leave most cores idle."""


def _rows(graph: Graph, x: Value, algorithm: str, eps: float = 0.0) -> Value:
    """Run kernels/rows.wgsl over [rows, length]. `moments` gives each row's mean and 1 / std."""
    rows, length = x.shape
    vector = length % 4 == 0
    items = length // 4 if vector else length
    constants = {"ROWS": rows, "LENGTH": length, "algorithm": algorithm, "eps": eps}

    def kernel(team: int, subgroups: bool = False) -> Kernel:
        threads, steps = max(team, 64), ceil_div(items, team)
        settings = {**constants, "TEAM": team, "STEPS": steps}
        settings |= {"vector": vector, "subgroups": subgroups}
        name = f"{'subgroups' if subgroups else 'team'}-{team}"
        groups = ceil_div(rows * team, threads)
        return Kernel(name, "rows.wgsl", groups, threads, settings, 3 * steps + 150)

    def kernels() -> list[Kernel]:
        each_takes = 512 if graph.target.software else 2 if graph.typical(rows) < 2048 else 8
        preferred = max(graph.typical(items) / each_takes, 1)
        offered = [kernel(team) for team in (1, 8, 32, 128, 256)]
        if graph.target.subgroups:
            # Sums over a subgroup need it full, and no subgroup is wider than 128.
            offered = [kernel(128, True), kernel(256, True), *offered]
        return sorted(offered, key=lambda each: abs(math.log(each.constants["TEAM"] / preferred)))

    shape = (rows, 2) if algorithm == "moments" else x.shape
    return graph.launch("rows", kernels, {"x": x}, shape, flops=5 * x.size)


def softmax(graph: Graph, x: Value, axis: int, *, log: bool = False) -> Value:
    require_floats(x)
    axis = x.axis(axis)
    if x.size == 0:
        return x
    moved = x.move_axis(axis, -1) if x.rank else x.reshape((1,))
    scores = moved.reshape((-1, moved.shape[-1]))
    if largest(scores.shape[1]) <= LONGEST_ROW:
        result = _rows(graph, scores, "log_softmax" if log else "softmax")
    else:
        top = reduce(graph, scores, [1], "max", True)
        power = "select(exp(a - b), nan(), is_nan(a - b))"
        total = reduce(graph, graph.pointwise("exp", power, [scores, top]), [1], "sum", True)
        finish = "settled(a - b) - keep_nan(c, log(c))" if log else "exp(a - b) / c"
        result = graph.pointwise("softmax", finish, [scores, top, total])
    return result.reshape(moved.shape).move_axis(-1, axis) if x.rank else result.reshape(())


@operator(
    "aten._softmax.default",
    "Tensor self, int dim, bool half_to_float=False",
    traits="relative",
    terms=line_length,
)
def _softmax(graph: Graph, x: Value, axis: int, half_to_float: bool) -> Value:
    return softmax(graph, x, axis)


@operator(
    "aten._log_softmax.default", "Tensor self, int dim, bool half_to_float=False", terms=line_length
)
def _log_softmax(graph: Graph, x: Value, axis: int, half_to_float: bool) -> Value:
    return softmax(graph, x, axis, log=True)


def _moments(graph: Graph, rows: Value, eps: float, *, centred: bool = True) -> tuple[Value, Value]:
    """Each row's mean and reciprocal standard deviation, as columns."""
    count, length = rows.shape
    if rows.size == 0:
        return graph.full((count, 1), 0.0, "float32"), graph.full((count, 1), math.nan, "float32")
    if largest(length) <= LONGEST_ROW and centred:
        both = _rows(graph, rows, "moments", eps)
        return both.narrow(1, 0, 1), both.narrow(1, 1, 1)
    mean = reduce(graph, rows, [1], "mean", True) if centred else graph.full((), 0.0, "float32")
    squares = graph.pointwise("square", "(a - b) * (a - b)", [rows, mean])
    variance = reduce(graph, squares, [1], "mean", True)
    return mean, graph.pointwise("rsqrt", "inverseSqrt(a + b)", [variance, eps])


def _standardised(graph: Graph, x: Value, mean: Value, scale: Value) -> Value:
    return graph.pointwise("standardise", "(a - b) * c", [x, mean, scale])


def _as_rows(x: Value, shape: list[int], *parameters: Value | None) -> Value:
    require_floats(x, *parameters)
    fits = 0 < len(shape) <= x.rank and list(x.shape[-len(shape) :]) == shape
    require(fits, f"normalized_shape {shape} is not the end of {list(x.shape)}")
    for parameter in parameters:
        require(parameter is None or list(parameter.shape) == shape, f"weights must be {shape}")
    return x.reshape((math.prod(x.shape[: -len(shape)]), math.prod(shape)))


def _normalised(graph: Graph, rows: Value, algorithm: str, eps: float) -> Value:
    if rows.size and largest(rows.shape[1]) <= LONGEST_ROW:
        return _rows(graph, rows, algorithm, eps)
    return _standardised(graph, rows, *_moments(graph, rows, eps, centred=algorithm != "rms"))


def _affine(graph: Graph, x: Value, weight: Value | None, bias: Value | None) -> Value:
    scaled = x if weight is None else graph.pointwise("mul", "a * b", [x, weight])
    return add_bias(graph, scaled, bias)


def _row_length(x: Value, shape: list[int], *others: object) -> int:
    return math.prod(shape)


def _rms_norm_by_torch(torch: Any, x: Any, shape: list[int], weight: Any, eps: float | None) -> Any:
    """Left out, the epsilon would be that of the reference's own dtype."""
    return torch.rms_norm(x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)


_LAYER_NORM = "Tensor input, int[] normalized_shape, Tensor? weight=None, Tensor? bias=None"


@operator(
    "aten.layer_norm.default",
    f"{_LAYER_NORM}, float eps=1e-5, Ignored cudnn_enable",
    traits="relative",
    terms=_row_length,
)
def layer_norm(
    graph: Graph, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> Value:
    rows = _normalised(graph, _as_rows(x, shape, weight, bias), "layer", float(eps))
    return _affine(graph, rows.reshape(x.shape), weight, bias)


@operator(
    "aten.native_layer_norm.default",
    f"{_LAYER_NORM}, float eps=1e-5",
    traits="relative",
    terms=_row_length,
)
def native_layer_norm(
    graph: Graph, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    result = layer_norm(graph, x, shape, weight, bias, eps)
    kept = (*x.shape[: -len(shape)], *[1] * len(shape))
    return [result, *(m.reshape(kept) for m in _moments(graph, _as_rows(x, shape), float(eps)))]


@operator(
    "aten.rms_norm.default",
    "Tensor input, int[] normalized_shape, Tensor? weight=None, float? eps=None",
    traits="relative",
    terms=_row_length,
    reference=_rms_norm_by_torch,
)
def rms_norm(
    graph: Graph, x: Value, shape: list[int], weight: Value | None, eps: float | None
) -> Value:
    eps = float(np.finfo(np.float32).eps if eps is None else eps)
    rows = _normalised(graph, given := _as_rows(x, shape, weight), "rms", eps)
    if rows.is_whole:
        graph.origins[rows.block] = RmsNorm(given, eps)
    return _affine(graph, rows.reshape(x.shape), weight, None)


@operator(
    "et_vk.rms_norm.default",
    "Tensor input, Tensor weight, float eps",
    traits="relative",
    terms=lambda x, weight, eps: x.shape[-1],
    reference=lambda torch, x, weight, eps: torch.rms_norm(x, x.shape[-1:], weight, eps),
)
def last_axis_rms_norm(graph: Graph, x: Value, weight: Value, eps: float) -> Value:
    return rms_norm(graph, x, list(x.shape[-1:]), weight, eps)


def _condensed(graph: Graph, x: Value, groups: int) -> Value:
    """[image, channel, pixel], with fewer pixels that have each channel's mean and variance.

    A group is a few channels of every pixel. This reads whole pixels instead, and only once.
    """
    images, channels, pixels = x.shape
    if varies(*x.shape) or not x.size or x.order[-1] != 1 or channels % 4:
        return x
    length = channels // groups * pixels
    longest = 64 if length > 8 * LONGEST_GROUP else 16
    run = next((n for n in range(longest, 6, -1) if pixels % n == 0), 0)
    if length <= LONGEST_GROUP or not run:
        return x
    sizes = {"IMAGES": images, "RUNS": pixels // run, "RUN": run, "VECTORS": channels // 4}
    kernel = Kernel("runs", "condense.wgsl", ceil_div(x.size // (4 * run), 64), 64, sizes, run)
    inputs, shape = {"x": x.move_axis(1, 2)}, (images, 2 * pixels // run, channels)
    fewer = graph.launch("condense", [kernel], inputs, shape, flops=4 * x.size)
    return _condensed(graph, fewer.move_axis(2, 1), groups)


@operator(
    "aten.native_group_norm.default",
    "Tensor input, Tensor? weight, Tensor? bias, int N, int C, int HxW, int group, float eps",
    traits="relative",
    terms=lambda x, weight, bias, images, channels, pixels, groups, eps: (
        channels * pixels // groups
    ),
)
def group_norm(
    graph: Graph,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    images: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[Value]:
    require_floats(x, weight, bias)
    fits = x.shape[:2] == (images, channels) and math.prod(x.shape[2:]) == pixels
    require(fits, f"{list(x.shape)} is not {images} images of {channels} x {pixels}")
    require(groups > 0 and channels % groups == 0, f"{channels} channels make no {groups} groups")
    for parameter in (weight, bias):
        require(
            parameter is None or parameter.shape == (channels,), f"weights must be [{channels}]"
        )
    grouped = x.reshape((images, groups, channels // groups, pixels))
    rows = _condensed(graph, x.reshape((images, channels, pixels)), groups)
    rows = rows.reshape((images, groups, channels // groups, rows.shape[2]))
    # Within a group the order does not matter, so it is read as it lies.
    rows = rows.permute((0, 1, *(axis for axis in rows.order if axis > 1)))
    rows = rows.reshape((images * groups, math.prod(rows.shape[2:])))
    mean, scale = (m.reshape((images, groups, 1, 1)) for m in _moments(graph, rows, float(eps)))
    result = _standardised(graph, grouped, mean, scale).reshape((images, channels, pixels))
    weight, bias = (p and p.reshape((channels, 1)) for p in (weight, bias))
    result = _affine(graph, result, weight, bias).reshape(x.shape)
    return [result, mean.reshape((images, groups)), scale.reshape((images, groups))]
