"""Each operator on complex tensors, as real operators on their parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@dataclass(frozen=True)
class ComplexParts:
    """A complex tensor. The two parts have one shape and one dtype."""

    real: Tensor
    imag: Tensor


_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")
_DATA = {"self", "other", "tensors", "src", "source", "values", "value", "fill_value", "s"}
_DATA |= {"input", "weight", "grad_in"}
"""The parameters that hold elements, as against indices, sizes and options."""

_SEPARABLE = """
    _neg_view _unsafe_index _unsafe_view add alias as_strided_copy as_strided_scatter cat clone
    constant_pad_nd copy cumsum detach diagonal diagonal_scatter embedding empty empty_like
    empty_strided expand fill flip full full_like gather index index_put index_select
    lift_fresh_copy masked_fill masked_scatter mean neg permute pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d
    replication_pad3d rsub scalar_tensor scatter_add select select_scatter slice slice_scatter split
    split_with_sizes squeeze stack sub sum t transpose unbind unfold unfold_backward unsqueeze view
    where
"""
"""Those that only move and add elements, and so treat each part alone."""


def rule_for(operator: Any) -> Callable[..., Any] | None:
    """A function of the operator's arguments, in which each complex tensor is a `ComplexParts`."""
    if not str(operator).startswith("aten.") or str(operator).endswith("view.dtype"):
        return None
    name = str(operator).split(".")[1]
    if name in _SEPARABLE.split() or name.removesuffix("_copy") in _SEPARABLE.split():
        return partial(_separately, operator)
    return _RULES.get(name)


def _separately(operator: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = operator._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if name not in _PLACEMENT}
    dtype = given.get("dtype")
    if isinstance(given.get("alpha"), complex) or (dtype and not dtype.is_complex):
        return NotImplemented
    if dtype:
        given["dtype"] = dtype.to_real()

    def on(part: str) -> Any:
        named = {name: _part(each, part) if name in _DATA else each for name, each in given.items()}
        positional = [named.pop(each.name) for each in parameters[: len(args)]]
        return operator(*positional, **named)

    real, imag = on("real"), on("imag")
    return (
        ComplexParts(real, imag)
        if isinstance(real, Tensor)
        else list(map(ComplexParts, real, imag))
    )


def _part(value: Any, part: str) -> Any:
    if isinstance(value, list | tuple):
        return [_part(item, part) for item in value]
    if isinstance(value, ComplexParts | complex):
        return getattr(value, part)
    if part == "real":
        return value
    return torch.zeros_like(value) if isinstance(value, Tensor) else 0


def _paired(value: Any) -> ComplexParts:
    if not isinstance(value, ComplexParts | Tensor):
        return ComplexParts(
            *(torch.full((), _part(value, p), dtype=torch.float32) for p in ("real", "imag"))
        )
    return ComplexParts(_part(value, "real"), _part(value, "imag"))


def _product(multiply: Callable[[Any, Any], Tensor], a: Any, b: Any) -> ComplexParts:
    if not isinstance(a, ComplexParts | complex):
        return ComplexParts(multiply(a, b.real), multiply(a, b.imag))
    if not isinstance(b, ComplexParts | complex):
        return ComplexParts(multiply(a.real, b), multiply(a.imag, b))
    real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
    return ComplexParts(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))


_multiply = partial(_product, lambda a, b: a * b)


def _sum(a: ComplexParts, b: ComplexParts) -> ComplexParts:
    return ComplexParts(a.real + b.real, a.imag + b.imag)


def _linear(
    x: ComplexParts, weight: ComplexParts, bias: ComplexParts | None = None
) -> ComplexParts:
    product = _product(aten.linear.default, x, weight)
    return product if bias is None else _sum(product, bias)


def _add_product(
    bias: ComplexParts, a: ComplexParts, b: ComplexParts, *, beta: Any = 1, alpha: Any = 1
) -> ComplexParts:
    product = _multiply(_product(torch.mm, a, b), alpha)
    return _sum(product, _multiply(bias, beta)) if beta else product


def _divide(a: Any, b: Any, rounding_mode: None = None) -> ComplexParts:
    a = _paired(a)
    if not isinstance(b, ComplexParts | complex):
        return ComplexParts(a.real / b, a.imag / b)
    # The divisor is scaled first, as its square may overflow or vanish.
    b = _paired(b)
    scale = torch.maximum(b.real.abs(), b.imag.abs())
    c, d = b.real / scale, b.imag / scale
    top, bottom = _multiply(a, ComplexParts(c, -d)), b.real * c + b.imag * d
    parts = (top.real, a.real), (top.imag, a.imag)
    return ComplexParts(
        *(torch.where(scale == 0, own / scale, part / bottom) for part, own in parts)
    )


def _abs(z: ComplexParts) -> Tensor:
    return torch.hypot(z.real, z.imag)


def _angle(z: ComplexParts) -> Tensor:
    return torch.atan2(z.imag, z.real)


def _polar(length: Tensor, angle: Tensor) -> ComplexParts:
    return ComplexParts(length * angle.cos(), length * angle.sin())


def _conjugate(z: ComplexParts) -> ComplexParts:
    return ComplexParts(z.real, -z.imag)


def _sign(z: ComplexParts) -> ComplexParts:
    length = _abs(z)
    return _divide(z, length.masked_fill(length == 0, 1))


def _root(z: ComplexParts) -> ComplexParts:
    """The smaller part comes from the larger, so nothing cancels."""
    larger = ((_abs(z) + z.real.abs()) / 2).sqrt()
    smaller = z.imag.abs() / (2 * larger).masked_fill(larger == 0, 1)
    imag = torch.where(z.real < 0, larger, smaller).copysign(z.imag)
    return ComplexParts(torch.where(z.real < 0, smaller, larger), imag)


def _power(base: Any, exponent: Any) -> ComplexParts:
    z = _paired(base)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        return z if exponent == 1 else _multiply(z, _power(z, exponent - 1))
    w, length, angle = _paired(exponent), _abs(z), _angle(z)
    turn = angle * w.real + torch.where(w.imag == 0, 0, w.imag * length.log())
    return _polar(length**w.real * (-w.imag * angle).exp(), turn)


def _cast(x: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> ComplexParts | Tensor:
    """The caller brings every result to its dtype."""
    if dtype == torch.complex32:  # A program computes in float32, so nothing else would round.
        z, rounded = _paired(x), torch.ops.wgtorch.round_to_half.default
        return ComplexParts(rounded(z.real, False), rounded(z.imag, False))
    if dtype is None or dtype.is_complex:
        return _paired(x)
    return ~_equal(x, 0) if dtype == torch.bool else _paired(x).real


def _equal(a: Any, b: Any) -> Tensor:
    a, b = _paired(a), _paired(b)
    return torch.logical_and(a.real == b.real, a.imag == b.imag)


_RULES: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: ComplexParts(*torch.broadcast_tensors(real, imag)),  # type: ignore[no-untyped-call]
    "polar": _polar,
    "view_as_complex": lambda x: ComplexParts(x.select(-1, 0), x.select(-1, 1)),
    "view_as_real": lambda z: torch.stack((z.real, z.imag), -1),
    "_to_copy": _cast,
    "_conj": _conjugate,
    "_conj_physical": _conjugate,
    "conj_physical": _conjugate,
    "mul": _multiply,
    "mm": partial(_product, torch.mm),
    "bmm": partial(_product, torch.bmm),
    "addmm": _add_product,
    "linear": _linear,
    "div": _divide,
    "reciprocal": partial(_divide, 1),
    "abs": _abs,
    "angle": _angle,
    "sgn": _sign,
    "sqrt": _root,
    "rsqrt": lambda z: _divide(1, _root(z)),
    "pow": _power,
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "log": lambda z: ComplexParts(_abs(z).log(), _angle(z)),
    "sin": lambda z: ComplexParts(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    "cos": lambda z: ComplexParts(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
}
