"""Operators that only rearrange: each gives another view of the same block, and copies nothing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from wgtorch.errors import require
from wgtorch.ops.core.dtypes import cast, unchanged, widest
from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.layout import Strided
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, maximum, minimum, smallest, varies
from wgtorch.ops.core.value import Value

MAX_PIECES = 2**16

_view = functools.partial(operator, traits="view")


@_view("aten.clone.default", "Tensor self, Ignored memory_format")
@_view("aten.alias_copy.default", "Tensor self")
@_view("aten.detach_copy.default", "Tensor self")
@_view("aten.lift_fresh_copy.default", "Tensor self")
@_view("et_vk.prepack.default", "Tensor self", reference=unchanged)
@_view(
    "dim_order_ops._clone_dim_order.default",
    "Tensor self, Ignored non_blocking, Ignored dim_order",
    reference=unchanged,
)
def identity(graph: Graph, x: Value) -> Value:
    return x


@_view("aten.view_copy.default", "Tensor self, int[] size")
def view(graph: Graph, x: Value, size: Sequence[int]) -> Value:
    return x.reshape(size)


@_view("aten.permute_copy.default", "Tensor self, int[] dims")
def permute(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    return x.permute(order)


@_view("aten.transpose_copy.int", "Tensor self, int dim0, int dim1")
def transpose(graph: Graph, x: Value, first: int, second: int) -> Value:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swap.get(axis, axis) for axis in range(x.rank)])


@_view("aten.t_copy.default", "Tensor self")
def transpose_matrix(graph: Graph, x: Value) -> Value:
    require(x.rank <= 2, f"expected a matrix, not {list(x.shape)}")
    return transpose(graph, x, 0, -1)


@_view("aten.squeeze_copy.dims", "Tensor self, int[] dim")
def squeeze(graph: Graph, x: Value, dims: Sequence[int]) -> Value:
    axes = {x.axis(dim) for dim in dims}
    for length in (n for axis, n in enumerate(x.shape) if axis in axes and varies(n)):
        problem = f"the rank of its result depends on whether {length} is 1"
        require(smallest(length) > 1, f"{problem}: name the axes to squeeze, or narrow the range")
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@_view("aten.squeeze_copy.dim", "Tensor self, int dim")
def squeeze_one(graph: Graph, x: Value, dim: int) -> Value:
    return squeeze(graph, x, [dim])


@_view("aten.unsqueeze_copy.default", "Tensor self, int dim")
def unsqueeze(graph: Graph, x: Value, dim: int) -> Value:
    return x.reshape((1, *x.shape)).move_axis(0, dim)


@_view("aten.expand_copy.default", "Tensor self, int[] size, bool implicit=False")
def expand(graph: Graph, x: Value, size: Sequence[int], implicit: bool) -> Value:
    kept = [-1] * (len(size) - x.rank) + list(x.shape)
    return x.expand([old if new == -1 else new for old, new in zip(kept, size, strict=False)])


def slice_range(
    x: Value, dim: int, start: int | None, end: int | None, step: int
) -> tuple[int, int]:
    """The first position that a slice takes along an axis, and how many it takes."""
    require(x.rank > 0 and step > 0, "a slice needs a dimension and a positive step")
    length = x.shape[x.axis(dim)]

    def position(given: int) -> int:
        return maximum(given + length, 0) if given < 0 else minimum(given, length)

    first, stop = position(start or 0), length if end is None else position(end)
    return first, ceil_div(maximum(stop - first, 0), step)


@_view(
    "aten.slice_copy.Tensor", "Tensor self, int dim=0, int? start=None, int? end=None, int step=1"
)
def take_slice(
    graph: Graph, x: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    return x.narrow(dim, *slice_range(x, dim, start, end, step), step)


@_view("aten.select_copy.int", "Tensor self, int dim, int index")
def select(graph: Graph, x: Value, dim: int, index: int) -> Value:
    require(x.rank > 0, "cannot select from a tensor of no dimensions")
    start = index + x.shape[x.axis(dim)] if index < 0 else index
    return squeeze(graph, x.narrow(dim, start, 1), [dim])


@_view("aten.split_with_sizes_copy.default", "Tensor self, int[] split_sizes, int dim=0")
def split_with_sizes(graph: Graph, x: Value, sizes: Sequence[int], dim: int) -> list[Value]:
    fits = x.rank > 0 and sum(sizes) == x.shape[x.axis(dim)]
    require(fits, f"the sizes do not add up to dimension {dim} of {list(x.shape)}")
    starts = itertools.accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@_view("aten.split_copy.Tensor", "Tensor self, int split_size, int dim=0")
def split(graph: Graph, x: Value, size: int, dim: int) -> list[Value]:
    _, count = slice_range(x, dim, None, None, size)
    require(not varies(count), f"the number of pieces, {count}, varies")
    require(count <= MAX_PIECES, f"a split may have at most {MAX_PIECES} pieces")
    return [take_slice(graph, x, dim, n * size, (n + 1) * size, 1) for n in range(count or 1)]


@_view("aten.unbind_copy.int", "Tensor self, int dim=0")
def unbind(graph: Graph, x: Value, dim: int) -> list[Value]:
    return [select(graph, piece, dim, 0) for piece in split(graph, x, 1, dim)]


@_view("aten.flip.default", "Tensor self, int[] dims")
def flip(graph: Graph, x: Value, dims: Sequence[int]) -> Value:
    for axis in map(x.axis, dims):
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1) if x.rank else x
    return x


@_view("aten.repeat.default", "Tensor self, int[] repeats")
def repeat(graph: Graph, x: Value, repeats: Sequence[int]) -> Value:
    require(len(repeats) >= x.rank, f"{list(x.shape)} needs a repeat count for each dimension")
    pairs = list(zip(repeats, [1] * (len(repeats) - x.rank) + list(x.shape), strict=True))
    spaced = x.reshape([n for _, length in pairs for n in (1, length)])
    tiled = spaced.expand([n for pair in pairs for n in pair])
    return tiled.reshape([count * length for count, length in pairs])


@_view(
    "aten.as_strided_copy.default",
    "Tensor self, int[] size, int[] stride, int? storage_offset=None",
)
def as_strided(
    graph: Graph, x: Value, size: Sequence[int], strides: Sequence[int], offset: int | None
) -> Value:
    return x.restride(size, strides, offset or 0)


@_view("aten.diagonal_copy.default", "Tensor self, int offset=0, int dim1=0, int dim2=1")
def diagonal(graph: Graph, x: Value, offset: int, first: int, second: int) -> Value:
    axes = x.axis(first), x.axis(second)
    x = x.permute([*(axis for axis in range(x.rank) if axis not in axes), *axes])
    *others, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(rows - row, columns - column), 0)
    strides = [*Strided.dense(x.shape).strides[:-2], columns + 1]
    return x.restride([*others, length], strides, row * columns + column)


@_view("aten.unfold_copy.default", "Tensor self, int dimension, int size, int step")
def unfold(graph: Graph, x: Value, dim: int, size: int, step: int) -> Value:
    axis, shape = x.axis(dim), list(x.shape or (1,))
    require(0 <= size <= shape[axis] and step > 0, f"the window does not fit {list(x.shape)}")
    strides = list(Strided.dense(shape).strides)
    strides.append(strides[axis])
    shape[axis], strides[axis] = (shape[axis] - size) // step + 1, strides[axis] * step
    windows = x.restride([*shape, size], strides)
    return windows if x.rank else windows.reshape([size])


@_view("aten.pixel_shuffle.default", "Tensor self, int upscale_factor")
def pixel_shuffle(graph: Graph, x: Value, factor: int) -> Value:
    require(x.rank >= 3 and factor > 0, "expected channels, height, width and a positive factor")
    *batch, channels, height, width = x.shape
    blocks = x.reshape((*batch, channels // factor**2, factor, factor, height, width))
    woven = blocks.move_axis(-2, -4).move_axis(-1, -2)
    return woven.reshape((*batch, channels // factor**2, height * factor, width * factor))


@_view("aten.pixel_unshuffle.default", "Tensor self, int downscale_factor")
def pixel_unshuffle(graph: Graph, x: Value, factor: int) -> Value:
    require(x.rank >= 3 and factor > 0, "expected channels, height, width and a positive factor")
    *batch, channels, height, width = x.shape
    woven = x.reshape((*batch, channels, height // factor, factor, width // factor, factor))
    blocks = woven.move_axis(-2, -1).move_axis(-4, -2)
    return blocks.reshape((*batch, channels * factor**2, height // factor, width // factor))


@operator("aten.cat.default", "Tensor[] tensors, int dim=0", traits="moves homogeneous")
def cat(graph: Graph, tensors: Sequence[Value], dim: int) -> Value:
    require(tensors, "there is nothing to join")
    dtype = widest([tensor.dtype for tensor in tensors])
    # torch lets a tensor of shape [0] join anything.
    joined = [cast(graph, tensor, dtype) for tensor in tensors if tensor.shape != (0,)]
    return graph.concatenate(joined, dim) if joined else cast(graph, tensors[0], dtype)


@operator("aten.stack.default", "Tensor[] tensors, int dim=0", traits="moves")
def stack(graph: Graph, tensors: Sequence[Value], dim: int) -> Value:
    return cat(graph, [unsqueeze(graph, tensor, dim) for tensor in tensors], dim)
