"""Writing by index: scatter, index_put, and the operators that replace a slice.

WebGPU has no float atomics, and racing writes would vary from run to run. So each element of the
result instead looks up the writes aimed at it, and applies them in order, as torch's CPU does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.ops import views
from wgtorch.ops.core.dtypes import cast
from wgtorch.ops.core.graph import Graph, Number, each
from wgtorch.ops.core.lines import Lines, fold
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import largest
from wgtorch.ops.core.spatial import per_axis
from wgtorch.ops.core.target import LOOP_BUDGET
from wgtorch.ops.core.value import Value, broadcast_shape
from wgtorch.ops.factories import filled, positions
from wgtorch.ops.indexing import Selection, at_least_vector, corner, flat_index, take
from wgtorch.ops.ordering import ranking
from wgtorch.ops.pointwise import apply, spelling, where
from wgtorch.ops.scans import scan

UNSORTED_WRITES = 64
"""Up to this many writes to a line are searched one by one. More are sorted first."""
UNBLOCKED_WRITES = 4096
"""Past this many, blocks of writes to one place are combined first, which keeps loops short."""

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def put(
    graph: Graph,
    x: Value,
    keys: Value,
    source: Value,
    combine: str | None = None,
    include_self: bool = True,
) -> Value:
    """Folded `x` after `x[a, keys[a, m, b], b] = source[a, m, b]`, for keys known to be in range.

    `keys` may broadcast. `combine` is a row of the pointwise table to apply in place of `=`.
    """
    count, most = source.shape[1], largest(source.shape[1])
    if source.size == 0:
        return x
    expression, fault = spelling(combine, x.dtype) if combine else ("b", None)
    inputs = {"keys": keys.expand(source.shape), "source": cast(graph, source, x.dtype)}
    if most > UNSORTED_WRITES:
        inputs["order"] = ranking(graph, keys, count, False).expand(source.shape)
    block = math.isqrt(most) if combine and most > UNBLOCKED_WRITES else 0
    trips = 64 + (3 * block + 2 if block else min(most, UNBLOCKED_WRITES))
    require(trips <= LOOP_BUDGET, f"cannot combine as many as {count} writes")
    constants: dict[str, Any] = {"COUNT": count, "BLOCK": block, "INCLUDE_SELF": include_self}
    constants |= {"expression": expression, "sorted": "order" in inputs, "replace": not combine}

    def launch(shape: Sequence[int], summarise: bool, **more: Value) -> Value:
        kernel = each("lookup", "scatter.wgsl", shape, trips, summarise=summarise, **constants)
        return graph.launch("scatter", [kernel], inputs | more, shape, x.dtype, fault=fault)

    if block:
        inputs["totals"] = launch((x.shape[0], count // block, x.shape[2]), True)
    return launch(x.shape, False, x=x)


def _scatter(
    graph: Graph,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    combine: str | None,
    include_self: bool = True,
) -> Value:
    whole, index, axis = at_least_vector(x), at_least_vector(index), x.axis(dim)
    if index.size == 0:
        return x
    part = corner(whole, index.shape, axis)
    lines = Lines.of(part, axis)
    keys = lines.fold(flat_index(graph, [whole.shape[axis]], [index], negative=False))
    writes = lines.fold(corner(at_least_vector(source), index.shape))
    part = lines.unfold(put(graph, lines.fold(part), keys, writes, combine, include_self))
    # Where the index is smaller than x, the rest of x is joined on again, an axis at a time.
    for other in range(whole.rank):
        part = graph.splice(corner(whole, part.shape, other), part, other, 0)
    return part.reshape(x.shape)


_SCATTER = "Tensor self, int dim, Tensor index"


@operator("aten.scatter.src", f"{_SCATTER}, Tensor src")
@operator("aten.scatter.value", f"{_SCATTER}, Scalar value")
@operator("aten.scatter.reduce", f"{_SCATTER}, Tensor src, str reduce")
@operator("aten.scatter.value_reduce", f"{_SCATTER}, Scalar value, str reduce")
def scatter(
    graph: Graph, x: Value, dim: int, index: Value, source: Value | Number, how: str | None = None
) -> Value:
    rows = {None: None, "add": "add", "multiply": "mul"}
    require(how in rows, "the reduction must be 'add' or 'multiply'")
    if not isinstance(source, Value):
        source = filled(graph, index.shape, source, x.dtype)
    return _scatter(graph, x, dim, index, source, rows[how])


@operator("aten.scatter_add.default", f"{_SCATTER}, Tensor src")
def scatter_add(graph: Graph, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(graph, x, dim, index, source, "add")


@operator("aten.scatter_reduce.two", f"{_SCATTER}, Tensor src, str reduce, bool include_self=True")
def scatter_reduce(
    graph: Graph, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool
) -> Value:
    require(how in _REDUCTIONS, f"the reduction must be one of {', '.join(_REDUCTIONS)}")
    result = _scatter(graph, x, dim, index, source, _REDUCTIONS[how], include_self)
    if how != "mean":
        return result
    ones = [graph.full(shape, 1, "int32") for shape in (x.shape, index.shape)]
    counts = _scatter(graph, ones[0], dim, index, ones[1], "add", include_self)
    return cast(
        graph, apply("div" if x.is_float else "floor_divide", graph, result, counts), x.dtype
    )


@operator(
    "aten.index_put.default", "Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False"
)
def index_put(
    graph: Graph, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    values = cast(graph, values, x.dtype)
    if len(given) == 1 and given[0][1].dtype in ("bool", "uint8"):
        return _put_masked(graph, x, *given[0], values, accumulate)
    selection = Selection.of(x, indices)
    keys = flat_index(graph, x.shape, indices, negative=True)
    writes = values.expand(selection.shape(x, keys.shape))
    writes = fold(writes, selection.start, selection.start + keys.rank)
    combine = "add" if accumulate else None
    result = put(graph, selection.fold(x), fold(keys, 0, keys.rank), writes, combine)
    return result.reshape(x.permute(selection.order).shape).unpermute(selection.order)


def _put_masked(
    graph: Graph, x: Value, start: int, mask: Value, values: Value, accumulate: bool
) -> Value:
    end = start + mask.rank
    require(x.shape[start:end] == mask.shape, f"a mask of {list(mask.shape)} does not fit")
    after = x.shape[end:]
    count = values.shape[-len(after) - 1] if values.rank > len(after) else 1
    writes = fold(values.expand((*x.shape[:start], count, *after)), start, start + 1)
    mask, folded = fold(cast(graph, mask, "bool"), 0, mask.rank), fold(x, start, end)
    writes = writes if count == 1 else _deal(graph, writes, mask)
    writes = apply("add", graph, folded, writes) if accumulate else writes
    return where(graph, mask, writes, folded).reshape(x.shape)


def _deal(graph: Graph, source: Value, mask: Value) -> Value:
    """The rows of a folded source, handed out in turn to the true places of a folded mask."""
    turns = scan(graph, cast(graph, mask, "int32"), "add")
    return take(graph, source, graph.pointwise("turn", "max(a - 1, 0)", [turns], "int32"))


@operator("aten.masked_scatter.default", "Tensor self, Tensor mask, Tensor source", traits="moves")
def masked_scatter(graph: Graph, x: Value, mask: Value, source: Value) -> Value:
    require(mask.dtype == "bool", "the mask must be a bool tensor")
    shape = broadcast_shape(x.shape, mask.shape)
    writes = fold(cast(graph, source, x.dtype), 0, source.rank)
    dealt = _deal(graph, writes, fold(mask.expand(shape), 0, len(shape)))
    return where(graph, mask, dealt.reshape(shape), x)


def _put_at(graph: Graph, x: Value, places: Value, source: Value) -> Value:
    """Write to the places that a view of `positions(x.shape)` names."""
    require(source.shape == places.shape, f"expected {list(places.shape)} to write")
    flat = [fold(value, 0, value.rank) for value in (x, places, source)]
    return put(graph, flat[0], flat[1], flat[2]).reshape(x.shape)


@operator(
    "aten.slice_scatter.default",
    "Tensor self, Tensor src, int dim=0, int? start=None, int? end=None, int step=1",
    traits="moves",
)
def slice_scatter(
    graph: Graph, x: Value, source: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    (first, count), axis = views.slice_range(x, dim, start, end, step), x.axis(dim)
    shape = x.narrow(axis, first, count, step).shape
    require(source.shape == shape, f"expected {list(shape)} to write, not {list(source.shape)}")
    if step == 1:
        return graph.splice(x, cast(graph, source, x.dtype), axis, first)
    lines = Lines.of(x, axis)
    keys = positions((1, x.shape[axis], 1)).narrow(1, first, count, step)
    return lines.unfold(put(graph, lines.fold(x), keys, lines.fold(source)))


@operator(
    "aten.select_scatter.default", "Tensor self, Tensor src, int dim, int index", traits="moves"
)
def select_scatter(graph: Graph, x: Value, source: Value, dim: int, index: int) -> Value:
    shape = views.select(graph, x, dim, index).shape
    require(source.shape == shape, f"expected {list(shape)} to write, not {list(source.shape)}")
    part, axis = views.unsqueeze(graph, cast(graph, source, x.dtype), dim), x.axis(dim)
    return graph.splice(x, part, axis, index + x.shape[axis] if index < 0 else index)


@operator(
    "aten.diagonal_scatter.default",
    "Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1",
    traits="moves",
)
def diagonal_scatter(
    graph: Graph, x: Value, source: Value, offset: int, first: int, second: int
) -> Value:
    places = views.diagonal(graph, positions(x.shape), offset, first, second)
    return _put_at(graph, x, places, source)


@operator(
    "aten.as_strided_scatter.default",
    "Tensor self, Tensor src, int[] size, int[] stride, int? storage_offset=None",
    traits="moves",
)
def as_strided_scatter(
    graph: Graph,
    x: Value,
    source: Value,
    size: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
) -> Value:
    return _put_at(graph, x, positions(x.shape).restride(size, strides, offset or 0), source)


@operator(
    "aten.col2im.default",
    "Tensor self, int[] output_size, int[] kernel_size, int[] dilation, int[] padding, "
    "int[] stride",
)
def columns_to_image(graph: Graph, x: Value, *arguments: Sequence[int]) -> Value:
    """`F.fold`: add each patch into a padded image, and cut the padding off."""
    names = ("output_size", "kernel_size", "dilation", "padding", "stride")
    size, taps, dilation, padding, stride = (
        per_axis(name, numbers, 2, int(name != "padding"))
        for name, numbers in zip(names, arguments, strict=True)
    )
    height, width = (size[n] + 2 * padding[n] for n in (0, 1))
    counts = [
        (side - dilation[n] * (taps[n] - 1) - 1) // stride[n] + 1
        for n, side in enumerate((height, width))
    ]
    fits = x.rank in (2, 3) and all(n > 0 for n in counts) and x.shape[-1] == math.prod(counts)
    require(fits, f"{list(x.shape)} does not hold the patches of an image of {size}")
    planes = (*x.shape[:-2], x.shape[-2] // math.prod(taps))
    steps = [dilation[0] * width, dilation[1], stride[0] * width, stride[1]]
    keys = fold(positions((height, width)).restride([*taps, *counts], steps), 0, 4)
    blank = graph.full((math.prod(planes), height * width, 1), 0, x.dtype)
    patches = x.reshape((math.prod(planes), keys.size, 1))
    image = put(graph, blank, keys, patches, "add").reshape((*planes, height, width))
    return image.narrow(-2, padding[0], size[0]).narrow(-1, padding[1], size[1])
