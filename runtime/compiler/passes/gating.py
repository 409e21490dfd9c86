"""Gates: a product with an activation, which needs no dispatch of its own."""

from __future__ import annotations

from collections.abc import Mapping

from wgtorch.ops import matvec
from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.value import Value
from wgtorch.ops.pointwise import apply, spelling
from wgtorch.program.model import Call
from wgtorch.runtime.compiler.passes.chain import Chain, Offer
from wgtorch.runtime.compiler.passes.siblings import LINEARS


def fuse_gate(chain: Chain, call: Call) -> Offer | None:
    """Two products of one row, `activation(x @ gate) * (x @ up)`, become one kernel."""
    for gate, up in (call.args[:2], call.args[1::-1]) if call.name == "aten.mul.Tensor" else ():
        activation = chain.maker(up, *LINEARS) and chain.makers.get(gate)
        if activation and chain.maker(activation.args[0], *LINEARS):
            private = all(len(chain.readers[i]) == 1 for i in (activation.args[0], gate, up))
            return _offer(gate, up) if private else None
    return None


def fuse_output_gate(chain: Chain, call: Call) -> Offer | None:
    """`x * sigmoid(gate)` or `silu` joins the kernel of `x`, if the gate is a slice made earlier.

    No kernel stores a slice by itself, so the activation would otherwise start a dispatch.
    """
    for x, gate in (call.args[:2], call.args[1::-1]) if call.name == "aten.mul.Tensor" else ():
        activation = chain.maker(gate, "aten.sigmoid.default", "aten.silu.default")
        if activation and x != gate and x in chain.makers and len(chain.readers[gate]) == 1:
            return _gated_output(x, gate, activation)
    return None


def _gated_output(x: int, gate: int, activation: Call) -> Offer:
    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        result, given = values[x], values[activation.args[0]]
        alike = result.shape == given.shape and result.is_float and given.is_float
        earlier = given.block.serial < result.block.serial and not graph.may_change(given)
        if not (alike and earlier and given.size != given.block.size):
            return apply("mul", graph, result, values[gate])
        expression, _ = spelling(activation.name.split(".")[1], "float32")
        return graph.pointwise("gate", f"{expression} * b", [given, result])

    return lower


def _offer(gate: int, up: int) -> Offer:
    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        factors = values[gate], values[up]
        return matvec.gated(graph, *factors) or apply("mul", graph, *factors)

    return lower
