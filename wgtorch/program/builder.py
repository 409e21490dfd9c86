"""Writing a program call by call, with shapes inferred."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.registry import TensorType
from wgtorch.ops.core.sizes import Size
from wgtorch.ops.core.value import FLOATS
from wgtorch.program.contents import State
from wgtorch.program.inference import check_type, infer, interchangeable, with_defaults
from wgtorch.program.memory import plan_memory
from wgtorch.program.messages import brief, located
from wgtorch.program.model import (
    Call,
    Entry,
    List,
    Null,
    Program,
    Scalar,
    Source,
    Tensor,
    TensorList,
)
from wgtorch.program.table import Table
from wgtorch.program.validation import validate


@dataclass(frozen=True)
class Ref:
    """A tensor of a program under construction. `index` is its place in `Program.values`."""

    index: int
    shape: tuple[int, ...]
    dtype: str
    builder: Builder = field(repr=False)


class Builder:
    """Builds a `Program` from ATen-level calls.

    Examples:
        >>> builder = Builder()
        >>> x = builder.input("x", (2, 3))
        >>> weight = builder.constant(np.ones((3, 4), np.float32))
        >>> program = builder.build({"y": builder.call("aten.mm.default", x, weight)})
    """

    def __init__(self) -> None:
        self._table = Table()
        self._chain: list[Call] = []
        self._inputs: dict[str, int] = {}
        self._state: dict[int, State] = {}

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike = "float32") -> Ref:
        """Declare the next input of the program, and return a `Ref` to pass to `call`."""
        with located(f"input {brief(name)}"):
            require(name not in self._inputs, "the name is taken")
            require(isinstance(shape, Iterable), f"{brief(shape)} is not a shape")
            ref = self._tensor(Tensor(tuple(_plain(list(shape))), _dtype_name(dtype)))
        self._inputs[name] = ref.index
        return ref

    def constant(self, array: ArrayLike) -> Ref:
        """A weight. Equal arrays are stored once. The array is copied unless it is read-only."""
        data = np.asarray(array)
        with located("constant"):
            check_type(data.shape, data.dtype.name)
        data = np.array(data, data.dtype.name, order="C", copy=data.flags.writeable or None)
        return self._tensor(Tensor.constant(data))

    def state(self, name: str, initial: ArrayLike, shape: Sequence[int] | None = None) -> Ref:
        """A tensor that lasts between runs, as a run finds it. `initial` broadcasts to `shape`."""
        first = self.constant(initial)
        with located(f"state {brief(name)}"):
            read = self._tensor(Tensor(first.shape if shape is None else (*shape,), first.dtype))
        self._state[read.index] = State(name, read.index, read.index, first.index)
        return read

    def update(self, state: Ref, value: Ref) -> None:
        """Have the next run find `value` as this state. Calls in this run still see the old one."""
        require(self._own(state).index in self._state, "only what state() returns can be updated")
        self._state[state.index] = replace(self._state[state.index], write=self._own(value).index)

    def call(
        self, name: str, *args: Any, source: Source | None = None, dtype: DTypeLike | None = None
    ) -> Any:
        """Apply an operator, and return its result: a `Ref`, or a tuple of them for several.

        Arguments are in ATen schema order: Refs, numbers, strings, None, and lists of numbers or
        of Refs. Those left off take their defaults. `dtype` declares the first result's dtype,
        and is what a cast casts to. Otherwise floats take the widest float among the arguments.
        """
        with located(name):
            declared = None if dtype is None else _dtype_name(dtype)
            arguments = _plain(args)
            inferred = infer(name, self._types(arguments), declared)
            listed = isinstance(inferred, list)
            types = inferred if isinstance(inferred, list) else [inferred]
            results = [self._tensor(tensor) for tensor in _results(types, arguments, declared)]
            indices = [self._argument(a) for a in with_defaults(name, arguments)]
        ids = tuple(ref.index for ref in results)
        result = self._table.add(TensorList(ids)) if listed else ids[0]
        self._chain.append(Call(name, (*indices, result), source))
        return tuple(results) if listed else results[0]

    def build(
        self,
        outputs: Ref | Sequence[Ref] | Mapping[str, Ref],
        *,
        structure: Any = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Program:
        """The validated program, with a memory plan. The builder can go on afterwards."""
        if not isinstance(outputs, Mapping):
            refs = outputs if isinstance(outputs, Sequence) else [outputs]
            outputs = {f"output{position}": ref for position, ref in enumerate(refs)}
        program = Program(
            chain=tuple(self._chain),
            values=tuple(self._table.entries),
            input_ids=tuple(self._inputs.values()),
            output_ids=tuple(self._own(ref).index for ref in outputs.values()),
            input_names=tuple(self._inputs),
            output_names=tuple(outputs),
            structure=copy.deepcopy(structure),
            metadata=copy.deepcopy(dict(metadata or {})),
            state=tuple(self._state.values()),
        )
        program = plan_memory(program)
        validate(program)
        return program

    def _tensor(self, tensor: Tensor) -> Ref:
        check_type(tensor.shape, tensor.dtype)
        return Ref(self._table.add(tensor), tensor.shape, tensor.dtype, self)

    def _own(self, ref: object) -> Ref:
        if not isinstance(ref, Ref):
            hint = "a tensor comes from input(), constant() or call()"
            raise WgtorchError(f"a program cannot hold {type(ref).__name__} here: {hint}")
        require(ref.builder is self, "a tensor belongs to another Builder")
        return ref

    def _types(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._types(item) for item in argument]
        if isinstance(argument, int | float | Size | str | None):
            return argument
        return TensorType(self._own(argument).shape, argument.dtype)

    def _argument(self, argument: Any) -> int:
        entry: Entry
        if argument is None:
            entry = Null()
        elif isinstance(argument, int | float | Size | str):
            entry = Scalar(argument)
        elif not isinstance(argument, list | tuple):
            return self._own(argument).index
        elif all(isinstance(item, int | float | Size) for item in argument):
            entry = List(tuple(argument))
        else:
            items = (self._argument(item if item is None else self._own(item)) for item in argument)
            entry = TensorList(tuple(items))
        return self._table.add(entry)


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    return argument.item() if isinstance(argument, np.generic) else argument


def _dtype_name(dtype: Any) -> str:
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        return str(dtype)  # check_type refuses it, and lists the dtypes.


def _results(types: Sequence[TensorType], arguments: list[Any], first: str | None) -> list[Tensor]:
    flat = [item for a in arguments for item in (a if isinstance(a, list) else [a])]
    floats = [item.dtype for item in flat if isinstance(item, Ref) and item.dtype in FLOATS]
    widest = max(floats, key=FLOATS.index, default="float32")
    dtypes = [widest if result.dtype in FLOATS else result.dtype for result in types]
    if first is not None and dtypes:
        require(interchangeable(first, dtypes[0]), f"the result is {dtypes[0]}, not {first}")
        dtypes[0] = first
    return [Tensor(tuple(t.shape), dtype) for t, dtype in zip(types, dtypes, strict=True)]
