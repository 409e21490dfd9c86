"""Rotary embeddings join two halves of a tensor, one negated. That is a view, times signs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.layout import Strided, compose
from wgtorch.ops.core.sizes import varies
from wgtorch.ops.core.value import FLOATS, Value
from wgtorch.ops.views import flip
from wgtorch.program.model import Call
from wgtorch.runtime.compiler.passes.chain import Chain, Offer, Traced

_SLICE = "aten.slice_copy.Tensor"


def view_rotated_halves(chain: Chain, call: Call) -> Offer | None:
    parts = chain.program.reads(call) if call.name == "aten.cat.default" else ()
    if len(parts) != 2 or not all(chain.program.tensor(part).dtype in FLOATS for part in parts):
        return None
    (first, left), (second, right) = (_signed(chain, part) for part in parts)
    shape, (top, *inner), (other, *other_inner) = (
        left.view.shape,
        left.view.layout,
        right.view.layout,
    )
    alike = (left.index, top.shape, top.strides) == (right.index, other.shape, other.strides)
    if first == second or not alike or inner != other_inner or 0 in shape:
        return None
    axis = left.view.axis(chain.options(call)[1])
    if varies(shape[axis], step := other.offset - top.offset):
        return None
    paired = Strided(
        (*shape[:axis], 2, *shape[axis:]),
        (*top.strides[:axis], step, *top.strides[axis:]),
        top.offset,
    )
    signs = np.array([first, second], np.float32).repeat(shape[axis])
    whole = chain.program.tensor(call.args[-1]).shape

    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        source = values[left.index]
        both = Value(source.block, compose((paired, *inner), source.layout))
        # In the source's memory order, as RoPE's other product is, so that the two can be fused.
        order = Value(source.block, compose(left.view.layout, source.layout)).order
        axes = [n for a in order for n in ((a, a + 1) if a == axis else (a + (a > axis),))]
        joined = both.permute(axes).reshape([whole[a] for a in order])
        factors = graph.constant(signs.reshape(-1, *[1] * len(order[order.index(axis) + 1 :])))
        return graph.pointwise("mul", "a * b", [joined, factors]).unpermute(order)

    return lower


def fuse_partial_rotation(chain: Chain, call: Call) -> Offer | None:
    """`cat([head * cos + rotate_half(head) * sin, rest], -1)`, of one tensor's head and rest.

    It becomes one step over the whole tensor, which its reader can take as it loads.
    """
    if not (parts := _joined_last(chain, call)):
        return None
    add, cut = chain.maker(parts[0], "aten.add.Tensor"), chain.maker(parts[1], _SLICE)
    if not (add and cut and chain.options(add)[2] == 1):
        return None
    whole, shape = chain.trace(x := cut.args[0]), chain.program.tensor(parts[0]).shape
    width, length = shape[-1], whole.view.shape[-1]
    if varies(width, length) or not 0 < width < length or width % 2 or length % width:
        return None

    def is_part(traced: Traced, start: int, count: int) -> bool:
        layout = whole.view.narrow(-1, start, count).layout
        return (traced.index, traced.view.layout) == (whole.index, layout)

    def is_rotated(index: int) -> bool:
        halves = [_signed(chain, part) for part in _joined_last(chain, chain.makers.get(index))]
        return [sign for sign, _ in halves] == [-1, 1] and all(
            is_part(half, start, width // 2)
            for (_, half), start in zip(halves, (width // 2, 0), strict=True)
        )

    cosines = (b for a, b in _factors(chain, add.args[0]) if is_part(chain.trace(a), 0, width))
    sines = (b for a, b in _factors(chain, add.args[1]) if is_rotated(a))
    cos, sin = next(cosines, None), next(sines, None)
    if cos is None or sin is None or not is_part(chain.trace(parts[1]), width, length - width):
        return None
    signs = np.repeat(np.array([-1, 1, 0], np.float32), [width // 2, width // 2, length - width])

    def repeated(table: Value) -> Value:
        *outer, own = table.shape or (1,)
        spread = table.reshape((*outer, 1, own)).expand((*outer, length // width, width))
        return spread.reshape((*outer, length))

    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        given = values[x]
        if any(graph.may_change(values[index]) for index in (x, cos, sin)):
            return graph.concatenate([values[part] for part in parts], given.rank - 1)
        pairs = given.reshape((*given.shape[:-1], length // width, 2, width // 2))
        swapped = flip(graph, pairs, [-2]).reshape(given.shape)
        tables = repeated(values[cos]), repeated(values[sin]), graph.constant(signs)
        expression = "select(a, a * c + b * e * d, e != 0.0)"
        return graph.pointwise("rotate", expression, [given, swapped, *tables])

    return lower


def _joined_last(chain: Chain, call: Call | None) -> tuple[int, ...]:
    """The two tensors of floats that a call joins along their last axis, if it does."""
    if not (call and call.name == "aten.cat.default"):
        return ()
    parts, rank = chain.program.reads(call), len(chain.program.tensor(call.args[-1]).shape)
    tensors = [chain.program.tensor(part) for part in parts]
    last = len(parts) == 2 and chain.options(call)[1] in (-1, rank - 1)
    return tuple(parts) if last and all(t.dtype in FLOATS and t.size for t in tensors) else ()


def _factors(chain: Chain, index: int) -> Iterator[tuple[int, int]]:
    """In both orders, if the value is a product of two tensors of floats."""
    call = chain.maker(index, "aten.mul.Tensor")
    reads = chain.program.reads(call) if call else ()
    if len(reads) == 2 and all(chain.program.tensor(each).dtype in FLOATS for each in reads):
        yield reads[0], reads[1]
        yield reads[1], reads[0]


def _signed(chain: Chain, index: int) -> tuple[int, Traced]:
    traced = chain.trace(index)
    negation = traced.made_by("aten.neg.default")
    return (-1, chain.trace(negation.args[0], traced.view.layout)) if negation else (1, traced)
