"""A Model: several programs that make up one task, and the tensors that pass between them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from wgtorch.errors import require
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Point, largest, smallest
from wgtorch.program import limits
from wgtorch.program.messages import brief, located
from wgtorch.program.model import Program, Tensor
from wgtorch.program.saving import save
from wgtorch.program.sizing import chosen_sizes
from wgtorch.program.validation import check_metadata, validate
from wgtorch.program.writer import write_model

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A task and the named programs that it needs. It is immutable.

    A tensor is named `program.tensor`. The programs run in their order. The model's inputs are
    those that no connection fills, and its outputs are those that no connection reads.

    Args:
        programs: By name, in the order in which they run.
        connections: For an input, the output or input of an earlier program that fills it, as in
            `{"head.features": "backbone.output"}`.
        metadata: JSON facts about the whole, as a Program has them: its task, labels and so on.
    """

    programs: Mapping[str, Program]
    connections: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            require(isinstance(given, Mapping), f"a Model's {name} must be a dict")
            object.__setattr__(self, name, dict(given))
        require(self.programs, "a Model needs at least one program")
        limits.check_limit(len(self.programs), limits.PROGRAMS, "the number of programs")
        check_metadata(self.metadata)
        earlier: dict[str, Tensor] = {}
        unused = dict(self.connections)
        for name, program in self.programs.items():
            named = isinstance(name, str) and _NAME.fullmatch(name)
            require(named, f"a program's name is letters, digits and _, not {brief(name)}")
            with located(f"program '{name}'"):
                validate(program)
            inputs = _qualified(name, program.inputs)
            for port in inputs.keys() & unused.keys():
                _check_connection(port, inputs[port], unused.pop(port), earlier)
            earlier |= inputs | _qualified(name, program.outputs)
        known = ", ".join(self._ports(lambda program: program.inputs))
        require(not unused, f"connections: there is no input {brief([*unused][:1])}: only {known}")

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The tensors that a caller gives, by name."""
        every = self._ports(lambda program: program.inputs)
        return {name: port for name, port in every.items() if name not in self.connections}

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that a run returns, by name."""
        every, read = self._ports(lambda program: program.outputs), {*self.connections.values()}
        return {name: port for name, port in every.items() if name not in read}

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.outputs)

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.inputs.items()}

    @property
    def sizes(self) -> Mapping[str, Symbol]:
        """The lengths that vary, by name. Each is as the first program that has it declares it."""
        sizes: dict[str, Symbol] = {}
        for program in self.programs.values():
            sizes |= {name: size for name, size in program.sizes.items() if name not in sizes}
        return sizes

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the programs, with equal weights stored once. Returns the path of the JSON file."""
        return save(
            lambda weights: write_model(self.programs, self.connections, self.metadata, weights),
            path,
        )

    def specialise(self, /, **sizes: int) -> Model:
        """The model with fixed shapes. A size that is not given takes the example's value."""
        point = chosen_sizes(self, sizes)
        return self.map(lambda _, each: each.specialise(**sizes_for(each, point)))

    def map(self, change: Callable[[str, Program], Program]) -> Model:
        """The model with `change(name, program)` in place of each program."""
        changed = {}
        for name, program in self.programs.items():
            with located(f"program '{name}'"):
                changed[name] = change(name, program)
        return replace(self, programs=changed)

    def follow(
        self, inputs: Sequence[_T], run: Callable[[str, list[_T]], Sequence[_T]]
    ) -> list[_T]:
        """The outputs, where `run(name, inputs)` gives those of one program."""
        tensors = dict(zip(self.inputs, inputs, strict=True))
        for name in self.programs:
            given = [tensors[port] for port in self.inputs if port.startswith(f"{name}.")]
            self.step(name, given, tensors, lambda *own, name=name: run(name, list(own)))
        return [tensors[port] for port in self.outputs]

    def step(
        self,
        name: str,
        given: Sequence[_T],
        tensors: dict[str, _T],
        run: Callable[..., Sequence[_T]],
    ) -> list[_T]:
        """One program's outputs, given its inputs that no connection fills.

        `tensors` has what the connections read, and gains this program's inputs and outputs.
        """
        program = self.programs[name]
        ports = _qualified(name, program.inputs)
        tensors |= zip((port for port in ports if port not in self.connections), given, strict=True)
        tensors |= {port: tensors[self.connections.get(port, port)] for port in ports}
        with located(f"program '{name}'"):
            results = list(run(*(tensors[port] for port in ports)))
        tensors |= zip(_qualified(name, program.outputs), results, strict=True)
        return results

    def _ports(self, side: Callable[[Program], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        ports: dict[str, Tensor] = {}
        for name, program in self.programs.items():
            ports |= _qualified(name, side(program))
        return ports

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.inputs), ", ".join(self.outputs)
        return f"<Model of {', '.join(self.programs)}: ({inputs}) -> ({outputs})>"


Whole = TypeVar("Whole", Program, Model)


def programs_of(whole: Program | Model) -> Mapping[str, Program]:
    """A lone program has an empty name."""
    return whole.programs if isinstance(whole, Model) else {"": whole}


def sizes_for(program: Program, sizes: Point) -> dict[str, int]:
    """Those of a model's sizes that one of its programs has."""
    return {name: value for name, value in sizes.items() if name in program.sizes}


def _qualified(program: str, ports: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{program}.{name}": tensor for name, tensor in ports.items()}


def _check_connection(name: str, port: Tensor, source: Any, earlier: Mapping[str, Tensor]) -> None:
    require(
        isinstance(source, str) and source in earlier,
        f"connections: '{name}' cannot come from {brief(source)}. The programs before it have: "
        f"{', '.join(earlier) or 'nothing'}",
    )
    given = earlier[source]
    floats = port.dtype.startswith("float") and given.dtype.startswith("float")
    meet = len(port.shape) == len(given.shape) and all(
        smallest(a) <= largest(b) and smallest(b) <= largest(a)
        for a, b in zip(port.shape, given.shape, strict=True)
    )
    require(
        meet and (floats or port.dtype == given.dtype),
        f"connections: '{name}' is {port.dtype} {list(port.shape)}, "
        f"but '{source}' is {given.dtype} {list(given.shape)}",
    )
