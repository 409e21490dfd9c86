"""Rotary embeddings join two halves of a tensor, one negated. That is a view, times signs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.layout import Strided, compose
from wgtorch.ops.core.sizes import varies
from wgtorch.ops.core.value import FLOATS, Value
from wgtorch.program.model import Call
from wgtorch.runtime.compiler.passes.chain import Chain, Offer, Traced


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
    signs = (
        np.array([first, second], np.float32)
        .repeat(shape[axis])
        .reshape(-1, *[1] * len(shape[axis + 1 :]))
    )

    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        source = values[left.index]
        both = Value(source.block, compose((paired, *inner), source.layout))
        joined = both.reshape(chain.program.tensor(call.args[-1]).shape)
        return graph.pointwise("mul", "a * b", [joined, graph.constant(signs)])

    return lower


def _signed(chain: Chain, index: int) -> tuple[int, Traced]:
    traced = chain.trace(index)
    negation = traced.made_by("aten.neg.default")
    return (-1, chain.trace(negation.args[0], traced.view.layout)) if negation else (1, traced)
