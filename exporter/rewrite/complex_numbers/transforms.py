"""The three operators that all of `torch.fft` and `stft` come to, on one transform of our own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wgtorch.exporter.rewrite.complex_numbers.arithmetic import ComplexParts
from wgtorch.ops.fourier import in_torch

aten = torch.ops.aten


@torch.library.custom_op("wgtorch::fourier", mutates_args=())
def _fourier(x: Tensor, dim: int, length: int, count: int, inverse: bool) -> Tensor:
    result: Tensor = in_torch(torch, x, dim, length, count, inverse)
    return result


@_fourier.register_fake
def _(x: Tensor, dim: int, length: int, count: int, inverse: bool) -> Tensor:
    return x.new_empty((*x.shape[:dim], count, *x.shape[dim + 1 : -1], 2))


def _along(x: Tensor, dims: Sequence[int], inverse: bool) -> Tensor:
    for dim in dims:
        x = _fourier(x, dim, x.shape[dim], x.shape[dim], inverse)
    return x


def _scaled(x: Tensor, lengths: Sequence[int], normalisation: int) -> Tensor:
    """torch's codes: 0 for none, 1 for the root of the number of points, 2 for that number."""
    if normalisation == 0:
        return x
    points = torch.full((), math.prod(lengths), dtype=x.dtype)
    return x * (points.rsqrt() if normalisation == 1 else points.reciprocal())


def _own_mirror(like: Tensor, dim: int, length: int) -> Tensor:
    """The first bin and the middle one, which are real for a real signal."""
    bins = torch.arange(like.shape[dim]).reshape(-1, *[1] * (like.dim() - dim - 1))
    return 2 * bins % length == 0


def _complex_to_complex(
    z: ComplexParts, dims: Sequence[int], normalisation: int, forward: bool
) -> ComplexParts:
    x = _along(torch.stack((z.real, z.imag), -1), dims, not forward)
    x = _scaled(x, [x.shape[dim] for dim in dims], normalisation)
    return ComplexParts(x.select(-1, 0), x.select(-1, 1))


def _real_to_complex(
    x: Tensor, dims: Sequence[int], normalisation: int, onesided: bool
) -> ComplexParts:
    *others, last = dims
    length, lengths = x.shape[last], [x.shape[dim] for dim in dims]
    x = _fourier(x.unsqueeze(-1), last, length, length // 2 + 1 if onesided else length, False)
    x = _scaled(_along(x, others, False), lengths, normalisation)
    real, imag = x.select(-1, 0), x.select(-1, 1)
    # A rounding error there, or a zero of the other sign, would move the phase by a whole turn.
    is_real = _own_mirror(imag, last, length)
    for dim in others:
        is_real = is_real & _own_mirror(imag, dim, imag.shape[dim])
    return ComplexParts(real, imag.masked_fill(is_real, 0))


def _complex_to_real(
    z: ComplexParts, dims: Sequence[int], normalisation: int, length: int
) -> Tensor:
    """Each bin that is left out adds as much to the real part as its mirror does."""
    *others, last = dims
    x = _along(torch.stack((z.real, z.imag), -1).narrow(last, 0, length // 2 + 1), others, True)
    x = _fourier(torch.where(_own_mirror(x, last, length), x, 2 * x), last, length, length, True)
    return _scaled(x, [x.shape[dim] for dim in dims], normalisation).select(-1, 0)


TRANSFORMS: dict[Any, Callable[..., Any]] = {
    aten._fft_c2c.default: _complex_to_complex,
    aten._fft_r2c.default: _real_to_complex,
    aten._fft_c2r.default: _complex_to_real,
}
