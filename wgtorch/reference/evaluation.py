"""What a call should give: the ATen operator of the same name, run by eager torch.

An operator that torch lacks brings a `reference` written in torch. No lowering is run here, so a
kernel and its reference cannot share a mistake.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint  # For the references, which are given only `torch`.
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError
from wgtorch.ops import convolution
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Program

_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
_INDICES = {"index", "indices", "target"}
_PRECISE_ELEMENTS = 2**22
"""A call on more stays in float32, as float64 copies would outweigh a whole eager run."""


def evaluate(
    name: str,
    arguments: Sequence[Any],
    result_dtype: str | None = None,
    *,
    precise: bool = True,
) -> list[NDArray[Any]]:
    """The results of one call, from arguments as `Program.arguments` gives them.

    Floats are computed and returned as float64 if `precise`, and otherwise as float32: a float
    dtype says only how a tensor is stored. `result_dtype` is what the program declares for the
    first result, which is what a cast casts to. Results may share memory with the arguments.
    """
    floats = "float64" if precise else "float32"
    # Nearest resizing only moves elements, but picks them by arithmetic in the tensor's dtype.
    working = "float32" if "upsample_nearest" in name else floats
    with torch.no_grad(), without_autocast():
        results = apply(name, to_torch(arguments, working), result_dtype, working)
    return [
        np.asarray(result.numpy(), floats if result.is_floating_point() else None, order="C")
        for result in results
    ]


def apply(
    name: str, arguments: Sequence[Any], result_dtype: str | None, floats: str = "float32"
) -> list[torch.Tensor]:
    """`evaluate` on torch tensors whose float dtype is `floats`. Autograd can follow it."""
    if result_dtype is not None and "float" in result_dtype:
        result_dtype = floats
    dtype = getattr(torch, result_dtype) if result_dtype else None
    operator = OPERATORS.get(name)
    if operator and operator.reference:
        kinds = (parameter.kind for parameter in operator.parameters if parameter.kind != "Ignored")
        taken = zip(kinds, operator.taken(arguments), strict=True)
        narrowed = (
            _single(a) if isinstance(a, float) and "float" not in k else a for k, a in taken
        )
        results = operator.reference(torch, *narrowed)
    else:
        results = _call(name, arguments, dtype)
    results = list(results) if isinstance(results, list | tuple) else [results]
    # A file may write 2.0 as 2, and the declared dtype is then all that shows the promotion.
    if dtype is not None and results:
        results[0] = results[0].to(dtype)
    return [result.contiguous() for result in results]


def evaluate_call(
    program: Program, position: int, tensors: Mapping[int, NDArray[Any]]
) -> list[NDArray[Any]]:
    """The results of a call of a program, computed precisely and rounded once to float32."""
    call = program.chain[position]
    declared = [program.tensor(index) for index in program.writes(call)]
    sizes = [program.tensor(index).size for index in (*program.reads(call), *program.writes(call))]
    if call.name in convolution.NAMES:  # In float64, torch unfolds every window into one matrix.
        sizes.append(sizes[0] * math.prod(program.tensor(call.args[1]).shape[2:]))
    precise = max(sizes, default=0) <= _PRECISE_ELEMENTS
    dtype = declared[0].dtype if declared else None
    with blaming(program, position), np.errstate(over="ignore"):
        results = evaluate(call.name, program.arguments(call, tensors), dtype, precise=precise)
        return [r.astype("float32", copy=False) if r.dtype.kind == "f" else r for r in results]


@contextmanager
def without_autocast() -> Iterator[None]:
    """A caller's `torch.autocast` would round the very values that stand for the truth."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def blaming(program: Program, position: int) -> Iterator[None]:
    """Name the call when torch refuses its arguments, such as an index out of range."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        raise WgtorchError(f"{describe_call(program, position)}: {reason}") from error


def to_torch(argument: Any, floats: str = "float32") -> Any:
    """Arrays as tensors, in lists too. They share memory unless the dtype changes."""
    if isinstance(argument, list | tuple):
        return [to_torch(item, floats) for item in argument]
    if not isinstance(argument, np.ndarray | np.generic):
        return argument
    array = np.asarray(argument, order="C")
    if min(array.strides, default=0) < 0 or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    with warnings.catch_warnings():
        # Weights are read-only, and no operator here writes to an argument.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array)
    return tensor.to(getattr(torch, floats)) if tensor.is_floating_point() else tensor


def _call(name: str, arguments: Sequence[Any], dtype: torch.dtype | None = None) -> Any:
    try:
        namespace, packet, overload = name.split(".")
        function = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except (AttributeError, ValueError):
        advice = "define it with torch.library, or register it with reference="
        raise WgtorchError(f"torch has no operator {name!r} to compare with: {advice}") from None
    parameters = function._schema.arguments
    named = {}
    for position, parameter in enumerate(parameters):
        argument = arguments[position] if position < len(arguments) else None
        if parameter.name == "dtype":
            argument = dtype
        elif parameter.name in _PLACEMENT:
            argument = None
        elif parameter.name == "sorted":
            argument = True  # Any order is right for an unsorted topk, so pick the one with a name.
        if argument is None and parameter.has_default_value():
            argument = parameter.default_value
        named[parameter.name] = _conform(name, parameter, argument, arguments)
    positional = [named.pop(p.name) for p in parameters if not p.kwarg_only]
    return function(*positional, **named)


def _conform(name: str, parameter: Any, argument: Any, arguments: Sequence[Any]) -> Any:
    """Bring one argument from the file's conventions to the schema's."""
    kind = str(parameter.type)
    if isinstance(argument, torch.Tensor):
        narrow = parameter.name in _INDICES and argument.dtype == torch.int32
        return argument.long() if narrow else argument
    if isinstance(argument, list):
        if len(argument) == 1 and "Tensor" not in kind:
            argument = argument * (arguments[0].dim() - 2 if ".vec" in name else parameter.N or 1)
        return [float(item) for item in argument] if "float" in kind else argument
    if isinstance(argument, float) and "float" not in kind and "arange" not in name:
        return _single(argument)
    return float(argument) if type(argument) is int and "float" in kind else argument


def _single(number: float) -> float:
    """A scalar operand as float32 sees it, so that `x == 0.1` holds in float64 too."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))
