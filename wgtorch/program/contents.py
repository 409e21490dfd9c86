"""What a program holds: the values and calls of the file format, as immutable data."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from numpy.typing import NDArray

from wgtorch.ops import quantized
from wgtorch.ops.core.calibration import Calibration
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import symbols_of

VERSIONS = ("1", "2", "3")
"""A program is written in the first that can hold it."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A row-major tensor. A constant has `data`, of this dtype and of a shape that is fixed."""

    shape: tuple[int, ...]
    dtype: str
    data: NDArray[Any] | None = field(default=None, repr=False)
    pool: int | None = None

    @staticmethod
    def constant(data: NDArray[Any]) -> Tensor:
        """It takes the array as it is, and makes it read-only."""
        data.flags.writeable = False
        return Tensor(data.shape, data.dtype.name, data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Scalar:
    """A number, size, boolean or string. Infinities and NaN are held as such."""

    value: bool | int | float | str


@dataclass(frozen=True)
class List:
    items: tuple[bool | int | float, ...]


@dataclass(frozen=True)
class TensorList:
    """Indices of tensors. An index list of `aten.index.Tensor` may also point at nulls."""

    items: tuple[int, ...]


@dataclass(frozen=True)
class Null:
    """An omitted optional argument."""


Entry = Tensor | Scalar | List | TensorList | Null


def numbers_in(entry: Entry) -> tuple[object, ...]:
    """Whatever in an entry may be a size."""
    match entry:
        case Tensor(numbers) | List(numbers):
            return numbers
        case Scalar(value):
            return (value,)
    return ()


def with_items(values: Sequence[Entry], index: int) -> tuple[int, ...]:
    """An index, after those of its items if it is a tensorlist's."""
    entry = values[index]
    return (*entry.items, index) if isinstance(entry, TensorList) else (index,)


def renumbered(entry: Entry, moved: Mapping[int, int]) -> Entry:
    if isinstance(entry, TensorList):
        return TensorList(tuple(moved[item] for item in entry.items))
    return entry


@dataclass(frozen=True)
class Source:
    """Where a call came from.

    `nodes` are the exported-graph nodes that it stands for, in graph order: the last one's
    value is the call's result. `line` is the user's `file:line`.
    """

    module: str = ""
    nodes: tuple[str, ...] = ()
    line: str = ""


@dataclass(frozen=True)
class Call:
    """An operator applied to entries of `Program.values`. The last argument is the result."""

    name: str
    args: tuple[int, ...]
    source: Source | None = None
    calibration: Calibration | None = None


@dataclass(frozen=True)
class State:
    """A tensor that lasts from run to run. Each field but the name is an index of the values.

    A run finds it as `read`, and leaves `write` in its place. Before the first run it is the
    constant `initial`, broadcast to its shape.
    """

    name: str
    read: int
    write: int
    initial: int


@dataclass(frozen=True, eq=False, repr=False)
class Contents:
    """A chain of ATen-level calls over a table of values.

    `input_names` and `output_names` run parallel to the ids. `pools` maps a pool's id to its
    size in bytes. `structure` describes the module's result, and `metadata` holds optional JSON
    facts such as image preprocessing and labels; docs/reference/format.md has both. `held_ids` are
    inputs that tend to stay the same for many runs, so work on them alone need not be repeated.
    """

    chain: tuple[Call, ...]
    values: tuple[Entry, ...]
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    pools: Mapping[int, int] = field(default_factory=dict)
    structure: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    state: tuple[State, ...] = ()
    held_ids: tuple[int, ...] = ()

    @property
    def given_ids(self) -> tuple[int, ...]:
        """What a run starts with, besides constants: its inputs, then its state."""
        return (*self.input_ids, *(each.read for each in self.state))

    @property
    def kept_ids(self) -> tuple[int, ...]:
        """What must outlast the chain: the outputs, and the new and initial state."""
        return (*self.output_ids, *(i for each in self.state for i in (each.write, each.initial)))

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The tensors that a caller gives, by name. A scalar input keeps its stored value."""
        return self._named(self.input_names, self.input_ids)

    @property
    def outputs(self) -> dict[str, Tensor]:
        return self._named(self.output_names, self.output_ids)

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the tensor inputs, by name."""
        return {name: tensor.shape for name, tensor in self.inputs.items()}

    @functools.cached_property
    def sizes(self) -> Mapping[str, Symbol]:
        """The lengths that vary from run to run, by name. Each has `min`, `max` and `example`."""
        lengths = (length for shape in self.input_shapes.values() for length in shape)
        return {symbol.name: symbol for symbol in symbols_of(*lengths)}

    @property
    def is_quantized(self) -> bool:
        return any(call.name in quantized.NAMES for call in self.chain)

    @property
    def scales(self) -> set[int]:
        """Indices of the scales of quantised weights, which are float16 in either precision."""
        calls = (call for call in self.chain if call.name in quantized.NAMES)
        return {call.args[1 + (call.name != quantized.EMBEDDING)] for call in calls}

    def tensor(self, index: int) -> Tensor:
        """The entry at `index`, which the caller knows to be a tensor."""
        entry = self.values[index]
        assert isinstance(entry, Tensor)
        return entry

    def reads(self, call: Call) -> tuple[int, ...]:
        """Indices of the tensors that a call reads, those in tensorlists included."""
        return self._tensors(call.args[:-1])

    def writes(self, call: Call) -> tuple[int, ...]:
        """Indices of the tensors that a call defines."""
        return self._tensors(call.args[-1:])

    def in_half(self, indices: Sequence[int]) -> bool:
        """Whether there are floats among these tensors, and all are float16."""
        dtypes = {self.tensor(index).dtype for index in indices}
        return {dtype for dtype in dtypes if dtype.startswith("float")} == {"float16"}

    def arguments(self, call: Call, tensors: Mapping[int, Any]) -> list[Any]:
        """A call's arguments as Python values, each tensor replaced by `tensors[its index]`."""
        return [self._argument(index, tensors) for index in call.args[:-1]]

    def _named(self, names: Sequence[str], ids: Sequence[int]) -> dict[str, Tensor]:
        entries = zip(names, (self.values[index] for index in ids), strict=False)
        return {name: entry for name, entry in entries if isinstance(entry, Tensor)}

    def _argument(self, index: int, tensors: Mapping[int, Any]) -> Any:
        match self.values[index]:
            case Tensor():
                return tensors[index]
            case TensorList(items):
                return [self._argument(item, tensors) for item in items]
            case List(items):
                return list(items)
            case Scalar(value):
                return value
        return None

    def _tensors(self, arguments: Sequence[int]) -> tuple[int, ...]:
        found: list[int] = []
        for index in arguments:
            if isinstance(entry := self.values[index], Tensor):
                found.append(index)
            elif isinstance(entry, TensorList):
                found += [item for item in entry.items if isinstance(self.values[item], Tensor)]
        return tuple(found)


AnyProgram = TypeVar("AnyProgram", bound=Contents)
