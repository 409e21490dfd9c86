"""Sums, means, products and extremes over any set of dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.dtypes import OVERFLOW, cast
from wgtorch.ops.core.graph import Graph, Kernel, Number
from wgtorch.ops.core.lines import fold
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, example, largest, smallest
from wgtorch.ops.core.value import Value
from wgtorch.ops.excitation import Stage

_FLOAT_FOLDS: dict[str, tuple[str, Number]] = {
    "sum": ("a + b", 0.0),
    "prod": ("a * b", 1.0),
    "max": ("maximum(a, b)", -math.inf),
    "min": ("minimum(a, b)", math.inf),
}
_INTEGER_FOLDS: dict[str, tuple[str, Number]] = {
    "sum": ("checked_add(a, b)", 0),
    "prod": ("checked_multiply(a, b)", 1),
    "max": ("max(a, b)", -(2**31)),
    "min": ("min(a, b)", 2**31 - 1),
}


def reduce(graph: Graph, x: Value, axes: Sequence[int], kind: str, keepdim: bool) -> Value:
    """Fold the given axes, or all of them if there are none, by sum, mean, prod, max or min."""
    folded = {x.axis(axis) for axis in axes} or set(range(x.rank))
    require(len(folded) == len(axes) or not axes, f"{list(axes)} names a dimension twice")
    if x.rank == 0:
        return x
    kept = [1 if axis in folded else length for axis, length in enumerate(x.shape)]
    shape = kept if keepdim else [n for axis, n in enumerate(x.shape) if axis not in folded]
    length = math.prod(x.shape[axis] for axis in folded)
    if length == 0:
        require(kind not in ("max", "min"), f"there is no {kind} of no elements")
        return graph.full(shape, {"sum": 0, "prod": 1, "mean": math.nan}[kind], x.dtype)
    if x.size == 0 or length == 1:
        return x.reshape(shape)

    # Axes that are faster in memory than every folded one stay innermost.
    order = [axis for axis in x.order if x.shape[axis] != 1]
    split = max(position for position, axis in enumerate(order) if axis in folded) + 1
    inner = order[split:]
    middle = [axis for axis in order if axis in folded]
    outer = [axis for axis in x.order if axis not in inner + middle]
    order = outer + middle + inner
    source = fold(x.permute(order), len(outer), len(outer) + len(middle))
    if smallest(length) == 0 and kind not in ("max", "min"):  # A kernel needs something to read.
        neutral = graph.full((source.shape[0], 1, source.shape[2]), int(kind == "prod"), x.dtype)
        source = graph.concatenate([source, neutral], 1)
    result = _fold(graph, source, "sum" if kind == "mean" else kind)
    if kind == "mean":
        result = graph.pointwise("div", "a / f32(b)", [result, length])
    return result.reshape([kept[axis] for axis in order]).unpermute(order).reshape(shape)


def _fold(graph: Graph, x: Value, kind: str) -> Value:
    """[outer, length, inner] to [outer, 1, inner], in two passes or more if it is long."""
    outer, length, inner = x.shape
    vector = inner % 4 == 0
    tasks = outer * (inner // 4 if vector else inner)
    share = largest(length)
    # One workgroup streams slowly, so a few long folds are spread over many.
    if graph.target.software or share > (8192 if example(tasks) < 256 else 2**16):
        share = min(share, 512 if graph.target.software else 1024)
    parts = ceil_div(length, share)
    expression, identity = (_FLOAT_FOLDS if x.is_float else _INTEGER_FOLDS)[kind]
    sizes = {"OUTER": outer, "LENGTH": length, "INNER": inner, "PARTS": parts}
    constants: dict[str, Any] = {
        **sizes,
        "expression": expression,
        "identity": identity,
        "vector": vector,
    }

    def kernel(team: int) -> Kernel:
        threads, steps = max(team, 64), ceil_div(length, parts * team)
        trips = ceil_div(share, team) + 40
        groups = ceil_div(tasks * parts * team, threads)
        settings = {**constants, "TEAM": team, "STEPS": steps}
        return Kernel(f"team-{team}", "reduce.wgsl", groups, threads, settings, trips)

    def kernels() -> list[Kernel]:
        each, shares = graph.typical(ceil_div(length, parts)), graph.typical(tasks * parts)
        preferred = max(min(each / 4, 2**16 / shares), 32 * (inner == 1 < each // 64), 1)
        preferred = 1 if graph.target.software else preferred
        teams = sorted((1, 8, 32, 256), key=lambda team: abs(math.log(team / preferred)))
        return [kernel(team) for team in teams]

    fault = None if x.is_float or kind in ("max", "min") else OVERFLOW
    shape = (outer, parts, inner)
    result = graph.launch("reduce", kernels, {"x": x}, shape, x.dtype, flops=x.size, fault=fault)
    if x.is_float and kind == "sum" and parts == 1:
        graph.origins[result.block] = Stage(x, None, inner)
    return result if parts == 1 else _fold(graph, result, kind)


def _accumulated(graph: Graph, x: Value) -> Value:
    """Sums and products are of the declared result's kind; integers widen to int64 by default."""
    wanted = graph.result_dtype or x.dtype
    return cast(graph, x, "float32" if x.is_float or wanted.startswith("float") else "int64")


@operator(
    "aten.sum.dim_IntList",
    "Tensor self, int[]? dim=None, bool keepdim=False, Ignored dtype",
    traits="relative homogeneous",
)
def sum_over(graph: Graph, x: Value, axes: list[int] | None, keepdim: bool) -> Value:
    return reduce(graph, _accumulated(graph, x), axes or [], "sum", keepdim)


@operator("aten.sum.default", "Tensor self, Ignored dtype", traits="relative homogeneous")
def sum_all(graph: Graph, x: Value) -> Value:
    return sum_over(graph, x, None, False)


@operator(
    "aten.mean.dim",
    "Tensor self, int[]? dim=None, bool keepdim=False, Ignored dtype",
    traits="relative homogeneous",
)
def mean_over(graph: Graph, x: Value, axes: list[int] | None, keepdim: bool) -> Value:
    x = _accumulated(graph, x)
    require(x.is_float, "a mean needs a floating-point tensor")
    return reduce(graph, x, axes or [], "mean", keepdim)


@operator("aten.mean.default", "Tensor self, Ignored dtype", traits="relative homogeneous")
def mean_all(graph: Graph, x: Value) -> Value:
    return mean_over(graph, x, None, False)


@operator(
    "aten.prod.dim_int",
    "Tensor self, int dim, bool keepdim=False, Ignored dtype",
    traits="relative",
)
def prod_over(graph: Graph, x: Value, axis: int, keepdim: bool) -> Value:
    return reduce(graph, _accumulated(graph, x), [axis], "prod", keepdim)


@operator("aten.prod.default", "Tensor self, Ignored dtype", traits="relative")
def prod_all(graph: Graph, x: Value) -> Value:
    return reduce(graph, _accumulated(graph, x), [], "prod", False)


@operator(
    "aten.amax.default", "Tensor self, int[] dim=[], bool keepdim=False", traits="exact homogeneous"
)
def amax(graph: Graph, x: Value, axes: list[int], keepdim: bool) -> Value:
    return reduce(graph, x, axes, "max", keepdim)


@operator(
    "aten.amin.default", "Tensor self, int[] dim=[], bool keepdim=False", traits="exact homogeneous"
)
def amin(graph: Graph, x: Value, axes: list[int], keepdim: bool) -> Value:
    return reduce(graph, x, axes, "min", keepdim)


@operator("aten.any.dims", "Tensor self, int[]? dim=None, bool keepdim=False")
def any_over(graph: Graph, x: Value, axes: list[int] | None, keepdim: bool) -> Value:
    truth = cast(graph, x, "bool")
    if axes != []:  # Unlike the other reductions, an empty list folds nothing.
        kind = "max" if x.size else "sum"
        truth = reduce(graph, truth, axes or [], kind, keepdim)
    return cast(graph, truth, "uint8") if x.dtype == "uint8" else truth


@operator("aten.any.dim", "Tensor self, int dim, bool keepdim=False")
def any_along(graph: Graph, x: Value, axis: int, keepdim: bool) -> Value:
    return any_over(graph, x, [axis], keepdim)


@operator("aten.any.default", "Tensor self")
def any_at_all(graph: Graph, x: Value) -> Value:
    return any_over(graph, x, None, False)
