"""Padding with a constant, and cropping."""

from __future__ import annotations

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Number, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import maximum, minimum
from wgtorch.ops.core.value import Value


def cropped(x: Value, pad: list[int]) -> tuple[Value, list[int], list[int]]:
    """What negative amounts leave of `x`, the padding before each axis, and the result's shape."""
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.rank, f"cannot pad rank {x.rank} by {pad}")
    pad = pad + [0] * (2 * x.rank - len(pad))
    before, after = pad[-2::-2], pad[::-2]
    shape = [n + low + high for n, low, high in zip(x.shape, before, after, strict=True)]
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        kept = x.shape[axis] + minimum(low, 0) + minimum(high, 0)
        require(kept >= 0, f"{pad} crops more than all of dimension {axis}")
        x = x.narrow(axis, maximum(-low, 0), kept)
    return x, [maximum(low, 0) for low in before], shape


@operator("aten.constant_pad_nd.default", "Tensor self, int[] pad, Scalar value=0", traits="moves")
def constant_pad(graph: Graph, x: Value, pad: list[int], fill: Number) -> Value:
    x, before, shape = cropped(x, pad)
    if x.shape == tuple(shape):
        return x
    if x.is_float:
        fill = float(fill)
    else:
        limits = {"bool": None, "uint8": (0, 255), "int8": (-128, 127)}.get(x.dtype, _INT32)
        require(not limits or limits[0] <= fill <= limits[1], f"{fill} does not fit {x.dtype}")
        fill = int(fill if limits else bool(fill))
    if x.size == 0:
        return graph.full(shape, fill, x.dtype)

    order = x.order
    source, domain = x.permute(order), [shape[axis] for axis in order]
    starts = [before[axis] for axis in order]
    vector = source.shape[-1] == domain[-1] and domain[-1] % 4 == 0
    constants = {"sizes": source.shape, "starts": starts, "fill": fill, "vector": vector}
    kernel = each("pad", "constant_pad.wgsl", domain, 0, **constants)
    return graph.launch("pad", [kernel], {"x": source}, domain, x.dtype).unpermute(order)


_INT32 = (-(2**31), 2**31 - 1)
