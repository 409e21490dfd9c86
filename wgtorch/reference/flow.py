"""Facts about a program's data flow, for passes that walk its chain one call at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from wgtorch.ops.core.sizes import varies
from wgtorch.program.contents import numbers_in
from wgtorch.program.memory import lifetimes
from wgtorch.program.model import Program, Tensor
from wgtorch.program.sizing import Sizing, specialised

Array = NDArray[Any]


class Flow:
    """Who makes each tensor, who needs it, and when it can be let go."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs = [i for i in program.input_ids if isinstance(program.values[i], Tensor)]
        self.constants: dict[int, Array] = {
            index: entry.data
            for index, entry in enumerate(program.values)
            if isinstance(entry, Tensor) and entry.data is not None
        }
        tensors = (index for index, e in enumerate(program.values) if isinstance(e, Tensor))
        self.has_half = any(
            self.is_half(index) and index not in program.scales for index in tensors
        )
        self.fixed = set(self.constants)
        """The constants, and what is computed from them and the sizes alone."""
        self.sized: set[int] = set()
        """Those of `fixed` that change with the sizes. A fixed program has them as constants."""
        self.producers: dict[int, int] = {}
        self.readers: dict[int, list[int]] = defaultdict(list)
        for position, call in enumerate(program.chain):
            for index in program.reads(call):
                self.readers[index].append(position)
            self.producers.update(dict.fromkeys(program.writes(call), position))
            if self.fixed.issuperset(program.reads(call)):
                self.fixed.update(program.writes(call))
                numbers = (n for index in call.args for n in numbers_in(program.values[index]))
                if varies(*numbers) or not self.sized.isdisjoint(program.reads(call)):
                    self.sized.update(program.writes(call))
        self.expiring: dict[int, list[int]] = defaultdict(list)
        """For each position, the inputs and results that nothing needs after it."""
        for index, (_, last) in lifetimes(program).items():
            self.expiring[last].append(index)
        self._specialised: dict[tuple[int, ...], Flow] = {}

    def sizes_of(self, inputs: Sequence[Array]) -> dict[str, int]:
        """The value that these inputs give each of the program's sizes, if it has any."""
        if not self.program.sizes:
            return {}
        return Sizing(self.program.input_shapes).solve([array.shape for array in inputs])

    def at(self, inputs: Sequence[Array]) -> Flow:
        """The flow to walk with these inputs: every length is a number, and no index has moved."""
        if not (point := self.sizes_of(inputs)):
            return self
        if (key := tuple(point.values())) not in self._specialised:
            self._specialised[key] = Flow(specialised(self.program, point))
        return self._specialised[key]

    def start(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """The tensors that exist before the first call."""
        return {**self.constants, **dict(zip(self.inputs, inputs, strict=True))}

    def results(self, position: int) -> list[int]:
        """The results of a call that matter: those that are used, or else the first."""
        written = self.program.writes(self.program.chain[position])
        used = [i for i in written if self.readers[i] or i in self.program.output_ids]
        return used or list(written[:1])

    def is_float(self, index: int) -> bool:
        return self.program.tensor(index).dtype.startswith("float")

    def is_half(self, index: int) -> bool:
        return self.program.tensor(index).dtype == "float16"
