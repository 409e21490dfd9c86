"""Reading by index: embedding, gather, index_select and advanced indexing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.layout import Shape
from wgtorch.ops.core.lines import Lines, fold
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import largest
from wgtorch.ops.core.value import Value, broadcast_shape


def out_of_range(length: int) -> str:
    return f"an index is out of range for a dimension of size {length}"


def require_indices(index: Value, length: int) -> None:
    require(index.dtype in ("int32", "int64"), f"indices must be int32 or int64, not {index.dtype}")
    require(index.size == 0 or length > 0, "cannot index a dimension of size 0")


def pick(graph: Graph, x: Value, index: Value, *, checked: bool = False) -> Value:
    """`x[a, index[a, m, b], b]`. Only `checked` indices may be out of range."""
    constants = {"rows": False, "checked": checked, "LENGTH": x.shape[1], "NEGATIVE": False}
    kernel = each("elements", "gather.wgsl", index.shape, 0, **constants)
    fault = out_of_range(x.shape[1]) if checked else None
    inputs = {"x": x, "index": index}
    return graph.launch("gather", [kernel], inputs, index.shape, x.dtype, fault=fault)


def take(graph: Graph, x: Value, index: Value, *, negative: bool = False) -> Value:
    """`x[a, index[m], b]` of a flattened index, which counts from the end if `negative`."""
    require_indices(index, x.shape[1])
    if x.is_constant and x.size and not graph.constants.fits(x):
        runs = graph.constants.cut(x, 1)
        pieces = [(run.shape[1], partial(_take, graph, run, negative=False)) for run in runs]
        return take_from_pieces(graph, pieces, index, negative)
    return _take(graph, x, index, negative)


def _take(graph: Graph, x: Value, index: Value, negative: bool) -> Value:
    outer, length, inner = x.shape
    shape = (outer, index.size, inner)
    constants = {"rows": True, "checked": True, "LENGTH": length, "NEGATIVE": negative}
    kernel = each("rows", "gather.wgsl", shape, 0, vector=largest(inner) >= 4, **constants)
    inputs = {"x": x, "index": index.reshape([index.size])}
    return graph.launch("take", [kernel], inputs, shape, x.dtype, fault=out_of_range(length))


def take_from_pieces(
    graph: Graph,
    pieces: Sequence[tuple[int, Callable[[Value], Value]]],
    index: Value,
    negative: bool = False,
) -> Value:
    """`take` from runs of rows, each given by its length and a function that takes from it.

    Each run answers every index with its nearest row, and the right answer is kept.
    """
    total = sum(length for length, _ in pieces)
    rows = flat_index(graph, [total], [index.reshape([1, index.size, 1])], negative=negative)
    answers: list[Value] = []
    start = 0
    for length, take_rows in pieces:
        operands = (rows, start, length - 1)
        taken = take_rows(graph.pointwise("index", "max(min(a - b, c), 0)", operands, "int32"))
        if answers:
            choice = (rows, start, answers[-1], taken)
            taken = graph.pointwise("where", "select(c, d, a >= b)", choice, taken.dtype)
        answers.append(taken)
        start += length
    return answers[-1]


@operator(
    "aten.embedding.default",
    "Tensor weight, Tensor indices, Ignored padding_idx, Ignored scale_grad, Ignored sparse",
    traits="moves",
)
def embedding(graph: Graph, table: Value, index: Value) -> Value:
    require(table.rank == 2, f"the table must be a matrix, not {list(table.shape)}")
    return take(graph, fold(table, 0, 1), index).reshape((*index.shape, table.shape[1]))


@operator("aten.index_select.default", "Tensor self, int dim, Tensor index", traits="moves")
def index_select(graph: Graph, x: Value, dim: int, index: Value) -> Value:
    require(index.rank <= 1, f"the index must be a vector, not {list(index.shape)}")
    lines = Lines.of(x, dim)
    return lines.unfold(take(graph, lines.fold(x), index))


def at_least_vector(x: Value) -> Value:
    return x.reshape(x.shape or (1,))


def corner(x: Value, shape: Shape, whole_axis: int | None = None) -> Value:
    """The part of `x` that an index of this shape addresses."""
    require(x.rank == len(shape), f"an index of {list(shape)} does not fit {list(x.shape)}")
    for axis, length in enumerate(shape):
        x = x if axis == whole_axis else x.narrow(axis, 0, length)
    return x


@operator(
    "aten.gather.default", "Tensor self, int dim, Tensor index, Ignored sparse_grad", traits="moves"
)
def gather(graph: Graph, x: Value, dim: int, index: Value) -> Value:
    x, indices, axis = at_least_vector(x), at_least_vector(index), x.axis(dim)
    if index.size == 0:
        return graph.full(index.shape, 0, x.dtype)
    require_indices(index, x.shape[axis])
    x = corner(x, indices.shape, axis)
    lines = Lines.of(x, axis)
    picked = pick(graph, lines.fold(x), lines.fold(indices), checked=True)
    return lines.unfold(picked).reshape(index.shape)


@dataclass(frozen=True)
class Selection:
    """Advanced indexing: once `x` is permuted by `order`, its axes from `start` to `end` are
    the indexed ones, and the broadcast indices take their place."""

    order: list[int]
    start: int
    end: int

    @staticmethod
    def of(x: Value, indices: Sequence[Value | None]) -> Selection:
        axes = [axis for axis, index in enumerate(indices) if index is not None]
        require(axes and len(indices) <= x.rank, f"{len(indices)} indices do not fit {x.rank} axes")
        start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        others = [axis for axis in range(x.rank) if axis not in axes]
        return Selection(others[:start] + axes + others[start:], start, start + len(axes))

    def fold(self, x: Value) -> Value:
        return fold(x.permute(self.order), self.start, self.end)

    def shape(self, x: Value, middle: Shape) -> Shape:
        """The shape of what indices of shape `middle` select."""
        lengths = x.permute(self.order).shape
        return (*lengths[: self.start], *middle, *lengths[self.end :])


def flat_index(
    graph: Graph, lengths: Sequence[int], indices: Sequence[Value | None], *, negative: bool
) -> Value:
    """Indices along several axes as one row-major index, with each one's range checked."""
    pairs = [(n, index) for n, index in zip(lengths, indices, strict=False) if index is not None]
    shape = broadcast_shape(*(index.shape for _, index in pairs))
    flat = graph.full(shape, 0, "int32")
    for length, index in pairs:
        require_indices(index, length if math.prod(shape) else 1)
        expression = "a * c + checked_index(b, c, d != 0)"
        operands = (flat, index, length, int(negative))
        flat = graph.pointwise("index", expression, operands, "int32", fault=out_of_range(length))
    return flat


@operator("aten.index.Tensor", "Tensor self, Tensor?[] indices", traits="moves")
def advanced_index(graph: Graph, x: Value, indices: Sequence[Value | None]) -> Value:
    given = [index for index in indices if index is not None]
    masked = any(index.dtype in ("bool", "uint8") for index in given)
    require(not masked, "a mask selects a number of elements that varies: use torch.where")
    selection = Selection.of(x, indices)
    index = given[0] if len(given) == 1 else flat_index(graph, x.shape, indices, negative=True)
    taken = take(graph, selection.fold(x), index, negative=True)
    return taken.reshape(selection.shape(x, index.shape))
