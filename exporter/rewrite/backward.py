"""The backward operators that torch cannot decompose, in terms of forward ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _convolution(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    taps, sides = weight.shape[2:], range(x.dim() - 2)
    stride, padding, dilation = (_each(n, len(sides)) for n in (stride, padding, dilation))
    reach = [(taps[n] - 1) * dilation[n] + 1 for n in sides]

    def of_input() -> Tensor:
        """The opposite convolution, with room for the rows that no window covered."""
        spare = [0 if transposed else step - 1 for step in stride]
        own = padding if transposed else [0] * len(sides)
        result = torch.convolution(
            grad, weight, None, stride, own, dilation, not transposed, spare, groups
        )
        for n in sides:
            result = result.narrow(2 + n, padding[n] - own[n], x.shape[2 + n])
        return result

    def of_weight() -> Tensor:
        small, windows = (x, grad) if transposed else (grad, x)
        for n in sides:
            windows = _padded(windows, 2 + n, padding[n])
        for n in sides:
            windows = windows.unfold(2 + n, reach[n], stride[n])[..., :: dilation[n]]
            windows = windows.narrow(2 + n, 0, small.shape[2 + n])
        # Both get the batch and the positions as their last axes, to be summed over together.
        summed = [0, *(2 + n for n in sides)]
        rows = _matrices(small, summed, groups, weight.shape[0] // groups)
        columns = _matrices(windows, summed, groups, math.prod(weight.shape[1:]))
        return torch.bmm(rows, columns.transpose(1, 2)).view(weight.shape)

    def of_bias() -> Tensor:
        return grad.sum([0, *range(2, grad.dim())])

    rules = of_input, of_weight, of_bias
    return [rule() if needed else None for rule, needed in zip(rules, wanted, strict=True)]


def _padded(x: Tensor, axis: int, zeros: int) -> Tensor:
    """Tracing `F.pad` would assume that a batch which varies is never 1."""
    shape = list(x.shape)
    shape[axis] += 2 * zeros
    return x.new_zeros(shape).slice_scatter(x, axis, zeros, zeros + x.shape[axis]) if zeros else x


def _matrices(x: Tensor, last: Sequence[int], count: int, rows: int) -> Tensor:
    moved = x.movedim(tuple(last), tuple(range(-len(last), 0)))
    return moved.clone(memory_format=torch.contiguous_format).view(count, rows, -1)


def _each(setting: Sequence[int], count: int) -> list[int]:
    return list(setting) * (count // len(setting))


def _max_pool(sides: int, grad: Tensor, x: Tensor, *others: Any) -> Tensor:
    """The indices come last, and count within a plane."""
    indices, grad = others[-1].flatten(-sides), grad.flatten(-sides)
    return torch.zeros_like(x).flatten(-sides).scatter_add(-1, indices, grad).reshape(x.shape)


def _separable(
    grad: Tensor, lengths: Sequence[int], forward: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """For a linear map that works on each side alone: `forward(side, [rows, 1, length])`.

    What it makes of an identity matrix is its matrix, which export computes once.
    """
    for side, length in enumerate(lengths):
        axis = side - len(lengths)
        identity = torch.eye(length, dtype=grad.dtype, device=grad.device)
        matrix = forward(side, identity[:, None])[:, 0]
        grad = F.linear(grad.movedim(axis, -1), matrix).movedim(-1, axis)
    return grad


def _average_pool(
    sides: int,
    grad: Tensor,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    settings = [_each(setting, sides) for setting in (window, stride or window, padding)]

    def forward(side: int, rows: Tensor) -> Any:
        along = ([one, setting[side]] for one, setting in zip((1, 1, 0), settings, strict=True))
        own = divisor and (1 if side else divisor)
        return aten.avg_pool2d(rows, *along, ceil_mode, count_include_pad, own)

    return _separable(grad, x.shape[-sides:], forward)


def _adaptive_average_pool(sides: int, grad: Tensor, x: Tensor) -> Tensor:
    def forward(side: int, rows: Tensor) -> Any:
        return aten._adaptive_avg_pool2d(rows, [1, grad.shape[side - sides]])

    return _separable(grad, x.shape[-sides:], forward)


def _upsample(
    flat: Any, grad: Tensor, result: Sequence[int], shape: Sequence[int], *options: Any
) -> Tensor:
    """`flat` is the 2-D form. After `align_corners`, if it takes that, each side has a scale."""
    shared = [option for option in options if isinstance(option, bool)]
    scales = [*options[len(shared) :], *[None] * len(result)]

    def forward(side: int, rows: Tensor) -> Any:
        return flat(rows[:, None], [1, result[side]], *shared, None, scales[side])[:, 0]

    return _separable(grad, shape[2:], forward)


def _attention(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """The weights are computed again."""
    if dropout_p:
        return NotImplemented
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    shared = query.shape[1] // key.shape[1]
    keys, values = (each.repeat_interleave(shared, 1) for each in (key, value))
    scores = query @ keys.mT * scale + (0 if attn_mask is None else attn_mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = aten._safe_softmax(scores, -1)
    of_scores = weights * (grad @ values.mT - (grad * out).sum(-1, keepdim=True)) * scale
    spread = of_scores.mT @ query, weights.mT @ grad
    return of_scores @ keys, *(each.unflatten(1, (-1, shared)).sum(2) for each in spread)


_BY_SIDES: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "adaptive_max_pool{}d": _max_pool,
    "avg_pool{}d": _average_pool,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
}
_UPSAMPLINGS = {
    aten.upsample_nearest2d: [f"upsample_nearest{n}d" for n in (1, 2, 3)],
    aten._upsample_nearest_exact2d: [f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)],
    aten.upsample_bilinear2d: ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    aten.upsample_bicubic2d: ["upsample_bicubic2d"],
}
_RULES: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    **{
        name.format(sides): functools.partial(rule, sides)
        for name, rule in _BY_SIDES.items()
        for sides in (2, 3)
    },
    **{
        name: functools.partial(_upsample, flat.default)
        for flat, names in _UPSAMPLINGS.items()
        for name in names
    },
}
DECOMPOSITIONS = {getattr(aten, f"{name}_backward").default: rule for name, rule in _RULES.items()}
