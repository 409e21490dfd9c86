"""The operators with which PT2E, torchao and fake quantisation move between floats and levels.

Each is written here in plain ATen, and is known by name, so that no library need be imported.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wgtorch.errors import require
from wgtorch.exporter.fx.internals import OpOverload, symbolic_shapes

Number = Tensor | float
_EPSILON = torch.finfo(torch.float32).eps


class Affine(NamedTuple):
    """It stands for `(levels - zeros) * scales`.

    Scales and zeros are numbers, or of the levels' rank with one element for each block.
    """

    levels: Tensor
    scales: Number
    zeros: Number | None = None

    @property
    def centred(self) -> Tensor:
        levels = self.levels.float()
        return levels if self.zeros is None else levels - _spread(self.zeros, levels)

    def floats(self) -> Tensor:
        return self.centred * _spread(self.scales, self.levels)


def quantized(x: Tensor, scales: Number, zeros: Number | None, low: Any, high: Any) -> Affine:
    """The nearest levels, as floats. torch multiplies by the inverse, and that decides ties."""
    levels = (x.float() * _spread(1.0 / scales, x)).round()
    levels = levels if zeros is None else levels + _spread(zeros, x)
    return Affine(levels.clamp(low, high), scales, zeros)


def fitted(
    x: Tensor, axes: Sequence[int], low: int, high: int, eps: float
) -> tuple[Tensor, Tensor]:
    """The scales and zeros whose levels span these axes of `x`, and zero."""
    least, _, scales = _spanned(x, axes, high - low, eps)
    return scales, (low - (least / scales).round()).clamp(low, high)


def _spanned(
    x: Tensor, axes: Sequence[int], steps: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The ends of a range that holds zero too, and the length of each of its steps."""
    least = x.amin(tuple(axes), keepdim=True).clamp(max=0)
    most = x.amax(tuple(axes), keepdim=True).clamp(min=0)
    return least, most, ((most - least) / steps).clamp(min=eps)


def along(x: Tensor, axis: int, scales: Tensor, zeros: Any = None) -> tuple[Tensor, Any]:
    """Parameters that have an element for each place on one axis."""
    return _shaped([-1 if n == axis % x.dim() else 1 for n in range(x.dim())], scales, zeros)


def in_blocks(x: Tensor, block: Sequence[int], scales: Tensor, zeros: Any) -> tuple[Tensor, Any]:
    return _shaped([n // side for n, side in zip(x.shape, block, strict=True)], scales, zeros)


def _in_groups(x: Tensor, scales: Tensor, zeros: Any) -> tuple[Tensor, Any]:
    """One or more in each row of the last axis."""
    return _shaped([*x.shape[:-1], -1], scales, zeros)


def _shaped(shape: Sequence[int], scales: Tensor, zeros: Tensor | None) -> tuple[Tensor, Any]:
    return scales.reshape(shape), zeros if zeros is None else zeros.reshape(shape)


def _spread(parameter: Number, x: Tensor) -> Number:
    if not isinstance(parameter, Tensor):
        return parameter
    for axis, (count, length) in enumerate(zip(parameter.shape, x.shape, strict=False)):
        if isinstance(count, int) and isinstance(length, int) and 1 < count < length:
            parameter = parameter.repeat_interleave(length // count, axis)
    return parameter.float()


def _single(*parameters: Number) -> list[Any]:
    return [each.reshape(()) if isinstance(each, Tensor) else each for each in parameters]


def _by_tokens(q: Tensor, scales: Tensor, zeros: Tensor, *_: Any, **__: Any) -> Affine:
    """torch would spread a row of scales over the columns, and ExecuTorch over the rows."""
    for name, given in (("scales", scales), ("zero points", zeros)):
        last = given.shape[-1] if given.dim() else 1
        unclear = (
            isinstance(last, int)
            and last > 1
            and symbolic_shapes.statically_known_true(last == q.shape[-1])
        )
        require(not unclear, f"its {name} could be for rows or for columns: make them a column")
    return Affine(q, *_in_groups(q, scales, zeros))


DEQUANTIZERS: dict[str, Callable[..., Affine]] = {
    "quantized_decomposed::dequantize_per_tensor": lambda q, scale, zero, *_, **__: Affine(
        q, *_single(scale, zero)
    ),
    "quantized_decomposed::dequantize_per_channel": lambda q, scales, zeros, axis, *_, **__: Affine(
        q, *along(q, axis, scales, zeros)
    ),
    "quantized_decomposed::dequantize_per_token": _by_tokens,
    "quantized_decomposed::dequantize_per_channel_group": lambda q, scales, zeros, *_, **__: Affine(
        q, *_in_groups(q, scales, zeros)
    ),
    "torchao::dequantize_affine": lambda q, block, scales, zeros, *_, **__: Affine(
        q, *in_blocks(q, block, scales, zeros)
    ),
}
FAKES: dict[str, Callable[..., Affine]] = {
    "aten::fake_quantize_per_tensor_affine_cachemask": lambda x, scale, *rest: quantized(
        x, torch.scalar_tensor(scale), *rest
    ),
    "aten::fake_quantize_per_channel_affine_cachemask": lambda x, scales, zeros, axis, low, high: (
        _rounded_last if zeros.is_floating_point() else quantized
    )(x, *along(x, axis, scales, zeros), low, high),
}
"""Each gives floats, and a mask for gradients."""


def _rounded_last(x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int) -> Affine:
    levels = x.float() * (1.0 / scales).float() + zeros.float()
    return Affine(levels.round().clamp(low, high), scales, zeros)


def _fake(affine: Callable[..., Affine]) -> Callable[..., tuple[Tensor, Tensor]]:
    def rule(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        x = x.masked_fill(x.isnan(), -torch.inf)  # torch gives NaN the lowest level.
        bounded, free = affine(x, *rest), affine(x, *rest[:-2], -torch.inf, torch.inf)
        return bounded.floats(), bounded.levels == free.levels

    return rule


def _fake_if_enabled(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    floats, mask = _fake(quantized)(x, *_single(scale, zero), low, high)
    on = enabled.reshape(()) >= 1
    return torch.where(on, floats, x), mask | ~on


def _chosen_for_tensor(x: Tensor, low: int, high: int, eps: float, dtype: Any) -> Any:
    scale, zero = fitted(x, range(x.dim()), low, high, eps)
    return scale.reshape(1), zero.reshape(1).long()


def fitted_to_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """As `fitted` to int8. A row too small to span the levels lies at one end of them."""
    least, most, scales = _spanned(x, [-1], 255, _EPSILON)
    below, above = least / scales, most / scales
    zeros = torch.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    return scales, zeros.clamp(-128, 127).round()


def _chosen_for_tokens(x: Tensor, dtype: Any) -> Any:
    scales, zeros = fitted_to_tokens(x)
    return scales, zeros.long()


def _floats_of(affine: Callable[..., Affine]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: affine(*args, **kwargs).floats()


_RULES: dict[str, Callable[..., Any]] = {
    **{name: _floats_of(affine) for name, affine in DEQUANTIZERS.items()},
    **{name: _fake(affine) for name, affine in FAKES.items()},
    "aten::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _fake_if_enabled,
    "quantized_decomposed::quantize_per_tensor": lambda x, scale, zero, low, high, dtype: quantized(
        x, *_single(scale, zero, low, high)
    ).levels.to(dtype),
    "quantized_decomposed::quantize_per_channel": lambda x, scales, zeros, axis, low, high, dtype: (
        quantized(x, *along(x, axis, scales, zeros), low, high).levels.to(dtype)
    ),
    "quantized_decomposed::quantize_per_token": lambda x, scales, zeros, low, high, dtype: (
        _rounded_last(x, scales, zeros, low, high).levels.to(dtype)
    ),
    "quantized_decomposed::choose_qparams": _chosen_for_tensor,
    "quantized_decomposed::choose_qparams_per_token_asymmetric": _chosen_for_tokens,
}


def name_of(operator: Any) -> str:
    return operator._schema.name if isinstance(operator, OpOverload) else ""


def rule_for(operator: Any) -> Callable[..., Any] | None:
    return _RULES.get(name_of(operator))
