"""What a call should give: the ATen operator of the same name, run by eager torch.

Nothing here comes from `wgtorch.ops`, so a kernel and its reference cannot share a mistake.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError

_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
_INDICES = {"index", "indices", "target"}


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
    # Nearest resizing only moves elements, but picks them by arithmetic in the tensor's dtype.
    floats = "float64" if precise else "float32"
    working = "float32" if "upsample_nearest" in name else floats
    if result_dtype is not None and "float" in result_dtype:
        result_dtype = working
    dtype = getattr(torch, result_dtype) if result_dtype else None
    tensors = [_to_torch(argument, working) for argument in arguments]
    with torch.no_grad():
        if name in _OUTSIDE_ATEN:
            results = _OUTSIDE_ATEN[name](*tensors)
        else:
            results = _call(name, tensors, dtype)
    results = list(results) if isinstance(results, list | tuple) else [results]
    # A file may write 2.0 as 2, and the declared dtype is then all that shows the promotion.
    if dtype is not None and results:
        results[0] = results[0].to(dtype)
    return [
        np.asarray(result.numpy(), floats if result.is_floating_point() else None, order="C")
        for result in results
    ]


def _to_torch(argument: Any, floats: str) -> Any:
    if isinstance(argument, list | tuple):
        return [_to_torch(item, floats) for item in argument]
    if not isinstance(argument, np.ndarray | np.generic):
        return argument
    array = np.asarray(argument, floats if argument.dtype.kind == "f" else None, order="C")
    if min(array.strides, default=0) < 0:
        array = array.copy()
    with warnings.catch_warnings():
        # Weights are read-only, and no operator here writes to an argument.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _call(name: str, arguments: Sequence[Any], dtype: torch.dtype | None = None) -> Any:
    try:
        namespace, packet, overload = name.split(".")
        function = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except (AttributeError, ValueError):
        raise WgtorchError(f"torch has no operator {name!r} to compare with") from None
    parameters = function._schema.arguments
    named = {}
    for position, parameter in enumerate(parameters):
        argument = arguments[position] if position < len(arguments) else None
        if parameter.name == "dtype":
            argument = dtype
        elif parameter.name in _PLACEMENT:
            argument = None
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


def _convolution_with_clamp(*arguments: Any) -> torch.Tensor:
    result: torch.Tensor = _call("aten.convolution.default", arguments[:9])
    bounds = [None if bound is None else _single(bound) for bound in arguments[9:]]
    return result.clamp(*bounds) if any(bound is not None for bound in bounds) else result


def _rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return torch.rms_norm(x, x.shape[-1:], weight, eps)


def _rotary(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
    turn = torch.complex(cos, sin).unsqueeze(-2)
    pairs = (torch.complex(x[..., ::2], x[..., 1::2]) for x in (q, k))
    return [torch.view_as_real(pair * turn).flatten(-2) for pair in pairs]


def _identity(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x


_OUTSIDE_ATEN: dict[str, Callable[..., Any]] = {
    "et_vk.conv_with_clamp.default": _convolution_with_clamp,
    "et_vk.prepack.default": _identity,
    "et_vk.rms_norm.default": _rms_norm,
    "et_vk.apply_rotary_emb.default": _rotary,
    "dim_order_ops._clone_dim_order.default": _identity,
    "dim_order_ops._to_dim_order_copy.default": _identity,
    "dim_order_ops._empty_dim_order.default": lambda size, *_: torch.zeros(size),
    # Any contents are right. Zeros keep a report the same from run to run.
    "aten.empty.memory_format": lambda size, *_: torch.zeros(size),
    "aten.empty_strided.default": lambda size, *_: torch.zeros(size),
}
