"""How much state a generator needs for a context and a batch, which are chosen at load."""

from __future__ import annotations

from dataclasses import dataclass, replace

from wgtorch.ops.cache import WRITE_CACHE
from wgtorch.program.contents import AnyProgram, Contents, Scalar
from wgtorch.program.memory import plan_memory

RECURRENT = "recurrence."
"""How the names of recurrent states begin."""
SNAPSHOTS = 5
"""The copies of a recurrent state that each sequence has. `Slot` says what for."""


@dataclass(frozen=True)
class Extent:
    """A state's kind: recurrent, a ring of so many positions, or else a cache that appends."""

    recurrent: bool = False
    ring: int = 0

    def entries(self, context: int, slots: int) -> int:
        """The length of its first axis."""
        return slots * (SNAPSHOTS if self.recurrent else min(context, self.ring or context))


def extents(program: Contents) -> dict[str, Extent]:
    """Of the states that can be resized, by name."""
    rings = {
        index: ring.value
        for call in program.chain
        if call.name == WRITE_CACHE and isinstance(ring := program.values[call.args[1]], Scalar)
        for index in call.args[2:-1:2]
    }
    return {
        each.name: Extent(ring=int(rings[each.read])) if each.read in rings else Extent(True)
        for each in program.state
        if each.read in rings or each.name.startswith(RECURRENT)
    }


def with_room(program: AnyProgram, context: int, slots: int = 1) -> AnyProgram:
    """The program with state for so many sequences, each of `context` tokens."""
    kinds, values = extents(program), list(program.values)
    reads = {each.name: each.read for each in program.state}
    lengths = {reads[name]: kind.entries(context, slots) for name, kind in kinds.items()}
    for call in program.chain:
        # Whatever else a call makes of a state has an axis of tokens, which varies.
        later = {program.tensor(i).shape: lengths[i] for i in program.reads(call) if i in lengths}
        for index in program.writes(call) if later else ():
            if (length := later.get(program.tensor(index).shape)) is not None:
                lengths[index] = length
    for index, length in lengths.items():
        tensor = program.tensor(index)
        values[index] = replace(tensor, shape=(length, *tensor.shape[1:]))
    return plan_memory(replace(program, values=tuple(values))) if lengths else program
