"""Attention that is spelled out as bmm, a scale, a mask, softmax and bmm becomes one kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from wgtorch.ops.attention import attend
from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.layout import Layout, Shape, Strided, compose
from wgtorch.ops.core.sizes import largest, smallest, varies
from wgtorch.ops.core.value import FLOATS, Value
from wgtorch.ops.pointwise import apply
from wgtorch.program.model import Call, Tensor
from wgtorch.runtime.compiler.passes.chain import Chain, Offer, Traced

MAX_HEAD_SIZE = 128
"""With wider heads, two matrix products are faster than the fused kernel."""
MAX_SCALINGS = 8

_BMM = "aten.bmm.default"
_SWAP = (0, 2, 1)


@dataclass(frozen=True)
class _Mask:
    """Value `index`, broadcast to `shape` and then seen through `layout`."""

    index: int
    shape: Shape
    layout: Layout

    def of(self, values: Mapping[int, Value]) -> Value:
        spread = values[self.index].expand(self.shape)
        return Value(spread.block, compose(self.layout, spread.layout))


@dataclass(frozen=True)
class _Scores:
    """`scale * product + sum(masks)`, where the product may be `transposed`."""

    product: Call
    transposed: bool
    scale: float
    masks: tuple[_Mask, ...] = ()


def fuse_attention(chain: Chain, call: Call) -> Offer | None:
    if call.name != _BMM:
        return None
    a, b = call.args[:2]
    return _offer(chain, a, b, False) or _offer(chain, b, a, True)


def _offer(chain: Chain, weights: int, weighted: int, transposed: bool) -> Offer | None:
    """`transposed` says that the call computes the transpose of `weights @ weighted`."""
    program, order = chain.program, _SWAP if transposed else (0, 1, 2)
    layout = Strided.dense(program.tensor(weights).shape).permute(order)
    rows = _softmax_rows(chain, chain.trace(weights, (layout,)))
    scores = rows and _masked_product(chain, rows)
    if not scores:
        return None
    operands = (*scores.product.args[:2], weighted)
    widths = program.tensor(operands[0]).shape[2], program.tensor(weighted).shape[order[2]]
    wholes = [largest(program.tensor(chain.trace(index).index).size) for index in operands]
    empty = any(smallest(program.tensor(index).size) == 0 for index in operands)
    if empty or varies(*widths):
        return None
    if max(widths) > MAX_HEAD_SIZE or 4 * max(wholes) > chain.target.binding_bytes:
        return None

    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        q, k, v = (values[index] for index in operands)
        q, k = (k.permute(_SWAP), q) if scores.transposed else (q, k.permute(_SWAP))
        q, k, v = (t.reshape((1, *t.shape)) for t in (q, k, v.permute(order)))
        masks = [each.of(values).reshape((1, *layout.shape)) for each in scores.masks]
        mask = apply("add", graph, *masks) if masks[1:] else masks[0] if masks else None
        # As in softmax, a row that is masked throughout is NaN.
        result = attend(graph, q, k, v, mask, False, scores.scale, math.nan)
        return result.reshape(result.shape[1:]).permute(order)

    return lower


def _softmax_rows(chain: Chain, weights: Traced) -> Traced | None:
    """What the softmax was taken of, if its lines are the rows of the weights."""
    softmax, view = weights.made_by("aten._softmax.default"), weights.view
    if not softmax or len(view.layout) > 1 or not view.is_rearrangement or not view.block.shape:
        return None
    dim, dense = chain.options(softmax)[1], Strided.dense(view.block.shape)
    in_step = view.shape[-1] == 1 or view.layout[0].strides[-1] == dense.strides[dim]
    if view.shape[-1] != dense.shape[dim] or not in_step:
        return None
    return chain.trace(softmax.args[0], view.layout)


def _masked_product(chain: Chain, scores: Traced, most: int = 2) -> _Scores | None:
    """Two masks are common: a bias for relative positions, and one for padding or windows."""
    add = scores.made_by("aten.add.Tensor")
    if not (add and most):
        return _scaled_product(chain, scores)
    for product, mask in (add.args[:2], add.args[1::-1]):
        floats = _is_float(chain, mask) and chain.options(add)[2] == 1
        operand = _operand(chain, scores, product) if floats else None
        if found := operand and _masked_product(chain, operand, most - 1):
            added = _Mask(mask, scores.view.block.shape, scores.view.layout)
            return replace(found, masks=(*found.masks, added))
    return None


def _scaled_product(chain: Chain, scores: Traced) -> _Scores | None:
    scale = 1.0
    for _ in range(MAX_SCALINGS):
        if product := scores.made_by(_BMM):
            for transposed, view in ((False, scores.view), (True, scores.view.permute(_SWAP))):
                if view.is_whole and view.shape == view.block.shape:
                    return _Scores(product, transposed, scale)
        multiplies = scores.made_by("aten.mul.Tensor", "aten.mul.Scalar")
        if not (call := multiplies or scores.made_by("aten.div.Tensor", "aten.div.Scalar")):
            return None
        x, factor = call.args[:2]
        if multiplies and chain.number(factor) is None:
            x, factor = factor, x
        number, operand = chain.number(factor), _operand(chain, scores, x)
        if not operand or number is None or not 1e-9 < abs(number) < 1e9:
            return None
        scores, scale = operand, scale * number if multiplies else scale / number
    return None


def _operand(chain: Chain, result: Traced, index: int) -> Traced | None:
    """An operand of a pointwise call, seen as its result is, unless it is broadcast."""
    if not _is_float(chain, index) or chain.program.tensor(index).shape != result.view.block.shape:
        return None
    return chain.trace(index, result.view.layout)


def _is_float(chain: Chain, index: int) -> bool:
    entry = chain.program.values[index]
    return isinstance(entry, Tensor) and entry.dtype in FLOATS
