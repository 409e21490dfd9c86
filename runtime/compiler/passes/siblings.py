"""Linear layers that read one tensor, as those for Q, K and V do, become one product."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops import quantized
from wgtorch.ops.core.constants import table
from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.registry import find
from wgtorch.ops.core.sizes import largest
from wgtorch.ops.core.value import Value
from wgtorch.program.model import Call, Tensor
from wgtorch.runtime.compiler.passes.chain import Chain, Offer

FEWEST = 3
"""Two, as in a gated layer, each take a pointwise step along, which a joined product could not."""

LINEARS = ("aten.linear.default", quantized.LINEAR)


def join_siblings(chain: Chain, call: Call) -> Offer | None:
    if (kind := _kind(chain, call)) is None:
        return None
    program = chain.program
    family = [other for other in chain.readers[call.args[0]] if _kind(chain, other) == kind]
    results = [program.tensor(other.args[-1]) for other in family]
    weights = [program.tensor(other.args[1]) for other in family]
    most = max(sum(largest(tensor.size) for tensor in each) for each in (results, weights))
    if len(family) < FEWEST or 4 * most > chain.target.binding_bytes:
        return None
    widths, own = [result.shape[-1] for result in results], family.index(call)

    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        if family[0] not in chain.shared:
            given = (find(call.name).taken(program.arguments(other, values)) for other in family)
            x, *rest = zip(*given, strict=True)
            joined = (_joined(graph, arguments, widths) for arguments in rest)
            chain.shared[family[0]] = find(call.name).lower(graph, [x[0], *joined])
        product: Value = chain.shared[family[0]]
        return product.narrow(-1, sum(widths[:own]), widths[own])

    return lower


def _joined(graph: Graph, arguments: Sequence[Any], widths: Sequence[int]) -> Any:
    """One argument of every layer. A layer with no bias, as K's often is, gets zeros."""
    present = [each for each in arguments if isinstance(each, Value)]
    if len(present) in (0, len(arguments)):
        return graph.constants.joined(present) if present else arguments[0]

    def biases() -> NDArray[Any]:
        pairs = zip(arguments, widths, strict=True)
        return np.concatenate([graph.contents(each) if each else np.zeros(n) for each, n in pairs])

    return table([sum(widths)], "float32", biases)


def _kind(chain: Chain, call: Call) -> list[Any] | None:
    """What layers must have in common to be joined, if this one can be.

    A weight that something else reads as well would be on the device twice.
    """
    program = chain.program
    if call.name not in LINEARS or len(program.tensor(call.args[1]).shape) != 2:
        return None
    result = program.tensor(call.args[-1])
    kind: list[Any] = [call.name, call.args[0], result.dtype, len(chain.readers[call.args[1]])]
    for entry in chain.options(call)[1:]:
        if not isinstance(entry, Tensor):
            kind += [entry] * (entry is not None)
        elif entry.data is None or entry.shape[:1] != result.shape[-1:] or not entry.size:
            return None
        elif len(entry.shape) > 1 or entry.dtype != result.dtype:
            kind.append((entry.dtype, entry.shape[1:]))
    alone = all(other.name == call.name for other in chain.readers[call.args[1]])
    return kind if alone and result.shape[-1] % 4 == 0 else None
