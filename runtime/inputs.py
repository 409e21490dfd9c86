"""Matches what a caller passes with a program's inputs, and says exactly what does not fit."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.value import FLOATS
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.origin import Origin
from wgtorch.program.sizing import Sizing
from wgtorch.runtime.compiler.plan import StatePort, Storage
from wgtorch.runtime.compiler.weights import narrow

TOKENIZER_NOTES = ("offset_mapping", "special_tokens_mask", "overflow_to_sample_mapping")
"""What a tokenizer returns for its caller, and no model reads."""
TOKENIZER_DEFAULTS = {"attention_mask": (1, "padding"), "token_type_ids": (0, "a second segment")}
"""The value that means the same as giving no such input, and what any other value marks."""


class Expected(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...


class InputPort(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


def input_ports(program: Program | Model) -> list[InputPort]:
    return [InputPort(name, each.shape, each.dtype) for name, each in program.inputs.items()]


def storage_of(dtype: str) -> Storage:
    """How an input or output of this dtype is held on the GPU."""
    return "float32" if dtype in FLOATS else "int32"


def check_inputs(
    ports: Sequence[Expected], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[NDArray[Any]]:
    """One contiguous float32 or int32 array for each port, from positional and named arguments."""
    given = match_inputs(ports, args, kwargs)
    return [as_array(port, argument) for port, argument in zip(ports, given, strict=True)]


def inputs_of_call(
    program: Program, ports: Sequence[Expected], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sequence[Any]:
    """As `match_inputs`, and also from one dict by name, or from all that a tokenizer returns."""
    only = args[0] if len(args) == 1 else None
    if only is not None and type(only) is not np.ndarray and isinstance(only, Mapping):
        twice = ", ".join(f"'{name}'" for name in kwargs if name in only)
        require(not twice, f"{twice} was given both in the dict and by name")
        args, kwargs = (), {**only, **kwargs}
    if kwargs and "input_ids" in (names := {port.name for port in ports}):
        kwargs = {k: v for k, v in kwargs.items() if k in names or not _is_spare(program, k, v)}
    return match_inputs(ports, args, kwargs)


def _is_spare(program: Program, name: str, argument: Any) -> bool:
    """Whether a tokenizer's entry that the program does not take can be ignored."""
    if name not in TOKENIZER_DEFAULTS:
        return name in TOKENIZER_NOTES
    require_usual(name, argument)
    # BERT's default is zeros, but GPT-2 adds an embedding for zeros and none by default.
    if name == "token_type_ids" and name in Origin.of(program).parameters:
        problem = f"'{name}' is ignored: the model takes it, but was exported without it"
        warnings.warn(problem, stacklevel=2)
    return True


def require_usual(name: str, argument: Any) -> None:
    """Of one of the `TOKENIZER_DEFAULTS` that a program does not take."""
    usual, meaning = TOKENIZER_DEFAULTS[name]
    array = as_numbers(argument, f"'{name}'")
    require(
        array.dtype.kind in "iu" and (array == usual).all(),
        f"there is no input named '{name}', and only integers that are all {usual} can be "
        f"ignored: others mark {meaning}, which changes the answer. Export the model with it.",
    )


def match_inputs(
    ports: Sequence[Expected], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sequence[Any]:
    if len(args) == len(ports) and not kwargs:
        return args
    names = [port.name for port in ports]
    takes = ", ".join(f"{port.name} {list(port.shape)} {port.dtype}" for port in ports) or "nothing"
    count = len(args) + len(kwargs)
    require(len(args) <= len(ports), f"expected {len(ports)} inputs ({takes}), got {count}")
    given = dict(zip(names, args, strict=False))
    for name in kwargs:
        require(name in names, f"there is no input named '{name}': the program takes {takes}")
        require(name not in given, f"input '{name}' was given both by position and by name")
    given |= kwargs
    missing = ", ".join(f"'{name}'" for name in names if name not in given)
    require(not missing, f"expected {len(ports)} inputs ({takes}), got {count}: {missing} missing")
    return [given[name] for name in names]


def check_state(ports: Sequence[StatePort], state: Mapping[str, Any]) -> list[NDArray[Any]]:
    """One array for each port, as it is stored."""
    require(isinstance(state, Mapping), "a state must be a dict, as runner.state() gives")
    names = [port.name for port in ports]
    for name in state:
        require(name in names, f"the program keeps no state named {name!r}")
    arrays = []
    for port in ports:
        require(port.name in state, f"the state lacks '{port.name}'")
        wide = as_array(port, state[port.name], what=f"state '{port.name}'")
        with np.errstate(over="ignore"):
            arrays.append(wide.astype(port.storage, copy=False))
        fits = np.array_equal(np.isinf(arrays[-1]), np.isinf(wide))
        require(fits, f"state '{port.name}' is stored as float16, and holds values beyond it")
    return arrays


def sizes_of_inputs(program: Program | Model, inputs: Sequence[Any]) -> dict[str, int]:
    """The value that these inputs give each of the program's sizes, if it has any."""
    if not program.sizes:
        return {}
    shapes = program.input_shapes
    require(len(inputs) == len(shapes), f"expected {len(shapes)} inputs, got {len(inputs)}")
    if isinstance(program, Model):  # Its programs may give one name different ranges.
        return {
            name: int(length)
            for shape, array in zip(shapes.values(), inputs, strict=True)
            for axis, length in zip(shape, np.shape(array), strict=False)
            if (name := repr(axis)) in program.sizes
        }
    return Sizing(shapes).solve([np.shape(each) for each in inputs])


def argument_name(first: str, paths: Iterable[str]) -> str:
    """An argument's name, from that of its first input and the paths of the tensors inside it."""
    return min((first.removesuffix(path) for path in paths), key=len, default=first)


def as_numbers(argument: Any, what: str) -> NDArray[Any]:
    try:
        array = np.asarray(argument)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WgtorchError(f"{what} is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        kind = array.dtype if array.ndim else type(argument).__name__
        hint = ". Data on the GPU goes to `submit`, as a GpuTensor" * ("gpu" in str(kind).lower())
        raise WgtorchError(f"{what} must hold numbers, not {kind}{hint}")
    return array


def as_array(
    port: Expected, argument: Any, *, keep_half: bool = False, what: str = ""
) -> NDArray[Any]:
    what = what or f"input '{port.name}'"
    array = as_numbers(argument, what)
    check_shape(port, array.shape, what)
    if port.dtype in FLOATS:
        if array.dtype == np.uint8:
            raise WgtorchError(
                f"{what} must be {port.dtype}, not uint8. If these are pixels, scale and "
                "normalise them as the model expects; otherwise use astype('float32')."
            )
    elif array.dtype.kind == "f":
        raise WgtorchError(f"{what} must be {port.dtype}, not {array.dtype}")
    elif not np.can_cast(array.dtype, port.dtype):
        fits = np.array_equal(array.astype(port.dtype), array)
        require(fits, f"{what} holds values outside the range of {port.dtype}")
    half = keep_half and array.dtype == np.float16
    return narrow(array, "float16" if half else storage_of(port.dtype), what)


def check_shape(port: Expected, shape: Sequence[int], what: str = "") -> None:
    got, wanted = list(shape), list(port.shape)
    if got == wanted:
        return
    batched = [1, *got] if len(got) + 1 == len(wanted) else got
    hints = []
    if len(batched) == 4 and batched != wanted == [batched[axis] for axis in (0, 3, 1, 2)]:
        order = (0, 3, 1, 2) if batched is got else (2, 0, 1)
        hints.append(f" It looks channels-last (NHWC): use x.transpose{order}.")
    if batched is not got and (hints or batched == wanted):
        hints.append(" The batch dimension is missing: use x[None].")
    if len(got) == len(wanted) > 1 and got[1:] == wanted[1:]:
        hints.append(" The batch size is fixed when a program is exported.")
    what = what or f"input '{port.name}'"
    raise WgtorchError(f"{what} must have shape {wanted}, not {got}.{''.join(hints)}")


def result_dtype(dtype: str) -> str:
    """float16 results come back as float32: numpy takes longer to convert than models to run."""
    return "float32" if dtype == "float16" else dtype
