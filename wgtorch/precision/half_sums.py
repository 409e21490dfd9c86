"""Sums as the TypeScript engine makes them in an fp16 program, with float16 accumulators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from wgtorch.program.inference import with_defaults

_LANES = 256
"""A mean is shared among this many threads, whose sums are then added in pairs."""


def summed_in_half(name: str, arguments: Sequence[Any]) -> torch.Tensor | None:
    """A call's result, or None if float32 gives the same."""
    rule = _RULES.get(name)
    result = rule(*with_defaults(name, arguments)) if rule else None
    return None if result is None else result.float()


def _in_turn(terms: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(terms.shape[1:], dtype=torch.float16)
    for term in terms.half():
        total += term
    return total


def _product(a: Any, b: Any, start: Any = 0) -> Any:
    total = torch.zeros(*b.shape[:-2], a.shape[-2], b.shape[-1], dtype=torch.float16) + start
    for column, row in zip(a.half().split(1, -1), b.half().split(1, -2), strict=True):
        total.addcmul_(column, row)
    return total


def _convolution(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, *bounds = rest
    if transposed or x.dim() != 4:  # The engine sums a transposed one in float32.
        return None
    taps, window = weight.shape[2:], [(n[0], n[-1]) for n in (dilation, padding, stride)]
    patches = torch.unflatten(F.unfold(x, taps, *window), 1, (groups, -1))
    start = 0 if bias is None else bias.half().view(groups, -1, 1)
    total = _product(weight.flatten(1).unflatten(0, (groups, -1)), patches, start).float()
    gap, margin, step = (sides[0] for sides in window)
    height = (x.shape[2] + 2 * margin - gap * (taps[0] - 1) - 1) // step + 1
    limits = (torch.tensor(float(n)) if n is not None else None for n in bounds)
    total = total.clamp(*limits) if any(n is not None for n in bounds) else total
    return total.reshape(len(x), len(weight), height, -1)


def _mean(x: torch.Tensor, dims: Sequence[int] | None, keep: bool, *_: Any) -> torch.Tensor:
    axes = sorted(dim % max(x.dim(), 1) for dim in dims or range(x.dim()))
    terms = x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)) if x.dim() else x[None]
    count = terms.shape[-1]
    sums = _in_turn(torch.stack(torch.split(F.pad(terms, (0, -count % _LANES)), _LANES, -1)))
    while sums.shape[-1] > 1:
        sums = torch.add(*sums.chunk(2, -1))
    return (sums / torch.tensor([count]).half()).reshape(x.sum(axes, keep).shape)


def _softmax(x: torch.Tensor, dim: int, *_: Any) -> torch.Tensor:
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / _in_turn(powers.movedim(dim, 0)).unsqueeze(dim) if x.dim() else powers


_RULES: dict[str, Callable[..., torch.Tensor | None]] = {
    **dict.fromkeys(("aten.mm.default", "aten.bmm.default"), _product),
    **dict.fromkeys(("aten.convolution.default", "et_vk.conv_with_clamp.default"), _convolution),
    "aten.mean.dim": _mean,
    "aten._softmax.default": _softmax,
}
