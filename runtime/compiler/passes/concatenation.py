"""A concatenation that extends an earlier one, as in a dense block, starts from that one's result.

Each is then placed inside the next, so that a piece is written once and not once for each.
"""

from __future__ import annotations

from wgtorch.ops.views import cat
from wgtorch.program.model import Call
from wgtorch.runtime.compiler.passes.chain import Chain, Offer

_CAT = "aten.cat.default"


def extend_concatenation(chain: Chain, call: Call) -> Offer | None:
    program = chain.program
    parts = program.reads(call) if call.name == _CAT else ()
    if len(parts) < 3:
        return None
    dim, dtype = chain.options(call)[1], program.tensor(call.args[-1]).dtype
    readers = chain.readers[parts[0]]
    for earlier in reversed(readers[: readers.index(call)]):
        if earlier.name == _CAT and program.reads(earlier) == parts[:-1]:
            start = earlier.args[-1]
            exact = program.tensor(start).dtype in (dtype, dtype.replace("float16", "float32"))
            if exact and chain.options(earlier)[1] == dim:
                return lambda graph, values: cat(graph, [values[start], values[parts[-1]]], dim)
    return None
