"""The torch function behind each operator that an ExecuTorch file may name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from executorch.backends.vulkan import custom_ops_lib

from wgtorch.errors import require
from wgtorch.exporter.fx.arguments import describes_storage
from wgtorch.exporter.fx.evaluation import working_dtype
from wgtorch.exporter.fx.internals import OpOverload
from wgtorch.exporter.rewrite.decomposition import decomposition_of, registered_name
from wgtorch.exporter.sources.executorch.quantized import FUNCTIONS
from wgtorch.exporter.sources.executorch.replay import Items, Slot, Step

aten = torch.ops.aten


def _conv_with_clamp(output_min: Any, output_max: Any, **convolution: Any) -> Any:
    # The largest double stands for no bound, and would overflow float32.
    low, high = (None if b is None or abs(b) > 3.4e38 else b for b in (output_min, output_max))
    result = aten.convolution.default(**convolution)
    return result if low is None and high is None else result.clamp(low, high)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "et_vk::prepack": lambda x: x,
    "et_vk::conv_with_clamp": _conv_with_clamp,
    "et_vk::rms_norm": lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], None, eps) * weight,
    "et_vk::sdpa": custom_ops_lib.sdpa_impl,
    "et_vk::grid_priors": lambda self, **rest: custom_ops_lib.grid_priors_impl(self, **rest),
    "et_vk::apply_rotary_emb": custom_ops_lib.apply_rotary_emb_impl,
    "et_vk::apply_rotary_emb_hf": custom_ops_lib.apply_rotary_emb_hf_impl,
    "et_vk::apply_rotary_emb_interleaved": custom_ops_lib.apply_rotary_emb_interleaved_impl,
    "executorch_prim::et_view": lambda self, size: self.reshape(size),
    "aten::as_strided_copy": lambda self, **rest: self.contiguous().as_strided(**rest),
}
DIM_ORDER_OPERATORS = {
    "dim_order_ops::_to_dim_order_copy": aten._to_copy.default,
    "dim_order_ops::_clone_dim_order": aten.clone.default,
    "dim_order_ops::_empty_dim_order": aten.empty.memory_format,
}
_NAMESPACES = ("aten", "et_vk", "dim_order_ops", "executorch_prim")


def make_step(name: str, args: Sequence[int], values: Sequence[Any]) -> Step | None:
    """A call of `namespace.operator.overload`, or None if that is not one that can be exported.

    `args` index `values`: the schema's arguments, `out` ones included, and then the result.
    """
    require(all(0 <= index < len(values) for index in args), f"{name} names a missing value")
    require(len(args) > 1, f"{name} has no arguments")
    if quantized := FUNCTIONS.get(name.rpartition(".")[0]):
        return _quantized_step(name, quantized, args, values)
    operator = _look_up(name)
    if operator is None:
        return None
    parameters = operator._schema.arguments
    function = _function(operator)
    if function is None:
        return None
    given = list(zip(parameters, args[:-1], strict=False))
    outs = [index for parameter, index in given if parameter.is_out] or [args[-1]]
    results = [
        item
        for index in outs
        for item in (values[index].indices if isinstance(values[index], Items) else [index])
    ]
    first = values[results[0]] if results and results[0] in range(len(values)) else None
    require(isinstance(first, Slot) and None not in results, f"{name} has no tensor result")
    assert first is not None

    kinds = {p.name: str(p.real_type) for p, _ in given}
    accepted = function._schema.arguments if isinstance(function, OpOverload) else parameters
    # A file leaves the dtype argument out, or null. The result's own dtype says what it was.
    takes_dtype = any(parameter.name == "dtype" for parameter in accepted)
    fixed = {"dtype": working_dtype(first.dtype)} if takes_dtype else {}
    wanted = {p.name for p in accepted if not (p.is_out or describes_storage(p))}

    def call(**arguments: Any) -> Any:
        typed = {key: _as_declared(value, kinds[key]) for key, value in arguments.items()}
        return function(**typed, **fixed)

    return Step(name, call, {p.name: index for p, index in given if p.name in wanted}, results)


def _quantized_step(
    name: str, function: Callable[..., Any], args: Sequence[int], values: Sequence[Any]
) -> Step:
    """torch need not know these operators, so arguments go by position."""
    last = values[args[-1]]
    results: list[Any] = list(last.indices) if isinstance(last, Items) else [args[-1]]
    slots: list[Any] = [values[index] if index in range(len(values)) else None for index in results]
    require(slots and all(isinstance(slot, Slot) for slot in slots), f"{name} has no tensor result")

    def call(*arguments: Any) -> list[torch.Tensor]:
        made = function(*arguments)
        # Only scales and zero points come in pairs, and their shapes differ in axes of 1.
        if isinstance(made, tuple):
            made = [each.reshape(slot.shape) for each, slot in zip(made, slots, strict=True)]
        pairs = zip(made if isinstance(made, list) else [made], slots, strict=True)
        return [each.to(working_dtype(slot.dtype)) for each, slot in pairs]

    return Step(name, call, [index for index in args[:-1] if index not in results], results)


def _look_up(name: str) -> OpOverload | None:
    namespace, packet, overload, *rest = [*name.split("."), "", ""]
    if namespace not in _NAMESPACES or any(rest) or not (packet + overload).isidentifier():
        return None
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, OpOverload) else None


def _function(operator: OpOverload) -> Callable[..., Any] | None:
    name = operator._schema.name
    if name in _COMPOSED or name in DIM_ORDER_OPERATORS:
        return _COMPOSED.get(name) or DIM_ORDER_OPERATORS[name]
    require(
        name != "aten::copy_",
        "the model mutates its own state or an input, and this file does not say how that starts. "
        "Export the module or its edge program, whose buffers a program keeps between runs",
    )
    # Only operators that compute a tensor: ATen also has some that read files or print.
    for overload in operator.overloadpacket.overloads():
        candidate: OpOverload = getattr(operator.overloadpacket, overload)
        known = registered_name(candidate) or decomposition_of(candidate)
        usable = (known or torch.Tag.core in candidate.tags) and not candidate._schema.is_mutable
        if usable and _inputs(candidate) == _inputs(operator):
            return candidate
    return None


def _inputs(operator: OpOverload) -> Mapping[str, str]:
    parameters = operator._schema.arguments
    return {p.name: str(p.type) for p in parameters if not (p.is_out or describes_storage(p))}


def _as_declared(value: Any, kind: str) -> Any:
    """A delegate keeps one entry for 1 and 1.0, so a dimension can arrive as a double."""
    is_integer = kind in ("int", "Optional[int]", "SymInt", "Optional[SymInt]")
    return int(value) if is_integer and isinstance(value, float) and value.is_integer() else value
