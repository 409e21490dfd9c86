"""ExecuTorch's quantised operators, portable and Vulkan, in floats.

Each function takes a call's arguments in order. One that gives levels gives them as floats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import quant_primitives

from wgtorch.errors import require
from wgtorch.exporter.custom_ops.quantize_dequantize import (
    DEQUANTIZERS,
    Affine,
    along,
    fitted,
    fitted_to_tokens,
    in_blocks,
    quantized,
)

INT8 = (-128, 127)
_TINY = torch.finfo(torch.float32).smallest_normal


def weight(levels: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """`Affine.floats` as one call, by which export knows a weight that can stay packed."""
    block = [length // count for length, count in zip(levels.shape, scales.shape, strict=True)]
    zeros = zeros if zeros is None else zeros.reshape(scales.shape).contiguous()
    floats: Tensor = quant_primitives.dequantize_affine(
        levels.contiguous(), block, scales.float().contiguous(), zeros, levels.dtype
    )
    return floats


def nibbles(packed: Tensor, *, high_first: bool = False) -> Tensor:
    """Signed levels, from rows of bytes that hold two each."""
    pair = [packed & 15, packed >> 4]
    return torch.stack(pair[::-1] if high_first else pair, -1).flatten(-2).to(torch.int8) - 8


def _rows(levels: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Vulkan pads a list of scales to a multiple of 4."""
    return weight(levels, scales[: len(levels)].reshape(len(levels), -1), zeros)


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, matrix, bias if bias is None else bias[: len(matrix)])


def _floats(x: Tensor, scale: float, zero: int) -> Tensor:
    """An input that is levels already, or is to be rounded to them."""
    return (
        quantized(x, scale, zero, *INT8) if x.is_floating_point() else Affine(x, scale, zero)
    ).floats()


def _levels(x: Tensor, scale: float, zero: int, activation: str = "none") -> Tensor:
    require(activation in ("none", "relu"), "its activation is not known")
    return quantized(x.relu() if activation == "relu" else x, scale, zero, *INT8).levels


def _linear_q4gsw(
    x: Tensor, packed: Tensor, scales: Tensor, group: int, bias: Any = None
) -> Tensor:
    return _linear(x, _rows(nibbles(packed)[:, : x.shape[-1]], scales.T), bias)


def _linear_dq8ca(x: Tensor, scales: Tensor, zeros: Tensor, packed: Tensor, *rest: Any) -> Tensor:
    scales, zeros = (each.reshape(*x.shape[:-1], 1) for each in (scales, zeros))
    return _linear_q4gsw(quantized(x, scales, zeros, *INT8).floats(), packed, *rest[1:])


def _linear_q8(
    x: Tensor, scale: float, zero: int, levels: Tensor, sums: Any, scales: Tensor, bias: Any = None
) -> Tensor:
    return _linear(_floats(x, scale, zero), _rows(levels, scales), bias)


def _q8ta_linear(*args: Any) -> Tensor:
    """After the six arguments of the product come the output's two, the bias and an activation."""
    return _levels(_linear_q8(*args[:6], *args[8:9]), *args[6:8], *args[9:])


def _q8ta_convolution(form: str) -> Callable[..., Tensor]:
    """Filters are padded rows in the order height, width, channel. Depthwise ones are columns."""

    def convolve(
        x: Tensor, scale: float, zero: int, levels: Tensor, sums: Any, *rest: Any
    ) -> Tensor:
        scales, out_scale, out_zero, bias, kernel, stride, padding, *more, activation = rest
        *extra, dilation, groups = more
        channels = x.shape[1] // groups
        levels = levels.flatten(0, 1).T if form == "depthwise" else levels
        filters = _rows(levels[:, : kernel[0] * kernel[1] * channels], scales)
        filters = torch.unflatten(filters, 1, (*kernel, channels)).permute(0, 3, 1, 2)
        x, bias = _floats(x, scale, zero), bias if bias is None else bias[: len(filters)]
        if form == "transposed":
            filters = transposed_filters(filters, groups)
            result = F.conv_transpose2d(
                x, filters, bias, stride, padding, extra[0], groups, dilation
            )
        else:
            result = F.conv2d(x, filters, bias, stride, padding, dilation, groups)
        return _levels(result, out_scale, out_zero, activation)

    return convolve


def transposed_filters(filters: Tensor, groups: int) -> Tensor:
    """From a filter for each output channel to torch's, which has one for each input channel."""
    return torch.unflatten(filters, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _q8ta_add(a: Tensor, b: Tensor, *numbers: Any) -> Tensor:
    total = _floats(a, *numbers[:2]) + numbers[6] * _floats(b, *numbers[2:4])
    return _levels(total, *numbers[4:6])


def _embedding_q4gsw(
    packed: Tensor, scales: Tensor, group: int, indices: Tensor, as_linear: bool = False
) -> Tensor:
    return F.embedding(indices, _rows(nibbles(packed, high_first=not as_linear), scales))


def _embedding(unpack: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda packed, scales, zeros, low, high, indices, *_: F.embedding(
        indices, _rows(unpack(packed), scales, zeros)
    )


def _chosen_for_blocks(
    x: Tensor,
    mapping: str,
    block: Sequence[int],
    dtype: Any,
    low: Any,
    high: Any,
    eps: Any,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    require(mapping == "ASYMMETRIC", "only an asymmetric range can be chosen")
    axes = [axis for axis, side in enumerate(block) if side > 1]
    whole = all(block[axis] == x.shape[axis] for axis in axes)
    require(
        axes and whole and None not in (low, high), "it must span whole axes, with stated bounds"
    )
    return fitted(x, axes, low, high, eps or _TINY)


def _dequantize(affine: Callable[..., Affine]) -> Callable[..., Tensor]:
    def floats(*args: Any) -> Tensor:
        levels, scales, zeros = found = affine(*args)
        if levels.dim() < 2:
            return found.floats()
        if not isinstance(scales, Tensor) or not scales.dim():
            scales, zeros = (
                torch.as_tensor(n).reshape([1] * levels.dim()) for n in (scales, zeros)
            )
        return weight(levels, scales, zeros)  # type: ignore[arg-type]

    return floats


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name.replace("::", "."): _dequantize(affine) for name, affine in DEQUANTIZERS.items()},
    "quantized_decomposed.quantize_per_tensor": lambda x, *args: quantized(x, *args[:4]).levels,
    "quantized_decomposed.quantize_per_token": lambda x, *args: quantized(x, *args[:4]).levels,
    "quantized_decomposed.quantize_per_channel": lambda x, scales, zeros, axis, low, high, *_: (
        quantized(x, *along(x, axis, scales, zeros), low, high).levels
    ),
    "quantized_decomposed.choose_qparams": lambda x, low, high, eps, *_: fitted(
        x, range(x.dim()), low, high, eps
    ),
    "quantized_decomposed.choose_qparams_per_token_asymmetric": lambda x, *_: fitted_to_tokens(x),
    "quantized_decomposed.embedding_byte": _embedding(lambda levels: levels),
    "quantized_decomposed.embedding_4bit": _embedding(
        lambda bytes_: nibbles(bytes_, high_first=True)
    ),
    "torchao.choose_qparams_affine": _chosen_for_blocks,
    "torchao.quantize_affine": lambda x, block, scales, zeros, dtype, low, high, *_: (
        quantized(x, *in_blocks(x, block, scales, zeros), low, high).levels
    ),
    "aten._weight_int8pack_mm": lambda x, levels, scales: F.linear(x, _rows(levels, scales)),
    "et_vk.linear_qcs4w": lambda x, packed, scales: F.linear(
        x, _rows(nibbles(packed, high_first=True)[:, : x.shape[-1]], scales)
    ),
    "et_vk.linear_q4gsw": _linear_q4gsw,
    "et_vk.linear_dq8ca_q4gsw": _linear_dq8ca,
    "et_vk.linear_q8ta_q8csw": _linear_q8,
    "et_vk.embedding_q4gsw": _embedding_q4gsw,
    "et_vk.q8ta_linear": _q8ta_linear,
    "et_vk.q8ta_linear_gemv": _q8ta_linear,
    "et_vk.q8ta_conv2d": _q8ta_convolution("plain"),
    "et_vk.q8ta_conv2d_pw": _q8ta_convolution("plain"),
    "et_vk.q8ta_conv2d_dw": _q8ta_convolution("depthwise"),
    "et_vk.q8ta_conv2d_transposed": _q8ta_convolution("transposed"),
    "et_vk.q8ta_add": _q8ta_add,
    "et_vk.q8ta_relu": lambda x, scale, zero, *out: _levels(_floats(x, scale, zero).relu(), *out),
    "et_vk.q8ta_pixel_shuffle": lambda x, scale, zero, inverse, out_zero, factor: _levels(
        F.pixel_shuffle(_floats(x, scale, zero), factor), 1 / inverse, out_zero
    ),
}
"""By namespace and name, for every overload."""
