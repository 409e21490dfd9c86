"""The faults that a Plan can report, and the code that stands for each in its status word."""

from __future__ import annotations

from collections import defaultdict

from wgtorch.ops.core.graph import Node
from wgtorch.ops.core.value import Block
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.arrangement import Arrangement
from wgtorch.runtime.compiler.fusion import Group
from wgtorch.runtime.compiler.lowering import Schedule

_OVERFLOW = (
    "float16 overflows, as it ends at 65504{}. Convert the fp32 program again with this input "
    "among the samples (--calibration), or keep this layer in float32 (--keep-float32)"
)


class Faults:
    """The first `overflows` codes are those of float16 stores.

    A code in a shader's text would keep like layers from sharing it. So a dispatch binds as many
    words of the status buffer as its last such code, and its shader asks for that length.
    """

    def __init__(self, program: Program, arrangement: Arrangement) -> None:
        self._program = program
        self.messages: list[str] = []
        self._codes: dict[tuple[str, ...], int] = {}
        self._words: dict[Group, int] = {}
        for schedule, own in zip(arrangement.lowered.schedules, arrangement.own, strict=True):
            makers = _makers(schedule)
            for group in (*arrangement.held, *own):
                if messages := [self._overflow(group, b, makers[b]) for b in group.narrowed]:
                    self._words[group] = self._last_code(*messages)
        self.overflows = len(self.messages)

    @property
    def buffer_bytes(self) -> int:
        return -(-max(self.overflows, 1) // 4) * 16

    def binding_bytes(self, group: Group) -> int:
        return 4 * self._words.get(group, 1)

    def code(self, node: Node) -> int:
        return self._last_code(f"{describe_call(self._program, node.call)}: {node.fault}")

    def _last_code(self, *messages: str) -> int:
        if messages not in self._codes:
            self.messages += messages
            self._codes[messages] = len(self.messages)
        return self._codes[messages]

    def _overflow(self, group: Group, block: Block, makers: list[int]) -> str:
        """A fused dispatch stores its last call's result, but the layer is mostly its first."""
        calls = makers or [node.call for node in group.nodes if node.result is block]
        first = group.nodes[0].call
        fused = f", in one dispatch with {describe_call(self._program, first)}"
        names = " or ".join(describe_call(self._program, call) for call in calls[:3])
        return f"{names}: {_OVERFLOW.format(fused * (bool(group.launch) and first not in calls))}"


def _makers(schedule: Schedule) -> dict[Block, list[int]]:
    """The calls whose result lies in each block. Q, K and V share one, and a view makes none."""
    program, values, makers = schedule.program, schedule.values, defaultdict(list)
    for position, call in enumerate(program.chain):
        read, written = (
            {values[index].block for index in indices if index in values}
            for indices in (program.reads(call), program.writes(call))
        )
        for block in written - read:
            makers[block].append(position)
    return makers
