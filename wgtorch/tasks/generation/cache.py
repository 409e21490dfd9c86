"""What the GPU remembers of one sequence, and how much of it the next prompt can reuse."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from wgtorch.program.capacity import SNAPSHOTS, Extent
from wgtorch.program.generation import RopeSwitch
from wgtorch.program.steps import Row

_CHECKPOINT = SNAPSHOTS - 1


@dataclass(frozen=True)
class Memory:
    """A model's kinds of state. `ring` is its shortest, which holds a window and a `chunk`."""

    chunk: int
    switch: RopeSwitch | None = None
    ring: int = 0
    recurrent: bool = False

    @staticmethod
    def of(kinds: Collection[Extent], chunk: int, switch: RopeSwitch | None) -> Memory:
        ring = min((kind.ring for kind in kinds if kind.ring), default=0)
        return Memory(chunk, switch, ring, any(kind.recurrent for kind in kinds))

    def is_long(self, length: int) -> bool:
        """Whether a text of this length is rotated by LongRoPE's other factors."""
        return self.switch is not None and length > self.switch.length


class Slot:
    """`tokens` are those whose steps have ended well, and `past` also counts steps in flight.

    A cache that appends can be rewound to anywhere, and a ring by up to a chunk. A recurrent state
    cannot be, so each step leaves its own in the next of a few snapshots, which outlast the steps
    that ran ahead. One more is the checkpoint, from before the part that a later prompt may change.
    """

    def __init__(self, number: int, memory: Memory) -> None:
        self.tokens: list[int] = []
        self.past, self.long = 0, False
        self._number, self._memory = number, memory
        self._written = 0
        """The furthest that any step has gone since the rings were last begun afresh."""
        self._snapshots: dict[int, int] = {}
        """How many tokens each has read."""
        self._due: dict[int, int] = {}
        """The same, once the steps in flight have ended."""
        self._latest: int | None = None

    def reusable(self, prompt: Sequence[int]) -> int:
        """The last token is always run, since its logits are not kept."""
        memory = self._memory
        if memory.is_long(len(prompt)) != self.long:  # The keys were rotated by the other factors.
            return 0
        count = min(len(self.tokens), len(prompt) - 1)
        if self.tokens[:count] != prompt[:count]:
            count = next(n for n in range(count) if not self.tokens[n] == prompt[n])  # noqa: SIM201
        if memory.recurrent:
            count = max((n for n in self._snapshots.values() if n <= count), default=0)
        overwritten = 0 < memory.ring < self._written and self._written - count > memory.chunk
        return 0 if overwritten else count

    def begin(self, prompt: Sequence[int]) -> int:
        """Keep only what the prompt reuses, and return how much that is."""
        count = self.reusable(prompt)
        self._snapshots = {at: n for at, n in self._snapshots.items() if n <= count}
        self.tokens, self.past = list(prompt[:count]), count
        self.long, self._written = self._memory.is_long(len(prompt)), self._written * bool(count)
        self._latest = next((at for at, n in self._snapshots.items() if n == count), None)
        return count

    @property
    def must_reread(self) -> bool:
        """Whether the next token crosses a RoPE switch at which the model starts again."""
        switch = self._memory.switch
        return bool(switch and switch.rereads and not self.long and self.past >= switch.length)

    def take(self, count: int, checkpoint: int | None = None) -> Row:
        """The row that reads the next `count` tokens. It keeps a `checkpoint` if it ends there."""
        past, source, target = self.past, -1, -1
        self._written = max(self._written, past + count)
        if self._memory.recurrent:
            first, latest = self._number * SNAPSHOTS, self._latest
            turn = 0 if latest in (None, _CHECKPOINT) else ((latest or 0) + 1) % _CHECKPOINT
            self._latest = _CHECKPOINT if past + count == checkpoint else turn
            self._snapshots.pop(self._latest, None)
            self._due[self._latest] = past + count
            source, target = -1 if latest is None else first + latest, first + self._latest
        self.past += count
        return Row(self._number, past, count, source, target)

    def confirm(self, row: Row, text: Sequence[int]) -> None:
        """A row of this text has ended well. One that ran past the text's end is of no use."""
        if (end := row.past + row.count) <= len(text):
            self.tokens += text[len(self.tokens) : end]
            # A later step may be overwriting its snapshot, and may never be confirmed.
            if self._due.get(row.target % SNAPSHOTS) == end:
                self._snapshots[row.target % SNAPSHOTS] = end
