"""Running single graph nodes in eager torch, on the CPU and in float32 or better."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from wgtorch.errors import call_foreign
from wgtorch.exporter.fx.internals import pytree

aten = torch.ops.aten


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def working_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on the CPU, and in float32 if it is a float. It is copied only if need be."""
    return tensor.detach().to("cpu", working_dtype(tensor.dtype))


def eager_dtype(dtype: torch.dtype) -> torch.dtype:
    """float64 is kept: models ask for it where float32 would spoil a table, such as of sines."""
    return dtype if dtype == torch.float64 else working_dtype(dtype)


def eager_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", eager_dtype(tensor.dtype))


def evaluate(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """A node's value, given its inputs'."""
    args: list[Any] = list(map_arg(node.args, value_of))
    kwargs: dict[str, Any] = dict(map_arg(node.kwargs, value_of))
    operator: Any = node.target
    if "device" in kwargs:
        kwargs.update(device="cpu")
    if "pin_memory" in kwargs:
        kwargs.update(pin_memory=False)
    if "dequantize" in str(operator):  # Each names the dtype of its result in another way.
        args, kwargs = pytree.tree_map_only(torch.dtype, eager_dtype, (args, kwargs))
    if kwargs.get("dtype") is not None:
        kwargs.update(dtype=eager_dtype(kwargs["dtype"]))
    # Real kernels need not choose the strides that tracing saw, so nothing here depends on them.
    if operator in (aten.view.default, aten._unsafe_view.default):
        operator = aten.reshape.default
    elif operator in (aten.as_strided_copy.default, aten.as_strided_scatter.default):
        args[0] = args[0].clone(memory_format=torch.contiguous_format)
    elif operator is aten._softmax.default or operator is aten._log_softmax.default:
        args[2] = False
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        result = call_foreign(operator, *args, **kwargs)
    if str(operator).startswith(("aten.empty", "aten.new_empty")):
        result.zero_()
    return result
