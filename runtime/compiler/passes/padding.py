"""Zero padding before a convolution becomes the convolution's own, even where it is lopsided."""

from __future__ import annotations

from collections.abc import Mapping

from wgtorch.ops import convolution
from wgtorch.ops.constant_pad import cropped
from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.registry import find
from wgtorch.ops.core.sizes import smallest
from wgtorch.ops.core.value import Block, Value
from wgtorch.program.model import Call
from wgtorch.runtime.compiler.passes.chain import Chain, Offer


def absorb_padding(chain: Chain, call: Call) -> Offer | None:
    if call.name not in convolution.NAMES:
        return None
    padded, transposed = chain.trace(call.args[0]), chain.options(call)[6]
    padding, view = padded.made_by("aten.constant_pad_nd.default"), padded.view
    if transposed or not padding or view != view.block.whole:
        return None
    source, pad, fill = chain.options(padding)
    kept, _, _ = cropped(Block(source.shape, source.dtype).whole, pad)
    if fill != 0 or any(pad[2 * (view.rank - 2) :]) or smallest(kept.size) == 0:
        return None

    def lower(graph: Graph, values: Mapping[int, Value]) -> Value:
        operator = find(call.name)
        _, *settings = operator.taken(chain.program.arguments(call, values))
        result = operator.lowering(graph, values[padding.args[0]], *settings, pad=pad)
        assert isinstance(result, Value)
        return result

    return lower
