"""Other ways to compute the torch functions whose own tracing freezes a length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from wgtorch.errors import call_foreign
from wgtorch.exporter.custom_ops import recurrent
from wgtorch.exporter.fx.internals import istft


class SymbolicFunctions(TorchFunctionMode):
    """A rule gives `NotImplemented` where torch's own way will do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = _RULES.get(func)
        result = rule(*args, **(kwargs or {})) if rule else NotImplemented
        return call_foreign(func, *args, **(kwargs or {})) if result is NotImplemented else result


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _varies(*lengths: Any) -> bool:
    return any(isinstance(n, torch.SymInt) and not n.node.expr.is_number for n in lengths)


def _global_pool(
    reduce: Callable[..., torch.Tensor],
    sides: int,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *others: Any,
    **named: Any,
) -> Any:
    """A window as long as the input, on the sides where it is not 1, is a reduction."""
    window = _listed(kernel_size)
    if not _varies(*window) or len(window) != sides or others or any(_listed(padding)):
        return NotImplemented
    axes = [axis - sides for axis, taps in enumerate(window) if _varies(taps) or taps != 1]
    whole = all(str(window[axis]) == str(input.shape[axis]) for axis in axes)
    dense = not stride or len(axes) == sides
    usual = not (named.get("return_indices") or named.get("divisor_override"))
    usual &= {*_listed(named.get("dilation", 1))} == {1}
    return reduce(input, axes, keepdim=True) if whole and dense and usual else NotImplemented


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not _varies(*input.shape) or return_indices:
        return NotImplemented
    if _varies(*_listed(kernel_size)):
        return _global_pool(torch.amax, 1, input, kernel_size, stride, padding, dilation=dilation)
    window, step = [1, *_listed(kernel_size)], [1, *_listed(stride or kernel_size)]
    spacing = [0, *_listed(padding)], [1, *_listed(dilation)]
    return F.max_pool2d(input.unsqueeze(-2), window, step, *spacing, ceil_mode).squeeze(-2)


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    """As torch does, it counts the second half back from the end."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not _varies(steps) or not dtype.is_floating_point or "out" in options:
        return NotImplemented
    at = torch.arange(steps, dtype=torch.float32, device=options.get("device"))
    last = at[-1]
    step = (end - start + 0 * last) / last.clamp(min=1)
    first_half = at < torch.sym_max(steps // 2, 1)
    return torch.where(first_half, start + step * at, end - step * (last - at)).to(dtype)


def affine_grid(theta: torch.Tensor, size: Sequence[int], align_corners: bool) -> torch.Tensor:
    sides, batch = list(size[2:]), theta.shape[0]
    grid = theta[:, :, -1].reshape(batch, *[1] * len(sides), -1)
    for axis, side in enumerate(sides):
        steps = 2 * torch.arange(side, dtype=theta.dtype, device=theta.device) - (side - 1)
        coordinates: Any = steps / (torch.sym_max(side - 1, 1) if align_corners else side)
        column = theta[:, :, len(sides) - 1 - axis].reshape(batch, *[1] * len(sides), -1)
        grid = grid + column * coordinates.reshape(side, *[1] * (len(sides) - axis))
    return grid


def _affine_grid(theta: torch.Tensor, size: Sequence[int], align_corners: Any = None) -> Any:
    return affine_grid(theta, size, bool(align_corners)) if _varies(*size) else NotImplemented


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> Any:
    if dim is None or not _varies(*input.shape, *indices.shape):
        return NotImplemented
    others = (each.select(dim, 0).shape for each in (input, indices))
    shape = list(torch.broadcast_shapes(*others))  # type: ignore[no-untyped-call]
    shape.insert(dim % input.dim(), -1)
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return input.expand(shape).gather(dim, indices.expand(shape))


def _recurrent(cell: str, x: torch.Tensor, *others: Any, **named: Any) -> Any:
    return recurrent.layers(cell, x, *others) if _varies(*x.shape) and not named else NotImplemented


def _istft(*args: Any, length: Any = None, **options: Any) -> Any:
    """The operator's schema takes only a plain number for the length."""
    return istft(*args, **options | {"length": length}) if _varies(length) else NotImplemented


_RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, f): functools.partial(_recurrent, c) for f, c in recurrent.CELLS.items()},
    F.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    F.max_pool2d: functools.partial(_global_pool, torch.amax, 2),
    F.max_pool3d: functools.partial(_global_pool, torch.amax, 3),
    F.avg_pool1d: functools.partial(_global_pool, torch.mean, 1),
    F.avg_pool2d: functools.partial(_global_pool, torch.mean, 2),
    F.avg_pool3d: functools.partial(_global_pool, torch.mean, 3),
    F.affine_grid: _affine_grid,
    torch.istft: _istft,
    torch.linspace: _linspace,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
}
