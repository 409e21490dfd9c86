"""RMS normalisation that is spelled out, as language models do, becomes one kernel."""

from __future__ import annotations

from wgtorch.ops.normalisation import rms_norm
from wgtorch.program.model import Call
from wgtorch.runtime.compiler.passes.chain import Chain, Offer


def fuse_rms_norm(chain: Chain, call: Call) -> Offer | None:
    """`x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)`, with the factors in either order."""
    for x, scale in (call.args[:2], call.args[1::-1]) if call.name == "aten.mul.Tensor" else ():
        if (eps := _epsilon(chain, x, scale)) is not None:
            shape = list(chain.program.tensor(x).shape[-1:])
            return lambda graph, values: rms_norm(graph, values[x], shape, None, eps)
    return None


def _epsilon(chain: Chain, x: int, scale: int) -> float | None:
    root = chain.maker(scale, "aten.rsqrt.default") or _power(chain, scale, -0.5)
    add = root and chain.maker(root.args[0], "aten.add.Tensor", "aten.add.Scalar")
    mean = add and chain.options(add)[2] == 1 and chain.maker(add.args[0], "aten.mean.dim")
    square = mean and _power(chain, mean.args[0], 2)
    if not (add and mean and square) or square.args[0] != x:
        return None
    shape, (_, axes, kept, *_) = chain.program.tensor(x).shape, chain.options(mean)
    along_rows = shape and kept and axes in ([-1], [len(shape) - 1])
    same_rank = len(chain.program.tensor(scale).shape) == len(shape)
    return chain.number(add.args[1]) if along_rows and same_rank else None


def _power(chain: Chain, index: int, exponent: float) -> Call | None:
    call = chain.maker(index, "aten.pow.Tensor_Scalar")
    return call if call and chain.number(call.args[1]) == exponent else None
