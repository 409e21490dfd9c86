"""A torch call's arguments, as the program format wants them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from wgtorch.errors import require
from wgtorch.exporter.fx.evaluation import working_dtype
from wgtorch.exporter.fx.internals import OpOverload
from wgtorch.ops.core.value import DTYPES

_NOT_WRITTEN = (torch.dtype, torch.layout, torch.device, torch.memory_format)
_NOT_WRITTEN_TYPES = ("ScalarType", "Layout", "Device", "MemoryFormat")


def dtype_name(dtype: torch.dtype) -> str:
    """The dtype that a program declares for a tensor of this one."""
    name = str(working_dtype(dtype)).removeprefix("torch.")
    require(name in DTYPES, f"{name} tensors are not supported")
    return name


def describes_storage(parameter: torch.Argument) -> bool:
    kind = str(parameter.real_type)
    return parameter.name == "pin_memory" or any(name in kind for name in _NOT_WRITTEN_TYPES)


def bind(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every parameter of the schema, in order, with defaults filled in."""
    bound = {}
    for position, parameter in enumerate(operator._schema.arguments):
        if position < len(args):
            value = args[position]
        elif parameter.name in kwargs:
            value = kwargs[parameter.name]
        elif describes_storage(parameter):
            value = None
        else:
            value = parameter.default_value
        if "List[" in str(parameter.type) and isinstance(value, int | float):
            value = [value] * (getattr(parameter, "N", None) or 1)
        bound[parameter.name] = value
    return bound


def named_arguments(node: Node) -> list[tuple[torch.Argument, Any]]:
    """Each parameter of a call with what it was given, if anything. Other nodes have none."""
    parameters = getattr(getattr(node.target, "_schema", None), "arguments", ())
    given = dict(zip((p.name for p in parameters), node.args, strict=False), **node.kwargs)
    return [(parameter, given.get(parameter.name)) for parameter in parameters]


def written(value: Any) -> Any:
    """An argument that is not a tensor. Those that only describe storage are null."""
    require(not isinstance(value, complex), "complex numbers are not supported")
    return None if isinstance(value, _NOT_WRITTEN) else value
