"""Variance, batch and instance norm, and distances: pointwise steps between reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.constants import table
from wgtorch.ops.core.dtypes import convert
from wgtorch.ops.core.graph import Graph, Number
from wgtorch.ops.core.lines import fold
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import maximum, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.indexing import take
from wgtorch.ops.pointwise import apply, power
from wgtorch.ops.reduction import reduce

_VARIANCE = "Tensor self, int[]? dim=None, Scalar? correction=None, bool keepdim=False"


@operator("aten.var_mean.correction", _VARIANCE, traits="relative")
def variance_and_mean(
    graph: Graph, x: Value, dims: Sequence[int] | None, correction: Number | None, keepdim: bool
) -> list[Value]:
    """In two passes, since the mean of squares less the squared mean cancels."""
    require(x.is_float, "variance takes floats")
    lines = x.reshape(x.shape or (1,))
    axes = sorted({x.axis(dim) for dim in dims}) if dims else list(range(lines.rank))
    mean = reduce(graph, lines, axes, "mean", True)
    squares = graph.pointwise("deviation", "(a - b) * (a - b)", [lines, mean])
    count = math.prod(lines.shape[axis] for axis in axes)
    spent: Any = convert(1 if correction is None else correction, "float32")
    freedom = maximum(count - spent, 0) if varies(count) else max(count - spent, 0.0)
    variance = apply("div", graph, reduce(graph, squares, axes, "sum", True), freedom)
    shape = [n for axis, n in enumerate(mean.shape[: x.rank]) if keepdim or axis not in axes]
    return [variance.reshape(shape), mean.reshape(shape)]


@operator("aten.var.correction", _VARIANCE, traits="relative")
def variance(
    graph: Graph, x: Value, dims: Sequence[int] | None, correction: Number | None, keepdim: bool
) -> Value:
    return variance_and_mean(graph, x, dims, correction, keepdim)[0]


@operator(
    "aten.var.dim",
    "Tensor self, int[]? dim, bool unbiased=True, bool keepdim=False",
    traits="relative",
)
def variance_unbiased(
    graph: Graph, x: Value, dims: Sequence[int] | None, unbiased: bool, keepdim: bool
) -> Value:
    return variance(graph, x, dims, int(unbiased), keepdim)


@operator("aten.std.correction", _VARIANCE, traits="relative")
def deviation(
    graph: Graph, x: Value, dims: Sequence[int] | None, correction: Number | None, keepdim: bool
) -> Value:
    return apply("sqrt", graph, variance(graph, x, dims, correction, keepdim))


def _per_channel(graph: Graph, x: Value, vector: Value | None, default: float = 0.0) -> Value:
    require(x.rank >= 2 and x.is_float, f"expected floats with channels, not {list(x.shape)}")
    shape = (x.shape[1], *[1] * (x.rank - 2))
    if vector is None:
        return graph.full(shape, default, "float32")
    require(vector.is_float and vector.size == shape[0], f"expected {shape[0]} floats a channel")
    return vector.reshape(shape)


_NORM = "Tensor input, Tensor? weight, Tensor? bias"


@operator(
    "aten._native_batch_norm_legit_no_training.default",
    f"{_NORM}, Tensor running_mean, Tensor running_var, Ignored momentum, float eps",
)
def batch_norm(
    graph: Graph,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    spread: Value,
    epsilon: float,
) -> list[Value]:
    weight, bias = _per_channel(graph, x, weight, 1.0), _per_channel(graph, x, bias)
    mean, spread = _per_channel(graph, x, mean), _per_channel(graph, x, spread)
    if all(vector.is_constant for vector in (weight, bias, mean, spread)):
        vectors = (weight, bias, mean, spread)

        def scale_and_shift() -> np.typing.NDArray[np.float64]:
            gain, offset, centre, squared = (graph.contents(v).astype(float) for v in vectors)
            scale = gain / np.sqrt(squared + epsilon)
            return np.stack([scale, offset - centre * scale])

        # One constant for both, so that fusing this into a producer costs one binding.
        both = table((2, *mean.shape), "float32", scale_and_shift)
        pair = [both.narrow(0, n, 1).reshape(mean.shape) for n in (0, 1)]
        result = graph.pointwise("batch_norm", "a * b + c", [x, *pair])
    else:
        scale = graph.pointwise(
            "scale", "a * inverse_root(b + c)", [weight, spread, float(epsilon)]
        )
        result = graph.pointwise("batch_norm", "(a - b) * c + d", [x, mean, scale, bias])
    return [result, graph.full((0,), 0, "float32"), graph.full((0,), 0, "float32")]


@operator(
    "aten._native_batch_norm_legit.no_stats", f"{_NORM}, bool training, Ignored momentum, float eps"
)
def batch_norm_of_input(
    graph: Graph, x: Value, weight: Value | None, bias: Value | None, training: bool, epsilon: float
) -> list[Value]:
    """Normalise by the input's own statistics, which is how instance norm is spelled."""
    require(training, "batch norm needs running statistics, unless it takes them from the input")
    weight, bias = _per_channel(graph, x, weight, 1.0), _per_channel(graph, x, bias)
    spread, mean = variance_and_mean(graph, x, [0, *range(2, x.rank)], 0, True)
    scale = graph.pointwise("scale", "inverse_root(a + b)", [spread, float(epsilon)])
    result = graph.pointwise("batch_norm", "(a - b) * c * d + e", [x, mean, scale, weight, bias])
    return [result, mean.reshape([x.shape[1]]), scale.reshape([x.shape[1]])]


def _distance(graph: Graph, left: Value, right: Value, order: float) -> Value:
    """The norm of a difference, along the last axis."""
    require(left.is_float and right.is_float, "distances take floats")
    require(order >= 0 and left.shape[-1] == right.shape[-1], "the points or the norm do not fit")
    gaps = graph.pointwise("gap", "abs(a - b)", [left, right])
    axes = [gaps.rank - 1]
    if order == 0 or gaps.shape[-1] == 0:
        differs = graph.pointwise("differs", "f32(is_nonzero(a))", [gaps])
        return reduce(graph, differs, axes, "sum", False)
    if order > 3.5e38:
        return reduce(graph, gaps, axes, "max", False)
    return power(graph, reduce(graph, power(graph, gaps, order), axes, "sum", False), 1 / order)


@operator("aten._cdist_forward.default", "Tensor x1, Tensor x2, float p, Ignored compute_mode")
def cross_distances(graph: Graph, left: Value, right: Value, order: float) -> Value:
    require(min(left.rank, right.rank) >= 2, "expected matrices of points")
    left = left.reshape((*left.shape[:-1], 1, left.shape[-1]))
    return _distance(graph, left, right.reshape((*right.shape[:-2], 1, *right.shape[-2:])), order)


@operator("aten._pdist_forward.default", "Tensor self, float p=2.0")
def pair_distances(graph: Graph, x: Value, order: float) -> Value:
    require(x.rank == 2, "expected a matrix of points")
    count = math.comb(x.shape[0], 2)
    pairs = table((2 * count,), "int32", lambda: np.stack(np.triu_indices(x.shape[0], 1)))
    ends = [take(graph, fold(x, 0, 1), pairs.narrow(0, n * count, count)) for n in (0, 1)]
    return _distance(graph, ends[0], ends[1], order).reshape([count])
