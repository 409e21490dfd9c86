"""Lowers Python's arithmetic on lengths: whole numbers stay sizes, and floats become tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.ops.core.sizes import maximum, minimum
from wgtorch.program.builder import Ref

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ON_SIZES: dict[Any, Callable[..., int]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{each: each for each in (operator.floordiv, operator.mod)},
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    torch.ops.aten.sym_numel.default: lambda x: math.prod(x.shape),
}
_ON_FLOATS = {
    "add": "add.Tensor",
    "sub": "sub.Tensor",
    "mul": "mul.Tensor",
    "truediv": "div.Tensor",
    "pow": "pow.Tensor_Tensor",
    "max": "maximum.default",
    "min": "minimum.default",
    "float": "clone.default",
    **{name: f"{name}.default" for name in ("neg", "abs", "sqrt", "log2", "tanh", "sin", "cos")},
}


def compute(node: Node, args: Sequence[Any], symbols: Symbols, call: Callable[..., Ref]) -> Any:
    """The value of a node that gives a number. `call` adds a call to the program."""
    function: Any = node.target
    traced = node.meta["val"]
    if all(isinstance(argument, int | float) for argument in args):
        return function(*args)
    if isinstance(traced, torch.SymInt):
        if function in _ON_SIZES:
            return _ON_SIZES[function](*args)
        length = symbols.length(traced)
        require(length is not None, "it gives a number that depends on the data")
        return length
    name = function.__name__.lstrip("_").removeprefix("sym_")
    if isinstance(traced, torch.SymBool) or name not in _ON_FLOATS:
        raise WgtorchError("it is applied to a length that varies: use torch.full((), length)")
    operands = [
        each if isinstance(each, Ref) else call("aten.scalar_tensor.default", each, dtype="float32")
        for each in args
    ]
    return call(f"aten.{_ON_FLOATS[name]}", *operands)
