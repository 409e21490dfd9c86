"""Operators that rank the elements of a line: argmax, sort, top-k and their relatives.

Kernels here find indices only, and values are then picked by them. NaN is greatest, and equal
elements keep their order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from wgtorch.errors import require
from wgtorch.ops.core.dtypes import cast, promote
from wgtorch.ops.core.graph import Graph, Kernel, each
from wgtorch.ops.core.lines import Lines, along_dim, fold
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, minimum
from wgtorch.ops.core.sizes import largest as most
from wgtorch.ops.core.value import Value
from wgtorch.ops.indexing import pick
from wgtorch.ops.pointwise import apply
from wgtorch.ops.reduction import reduce

CONTEST = 64
"""Elements that one invocation compares: to find a winner, or in the first pass of a sort."""
MERGED_RUNS = 16

_choosing = functools.partial(operator, traits="exact", along=along_dim)


def _after_count(x: Value, count: int, dim: int, *others: object) -> Sequence[int]:
    return along_dim(x, dim)


def _winners(graph: Graph, x: Value, largest: bool) -> Value:
    """The index of each folded line's extreme, by a tournament. NaN wins at either end."""
    outer, length, inner = x.shape
    require(length > 0, "an empty dimension has no largest or smallest element")
    inputs = {"x": x}
    while True:
        shape = (outer, ceil_div(length, CONTEST), inner)
        constants = {"LENGTH": length, "STRIDE": shape[1], "floats": x.is_float, "largest": largest}
        kernel = each("direct", "argmax.wgsl", shape, CONTEST, later=len(inputs) > 1, **constants)
        winners = graph.launch("argmax", [kernel], inputs, shape, "int64")
        inputs, length = {"x": x, "index": winners}, shape[1]
        if length == 1:
            return winners


def ranking(graph: Graph, x: Value, count: int, descending: bool) -> Value:
    """The indices of the first `count` elements of each folded line, were it sorted.

    A merge sort, in which each run keeps only its first `count`.
    """
    outer, length, inner = x.shape
    inputs, run, fan = {"x": x}, 1, CONTEST
    while True:
        kept = min(most(count), run * fan)
        full, rest = divmod(length, run * fan)
        everything = kept >= min(run * fan, most(length))
        shape = (outer, length if everything else full * kept + minimum(kept, rest), inner)
        total = outer * length * inner
        constants = {"TOTAL": total, "LENGTH": length, "INNER": inner, "RUN": run, "FAN": fan}
        constants |= {"KEPT": kept, "floats": x.is_float, "DESCENDING": descending}
        constants["later"] = len(inputs) > 1
        trips = fan * (run.bit_length() + 3)
        kernel = Kernel("merge", "sort.wgsl", ceil_div(total, 64), 64, constants, trips)
        order = graph.launch("sort", [kernel], inputs, shape, "int64")
        if most(length) <= run * fan or count == 0:
            return order.narrow(1, 0, count)
        inputs, length, run, fan = {"x": x, "index": order}, shape[1], kept, MERGED_RUNS


def _with_values(graph: Graph, x: Value, lines: Lines, index: Value, keepdim: bool) -> list[Value]:
    values = pick(graph, lines.fold(x), index)
    return [lines.unfold(result, keepdim=keepdim) for result in (values, index)]


def extreme(largest: bool, graph: Graph, x: Value, dim: int, keepdim: bool) -> list[Value]:
    lines = Lines.of(x, dim)
    return _with_values(graph, x, lines, _winners(graph, lines.fold(x), largest), keepdim)


def extreme_index(largest: bool, graph: Graph, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is None:
        return _winners(graph, fold(x, 0, x.rank), largest).reshape([1] * x.rank * keepdim)
    return extreme(largest, graph, x, dim, keepdim)[1]


def extreme_of_all(kind: str, graph: Graph, x: Value) -> Value:
    require(x.size > 0, "an empty tensor has no largest or smallest element")
    return reduce(graph, x.reshape([x.size]), [0], kind, False)


for _kind in ("max", "min"):
    _register = _choosing(f"aten.{_kind}.dim", "Tensor self, int dim, bool keepdim=False")
    _register(functools.partial(extreme, _kind == "max"))
    _register = _choosing(
        f"aten.arg{_kind}.default", "Tensor self, int? dim=None, bool keepdim=False"
    )
    _register(functools.partial(extreme_index, _kind == "max"))
    operator(f"aten.{_kind}.default", "Tensor self", traits="exact")(
        functools.partial(extreme_of_all, _kind)
    )


@operator(
    "aten.topk.default",
    "Tensor self, int k, int dim=-1, bool largest=True, Ignored sorted",
    traits="ranks",
    along=_after_count,
)
def top_k(graph: Graph, x: Value, count: int, dim: int, largest: bool) -> list[Value]:
    lines = Lines.of(x, dim)
    folded = lines.fold(x)
    require(0 <= count <= folded.shape[1], f"cannot take {count} of {folded.shape[1]} elements")
    index = ranking(graph, folded, count if x.rank else 1, largest)
    return _with_values(graph, x, lines, index, True)


@operator(
    "aten.sort.default",
    "Tensor self, int dim=-1, bool descending=False",
    traits="ranks",
    along=along_dim,
)
@operator(
    "aten.sort.stable",
    "Tensor self, Ignored stable, int dim=-1, bool descending=False",
    traits="ranks",
    along=along_dim,
)
def sort(graph: Graph, x: Value, dim: int, descending: bool) -> list[Value]:
    return top_k(graph, x, x.shape[x.axis(dim)] if x.rank else 1, dim, descending)


@operator(
    "aten.kthvalue.default",
    "Tensor self, int k, int dim=-1, bool keepdim=False",
    traits="exact",
    along=_after_count,
)
def kth_value(graph: Graph, x: Value, k: int, dim: int, keepdim: bool) -> list[Value]:
    lines = Lines.of(x, dim)
    folded = lines.fold(x)
    require(1 <= k <= folded.shape[1], f"there is no element {k} among {folded.shape[1]}")
    index = ranking(graph, folded, k, False).narrow(1, k - 1, 1)
    return _with_values(graph, x, lines, index, keepdim)


def median(skip_nan: bool, graph: Graph, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """The lower middle element. Unless NaN is skipped, a line that has one gives the first."""
    lines = Lines.of(x, dim)
    folded = lines.fold(x)
    length = folded.shape[1]
    require(length > 0, "an empty dimension has no median")
    missing = reduce(graph, cast(graph, apply("isnan", graph, folded), "int32"), [1], "sum", True)
    # NaN sorts last, so the numbers are the first `b - a` of the ranking.
    expression = "max(b - a - 1, 0) / 2" if skip_nan else "select(b - a, (b - 1) / 2, a == 0)"
    place = graph.pointwise("middle", expression, [missing, length], "int32")
    index = pick(graph, ranking(graph, folded, length, False), place)
    return _with_values(graph, x, lines, index, keepdim)


def median_of_all(skip_nan: bool, graph: Graph, x: Value) -> Value:
    return median(skip_nan, graph, x.reshape([x.size]), 0, False)[0]


for _kind in ("median", "nanmedian"):
    _register = _choosing(f"aten.{_kind}.dim", "Tensor self, int dim, bool keepdim=False")
    _register(functools.partial(median, _kind == "nanmedian"))
    _register = operator(f"aten.{_kind}.default", "Tensor self", traits="exact")
    _register(functools.partial(median_of_all, _kind == "nanmedian"))


@operator(
    "aten.searchsorted.Tensor",
    "Tensor sorted_sequence, Tensor self, bool out_int32=False, bool right=False, str? side=None, "
    "Tensor? sorter=None",
)
def search_sorted(
    graph: Graph,
    sequence: Value,
    x: Value,
    narrow: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    fits = sequence.rank == 1 or (sequence.rank > 1 and sequence.shape[:-1] == x.shape[:-1])
    require(fits, f"cannot search {list(sequence.shape)} for {list(x.shape)}")
    require(side in (None, "left", "right"), "the side must be 'left' or 'right'")
    dtype = promote(sequence, x)
    lines = fold(cast(graph, sequence, dtype), sequence.rank - 1, sequence.rank)
    if sorter is not None:
        valid = sorter.shape == sequence.shape and sorter.dtype in ("int32", "int64")
        require(valid, "the sorter must be indices, of the sequence's shape")
        lines = pick(graph, lines, sorter.reshape(lines.shape), checked=True)
    shape = (lines.shape[0], math.prod(x.shape[sequence.rank - 1 :]))
    constants = {"LENGTH": lines.shape[1], "RIGHT": right or side == "right"}
    kernel = each("direct", "search.wgsl", shape, 32, floats=dtype == "float32", **constants)
    inputs = {"lines": lines, "x": cast(graph, x, dtype).reshape(shape)}
    found = graph.launch("search", [kernel], inputs, shape, "int32" if narrow else "int64")
    return found.reshape(x.shape)


@operator(
    "aten.bucketize.Tensor",
    "Tensor self, Tensor boundaries, bool out_int32=False, bool right=False",
)
def bucketize(graph: Graph, x: Value, boundaries: Value, narrow: bool, right: bool) -> Value:
    require(boundaries.rank == 1, "the boundaries must be a vector")
    return search_sorted(graph, boundaries, x, narrow, right)
