"""Which operators stay whole, and how the others are rewritten. The registry decides."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from wgtorch.exporter.custom_ops import quantize_dequantize, recurrent
from wgtorch.exporter.fx.internals import (
    FakeTensorMode,
    OpOverload,
    decomposition_table,
    proxy_tensor,
)
from wgtorch.exporter.fx.patches import for_varying_sizes
from wgtorch.exporter.rewrite import backward
from wgtorch.exporter.rewrite.rules import RULES, signals
from wgtorch.exporter.shapes.symbolic_functions import affine_grid
from wgtorch.ops.core.registry import OPERATORS

aten = torch.ops.aten
Decomposition = Callable[..., Any]


def registered_name(operator: Any) -> str | None:
    """The name that a program calls this operator by. A view goes by its `_copy` form."""
    if not isinstance(operator, OpOverload):
        return None
    packet, _, overload = str(operator).rpartition(".")
    names = [f"{packet}.{overload}", *([f"{packet}_copy.{overload}"] if operator.is_view else [])]
    return next((name for name in names if name in OPERATORS), None)


def core_table() -> dict[Any, Decomposition]:
    """torch's way down to Core ATen, stopping at every operator that we have."""
    table = torch.export.default_decompositions().materialize()
    table[aten.rrelu_with_noise_functional.default] = _evaluated_rrelu
    for operator, repair in _REPAIRS.items():
        if operator in table:
            table[operator] = functools.partial(repair, table[operator])
    return {
        op: rule
        for op, rule in table.items()
        if not (registered_name(op) or quantize_dequantize.rule_for(op))
    }


def decomposition_of(operator: Any) -> Decomposition | None:
    """A way to compute a call that the registry lacks or refuses, from torch's wider tables."""
    # torch's rule for squeeze takes it that a length which varies is never 1, and leaves no guard.
    if not isinstance(operator, OpOverload) or operator in (aten.squeeze.dim, aten.squeeze.dims):
        return None
    if (
        ours := _OURS.get(operator)
        or RULES.get(str(operator))
        or quantize_dequantize.rule_for(operator)
    ):
        return ours
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    if operator in decomposition_table:
        return decomposition_table[operator]
    return operator.decompose if operator._can_decompose() else None


def trace_decomposition(function: Callable[..., Any], stand_ins: Sequence[Any]) -> GraphModule:
    """The functional ATen graph of a function. A stand-in is a shape and a dtype, or a `SymInt`."""
    lengths = (n for each in stand_ins for n in (each[0] if isinstance(each, tuple) else [each]))
    varying = next((n for n in lengths if isinstance(n, torch.SymInt)), None)
    environment = None if varying is None else varying.node.shape_env
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=environment):
        given = [torch.empty(x[0], dtype=x[1]) if isinstance(x, tuple) else x for x in stand_ins]
    with torch.no_grad(), for_varying_sizes(environment is not None):
        module = proxy_tensor.make_fx(function, _primitives(), "fake", True)(*given)
        schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
        if any(schema is not None and schema.is_mutable for schema in schemas):
            module = proxy_tensor.make_fx(torch.func.functionalize(module), {}, "fake", True)(
                *given
            )
    return module


@functools.cache
def _primitives() -> Mapping[Any, Decomposition]:
    """torch's reference decompositions end in `prims`, each of which has an ATen equivalent."""
    packets = (getattr(torch.ops.prims, name) for name in dir(torch.ops.prims))
    overloads = (getattr(packet, "default", None) for packet in packets)
    return {op: rule for op in overloads if op and (rule := decomposition_of(op)) is not None}


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


def _evaluated_rrelu(
    x: torch.Tensor,
    noise: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> Any:
    return NotImplemented if training else (aten.leaky_relu(x, (lower + upper) / 2), noise)


def _weight_norm(rule: Decomposition, v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> Any:
    """Each element of a vector is its own norm. torch's rule takes one over all of them."""
    return (v * (g / v.abs()), v.abs()) if v.dim() == 1 else rule(v, g, dim)


def _affine_grid(
    rule: Decomposition, theta: torch.Tensor, size: Sequence[int], align_corners: bool
) -> Any:
    """torch's rule cannot be traced for a side of one pixel, whose coordinate is 0."""
    return (affine_grid if 1 in size[2:] else rule)(theta, size, align_corners)


def _masked_assignment(
    target: torch.Tensor,
    indices: Sequence[torch.Tensor | None],
    values: torch.Tensor,
    accumulate: bool = False,
) -> Any:
    """`x[mask] = number`, which needs no data-dependent shape."""
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool
    if not is_mask or any(index is not None for index in skipped) or values.numel() != 1:
        return NotImplemented
    assert mask is not None
    mask = mask.reshape(*mask.shape, *[1] * (target.dim() - len(skipped) - mask.dim()))
    value = values.reshape(()).to(target.dtype)
    return torch.where(mask, target + value if accumulate else value, target)


def _histogram(x: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> torch.Tensor:
    """Equal bounds stand for the data's own. What lies outside them goes to a bin that is cut."""
    values = x.flatten().float()
    if isinstance(values.numel(), int) and not values.numel():
        return x.new_zeros(bins)
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max:
        low, high = values.amin(), values.amax()
        low, high = low - (low == high).float(), high + (low == high).float()
    inside = (values >= low) & (values <= high)
    place = torch.where(inside, ((values - low) * bins / (high - low)).clamp(max=bins - 1), bins)
    counts = values.new_zeros(bins + 1).scatter_add(0, place.long(), torch.ones_like(values))
    return counts[:bins].to(x.dtype)


def _empty_permuted(size: Sequence[int], physical_layout: Sequence[int], **options: Any) -> Any:
    return torch.zeros(size, **options)


_REPAIRS: dict[Any, Decomposition] = {
    **recurrent.REPAIRS,
    aten._weight_norm_interface.default: _weight_norm,
    aten.affine_grid_generator.default: _affine_grid,
    aten.unfold_backward.default: signals.overlap_add,
}
"""Each is given torch's own rule, for the arguments on which that is right."""

_OURS: dict[Any, Decomposition] = {
    **backward.DECOMPOSITIONS,
    aten.__lshift__.Scalar: torch.bitwise_left_shift,
    aten.__lshift__.Tensor: torch.bitwise_left_shift,
    aten.__rshift__.Scalar: torch.bitwise_right_shift,
    aten.__rshift__.Tensor: torch.bitwise_right_shift,
    aten.copy.default: _copy,
    aten.empty_permuted.default: _empty_permuted,
    aten.histc.default: _histogram,
    aten.index_put.default: _masked_assignment,
    torch.ops.prims.convert_element_type.default: lambda x, dtype: x.to(dtype, copy=True),
}
