"""A module or function with its example arguments, as a call from tensors to tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wgtorch.errors import call_foreign, require
from wgtorch.exporter.fx.pytrees import (
    flatten_result,
    name_inputs,
    origin_of,
    substitute,
    with_tensors,
)
from wgtorch.program.origin import Origin


@dataclass(frozen=True)
class FlatCall:
    """A module or function as one from a flat list of tensors to a flat dict of them."""

    function: Callable[..., Any]
    owner: torch.nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    examples: Mapping[str, torch.Tensor]
    origin: Origin
    row_major: bool
    """Whether the user's own examples lay in memory as these copies do."""

    def __call__(self, tensors: Iterable[torch.Tensor]) -> tuple[dict[str, torch.Tensor], Any]:
        positional, named = substitute(self.arguments, iter(tensors))
        return flatten_result(call_foreign(self.function, *positional, **named))


def flat_call(
    model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, method: str | None
) -> FlatCall:
    """Arguments that are not tensors are fixed at their values."""
    function = function_of(model, method)
    require(args is not None or kwargs, "give example inputs: export(module, (x,))")
    owner = owner_of(function)
    arguments = with_tensors((tuple(args or ()), dict(kwargs or {})), weight_dtype(function))
    signature = getattr(function, "forward", function)
    given = name_inputs(signature, *arguments)
    # Copies, because torch.export takes one tensor given twice for a single input.
    examples = {name: own_copy(name, tensor) for name, tensor in given.items()}
    origin = origin_of(signature, *arguments)
    row_major = all(t.is_contiguous() and t.storage_offset() == 0 for t in given.values())
    return FlatCall(function, owner, arguments, examples, origin, row_major)


def function_of(model: Any, method: str | None) -> Callable[..., Any]:
    require(not isinstance(model, type), "pass an instance of the module, not its class")
    require(
        not isinstance(model, torch.jit.ScriptModule),
        "torch.export cannot read TorchScript. Export the module that it was made from.",
    )
    function: Callable[..., Any] = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if method is not None and method != "forward":
        require(hasattr(function, method), f"{type(function).__name__} has no method {method!r}")
        function = getattr(function, method)
    require(callable(function), f"expected a module, not {type(function).__name__}")
    return function


def owner_of(function: Callable[..., Any]) -> torch.nn.Module:
    """The module whose weights a callable uses, so that they are traced as weights, with paths."""
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return owner
    holder = torch.nn.Module()
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        for name, value in {**variables.globals, **variables.nonlocals}.items():
            if isinstance(value, torch.nn.Module):
                holder._modules[name] = value
    return holder


def weight_dtype(function: Callable[..., Any]) -> torch.dtype:
    """The float dtype that a callable's weights share. numpy cannot spell bfloat16."""
    dtypes = {w.dtype for w in owner_of(function).parameters() if w.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def own_copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    require(not tensor.is_quantized, f"input '{name}' is quantized. Pass its dequantize().")
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    require(dense, f"input '{name}' must be a dense tensor with data")
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
