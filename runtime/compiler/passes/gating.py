"""A gated layer's two products of one row, `activation(x @ gate) * (x @ up)`, become one kernel."""

from __future__ import annotations

from collections.abc import Mapping

from wgtorch.ops import matvec
from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.value import Value
from wgtorch.ops.pointwise import apply
from wgtorch.program.model import Call
from wgtorch.runtime.compiler.passes.chain import Chain, Offer
from wgtorch.runtime.compiler.passes.siblings import LINEARS


def fuse_gate(chain: Chain, call: Call) -> Offer | None:
    for gate, up in (call.args[:2], call.args[1::-1]) if call.name == "aten.mul.Tensor" else ():
        activation = chain.maker(up, *LINEARS) and chain.makers.get(gate)
        if activation and chain.maker(activation.args[0], *LINEARS):
            private = all(len(chain.readers[i]) == 1 for i in (activation.args[0], gate, up))
            return _offer(gate, up) if private else None
    return None


def _offer(gate: int, up: int) -> Offer:
    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        factors = values[gate], values[up]
        return matvec.gated(graph, *factors) or apply("mul", graph, *factors)

    return lower
