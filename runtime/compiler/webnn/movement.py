"""Views, factories, padding and indexing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.sizes import maximum, minimum, varies
from wgtorch.runtime.compiler.webnn.graph import (
    BOOL,
    INT,
    Node,
    Site,
    broadcast,
    concat,
    constant,
    each,
    iota,
    lift,
    lowers,
    where,
)

lowers(
    "clone alias_copy detach_copy lift_fresh_copy et_vk.prepack dim_order_ops._clone_dim_order "
    "view_copy squeeze_copy.dim squeeze_copy.dims unsqueeze_copy"
)(lambda site, x, *_: x.reshape(site.shape))
lowers("permute_copy")(lambda site, x, order: x.permute(order))
lowers("transpose_copy.int")(lambda site, x, first, second: x.swap(first, second))
lowers("t_copy")(lambda site, x: x.swap(0, -1))
lowers("expand_copy")(lambda site, x, *_: x.expand(site.shape))


@lowers("full full_like fill.Scalar scalar_tensor")
def full(site: Site, *arguments: Any) -> Node:
    number = arguments[-1]
    if site.declared in ("int8", "uint8"):
        number = int(np.array(int(number)).astype(site.declared))
    return lift(number, site.dtype).expand(site.shape)


@lowers("arange.start_step")
def arange(site: Site, start: float, end: float, step: float) -> Node:
    if varies(start, step, *site.shape):
        return iota(site.shape[0]).to(site.dtype) * step + start
    return constant(
        (np.arange(site.shape[0]) * step + start).astype(site.declared).astype(site.dtype)
    )


lowers("ones")(lambda site, _: full(site, 1))
lowers("zeros empty.memory_format empty_strided dim_order_ops._empty_dim_order")(
    lambda site, _: full(site, 0)
)
lowers("arange")(lambda site, end: arange(site, 0, end, 1))


@lowers("slice_copy.Tensor")
def take_slice(site: Site, x: Node, dim: int, start: int | None, end: Any, step: int) -> Node:
    start, length = start or 0, x.shape[dim]
    first = maximum(start + length, 0) if start < 0 else minimum(start, length)
    return x.narrow(dim, first, site.shape[dim], 1 if site.shape[dim] == 1 else step)


@lowers("select_copy.int")
def select(site: Site, x: Node, dim: int, index: int) -> Node:
    return x.narrow(dim, index + x.shape[dim] if index < 0 else index, 1).reshape(site.shape)


@lowers("split_with_sizes_copy")
def split_with_sizes(site: Site, x: Node, sizes: Sequence[int], dim: int) -> list[Node]:
    starts = itertools.accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers("split_copy.Tensor")
def split(site: Site, x: Node, size: int, dim: int) -> list[Node]:
    whole = len(site.read) - 1
    return split_with_sizes(site, x, [*[size] * whole, x.shape[dim] - size * whole], dim)


lowers("unbind_copy.int")(
    lambda site, x, dim: [select(site, x, dim, n) for n in range(x.shape[dim])]
)


@lowers("flip")
def flip(site: Site, x: Node, dims: Sequence[int]) -> Node:
    return x.then("reverse", {"axes": [x.axis(dim) for dim in dims]}) if x.rank and dims else x


@lowers("repeat")
def repeat(site: Site, x: Node, repeats: Sequence[int]) -> Node:
    return x.padded_to(len(repeats)).then("tile", list(repeats), shape=site.shape)


@lowers("pixel_shuffle")
def pixel_shuffle(site: Site, x: Node, factor: int) -> Node:
    blocks = x.reshape([math.prod(site.shape[:-2]), factor, factor, *x.shape[-2:]])
    return blocks.permute([0, 3, 1, 4, 2]).reshape(site.shape)


@lowers("pixel_unshuffle")
def pixel_unshuffle(site: Site, x: Node, factor: int) -> Node:
    woven = x.reshape([math.prod(x.shape[:-2]), site.shape[-2], factor, site.shape[-1], factor])
    return woven.permute([0, 2, 4, 1, 3]).reshape(site.shape)


@lowers("cat")
def cat(site: Site, tensors: Sequence[Node], dim: int) -> Node:
    return concat([x.to(site.dtype) for x in tensors if x.size != 0] or tensors[:1], dim)


@lowers("stack")
def stack(site: Site, tensors: Sequence[Node], dim: int) -> Node:
    shape = list(site.shape)
    shape[dim] = 1
    return cat(site, [x.reshape(shape) for x in tensors], dim)


def _strided(at: NDArray[Any], size: Any, strides: Any, offset: int | None) -> NDArray[Any]:
    steps = [stride * at.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(at.ravel()[offset or 0 :], size, steps)


def _unfolded(at: NDArray[Any], dim: int, size: int, step: int) -> NDArray[Any]:
    windows = np.lib.stride_tricks.sliding_window_view(np.atleast_1d(at), size, dim)
    return _sliced(windows, dim % max(at.ndim, 1), None, None, step)


def _sliced(at: NDArray[Any], dim: int, *span: int | None) -> NDArray[Any]:
    return at[(slice(None),) * (dim % at.ndim) + (slice(*span),)]


def _positions(view: Callable[..., Any], x: Node, *arguments: Any) -> NDArray[Any]:
    """Where each element of a view lies in the tensor."""
    require(not varies(*x.shape, *arguments), "its table of positions needs fixed sizes")
    return np.asarray(view(np.arange(x.size, dtype=INT).reshape(x.shape), *arguments))


def _read(view: Callable[..., Any], site: Site, x: Node, *arguments: Any) -> Node:
    at = _positions(view, x, *arguments).ravel()
    return x.reshape([x.size]).take(0, constant(at)).reshape(site.shape)


def _write(view: Callable[..., Any], site: Site, x: Node, source: Node, *arguments: Any) -> Node:
    at = np.arange(x.size, dtype=INT) if not varies(*x.shape) else np.empty(0, INT)
    written = _positions(view, x, *arguments).ravel()
    at[written] = x.size + np.arange(written.size)
    both = concat([x.reshape([x.size]), source.to(x.dtype).reshape([source.size])], 0)
    return both.take(0, constant(at)).reshape(site.shape)


_view: Callable[..., Any]
for _name, _view in (("as_strided", _strided), ("diagonal", np.diagonal), ("unfold", _unfolded)):
    lowers(f"{_name}_copy")(functools.partial(_read, _view))
for _name, _view in (("as_strided", _strided), ("diagonal", np.diagonal), ("slice", _sliced)):
    lowers(f"{_name}_scatter")(functools.partial(_write, _view))
lowers("select_scatter")(functools.partial(_write, lambda at, dim, index: at.take(index, dim)))


def pad(x: Node, amounts: Sequence[int], **options: Any) -> Node:
    """`amounts` are torch's: pairs from the last axis back, which crop where they are negative."""
    before, after = [0] * x.rank, [0] * x.rank
    for axis, low, high in zip(range(x.rank)[::-1], amounts[::2], amounts[1::2], strict=False):
        before[axis], after[axis] = maximum(low, 0), maximum(high, 0)
    if any(n != 0 for n in before + after):
        shape = [sum(parts) for parts in zip(before, x.shape, after, strict=True)]
        x = x.then("pad", before, after, options, shape=shape)
    for axis, low, high in zip(range(x.rank)[::-1], amounts[::2], amounts[1::2], strict=False):
        x = x.narrow(axis, maximum(-low, 0), x.shape[axis] + minimum(low, 0) + minimum(high, 0))
    return x


lowers("constant_pad_nd")(
    lambda site, x, amounts, n: pad(x, amounts, value=lift(n, x.dtype).args[0])
)
lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(
    lambda site, x, amounts: pad(x, amounts, mode="reflection")
)


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replicate(site: Site, x: Node, amounts: Sequence[int]) -> Node:
    for back, before in enumerate(amounts[::2], 1):
        places = each("max", iota(site.shape[-back]) - before, 0)
        x = x.take(-back, each("min", places, x.shape[-back] - 1))
    return x


def checked(site: Site, index: Node, length: int, wraps: bool = False) -> Node:
    """WebNN clamps an index that is out of range, where torch raises."""
    require(index.dtype != BOOL, "a mask cannot index")
    index = where(index < 0, index + length, index) if wraps else index
    site.fault((index < 0) | (index > length - 1), "an index is out of range")
    return index


lowers("embedding")(lambda site, table, at: table.take(0, checked(site, at, table.shape[0])))


@lowers("index_select")
def index_select(site: Site, x: Node, dim: int, index: Node) -> Node:
    x = x.padded_to(1)
    return x.take(dim, checked(site, index, x.shape[dim]).padded_to(1)).reshape(site.shape)


@lowers("gather")
def gather(site: Site, x: Node, dim: int, index: Node) -> Node:
    x, index = x.padded_to(1), index.padded_to(1)
    return elements(x, dim, checked(site, index, x.shape[dim])).reshape(site.shape)


def elements(x: Node, dim: int, index: Node) -> Node:
    """`gatherElements`, which not every backend has for indices that are computed."""
    flat = lift(0, INT)
    for axis, length in enumerate(index.shape):
        own = iota(length).reshape([length, *[1] * (x.rank - axis - 1)])
        flat = flat * x.shape[axis] + (index if axis == x.axis(dim) else own)
    return x.reshape([x.size]).take(0, flat.reshape([index.size])).reshape(index.shape)


@lowers("index.Tensor")
def advanced_index(site: Site, x: Node, indices: Sequence[Node | None]) -> Node:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, rest = list(given), [axis for axis in range(x.rank) if axis not in given]
    flat = lift(0, INT)
    for axis, index in given.items():
        flat = flat * x.shape[axis] + checked(site, index, x.shape[axis], wraps=True)
    # The indexed axes keep their place only if they are neighbours.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    x = x.permute([*rest[:place], *axes, *rest[place:]])
    end = place + len(axes)
    x = x.reshape([*x.shape[:place], math.prod(x.shape[place:end]), *x.shape[end:]])
    count = math.prod(broadcast(*(index.shape for index in given.values())))
    return x.take(place, flat.reshape([count])).reshape(site.shape)
