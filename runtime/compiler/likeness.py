"""Tells which dispatches differ only in where their tensors lie, as those of like layers do."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from wgtorch.ops.core.graph import Launch, Pointwise
from wgtorch.ops.core.value import Block, Value
from wgtorch.runtime.compiler.fusion import Group
from wgtorch.runtime.compiler.memory import Region


@dataclass(frozen=True)
class Likeness:
    """Groups of one `kind` get one shader from one kernel, and their `blocks` correspond."""

    kind: int
    blocks: list[Block]


class Likenesses:
    """Those of one program's groups."""

    def __init__(self, regions: Mapping[Block, Region], guarded: Collection[Block]) -> None:
        self._regions, self._guarded = regions, guarded
        self._kinds: dict[Hashable, int] = {}
        self._found: dict[Group, Likeness] = {}

    def __getitem__(self, group: Group) -> Likeness:
        if group not in self._found:
            blocks: dict[Block, int] = {}
            kind = self._kinds.setdefault(self._outline(group, blocks), len(self._kinds))
            self._found[group] = Likeness(kind, list(blocks))
        return self._found[group]

    def _outline(self, part: Any, blocks: dict[Block, int]) -> Hashable:
        """All that it holds, with blocks numbered as they are met."""
        if isinstance(part, Value):
            return self._outline(part.block, blocks), part.layout
        if isinstance(part, Block):
            if part in blocks:
                return blocks[part]
            blocks[part], region = len(blocks), self._regions.get(part)
            facts = part.shape, part.dtype, part.half, not part.recipe, part in self._guarded
            return facts, region and region.storage, part.home and self._outline(part.home, blocks)
        if isinstance(part, Launch | Pointwise):
            # A shader names its call only in the code of a fault.
            part = vars(part) | {"candidates": None, "call": part.fault and part.call}
        elif isinstance(part, Group):
            part = vars(part)
        if isinstance(part, Mapping):
            return tuple(part), self._outline(list(part.values()), blocks)
        if isinstance(part, list | tuple):
            return tuple([self._outline(each, blocks) for each in part])
        return repr(part)  # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
