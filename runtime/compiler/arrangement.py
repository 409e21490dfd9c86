"""Puts a program's nodes into dispatches, and settles which state is written in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from wgtorch.ops.core.graph import Pointwise
from wgtorch.ops.core.sizes import Point
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.value import Block, Value
from wgtorch.program import steps
from wgtorch.program.model import Program
from wgtorch.runtime.compiler import fusion
from wgtorch.runtime.compiler.fusion import RESTORE, Group
from wgtorch.runtime.compiler.lowering import Lowered, Schedule, lower
from wgtorch.runtime.compiler.merging import merged


@dataclass(frozen=True)
class Arrangement:
    """A run is the `held` dispatches, then the `own` of one of the lowered schedules.

    A `guarded` block is written only while the run has had no fault, so that a run which fails
    leaves the state as it was. What is written before a store that may overflow is undone instead.
    """

    lowered: Lowered
    held: list[Group]
    own: list[list[Group]]
    guarded: frozenset[Block]

    @property
    def timeline(self) -> list[Group]:
        return [*self.held, *itertools.chain(*self.own)]

    @property
    def held_results(self) -> list[Block]:
        """What the held dispatches leave for the others, and so for later runs."""
        made = {block.whole.located().block for group in self.held for block in group.stored}
        read = (v.located().block for group in itertools.chain(*self.own) for v in group.reads)
        return [block for block in dict.fromkeys(read) if block in made]


def arrange(
    program: Program, target: Target, points: Sequence[Point], *, fuse: bool
) -> Arrangement:
    """Tries every state in place, and then again without those for which that was unsafe."""
    in_place = set(range(len(program.state)) if fuse else ())
    # A generator forgets what a step has written if the step fails.
    undone = steps.KEY not in program.metadata
    while True:
        lowered = lower(program, target, fuse=fuse, points=points, in_place=in_place)
        arrangement = _grouped(lowered, target, fuse=fuse)
        pairs = zip(lowered.schedules, arrangement.own, strict=True)
        if not (unsafe := {n for pair in pairs for n in _unsafe_in_place(*pair, undone)}):
            break
        in_place -= unsafe
    if not undone:
        return arrangement
    return replace(arrangement, own=[_undoable(own, lowered, target) for own in arrangement.own])


def _grouped(lowered: Lowered, target: Target, *, fuse: bool) -> Arrangement:
    inputs = list(lowered.inputs.values())
    nodes = [*lowered.held, *(node for each in lowered.schedules for node in each.nodes)]
    for node in nodes:  # A kernel that takes every binding has none left to report an overflow.
        if node.result.half and not Group([node], [node.result]).fits(target.storage_buffers, ()):
            node.result.half = False
    phases = [fusion.place(lowered.held, inputs) if fuse else lowered.held]
    newest = max((node.result.serial for node in lowered.held), default=-1)
    for each in lowered.schedules:
        earlier = (v.block for node in each.nodes for v in node.reads if v.block.serial <= newest)
        phases += [fusion.place(each.nodes, [*inputs, *earlier]) if fuse else each.nodes]
        phases += [each.commits]
    faults = any(node.fault for node in itertools.chain(*phases))
    halves = any(node.result.whole.located().block.half for node in itertools.chain(*phases))
    guarded = frozenset(lowered.state if faults or halves else ())
    groups = fusion.group(phases, target.storage_buffers, guarded, fuse=fuse)
    held, *rest = merged(groups, target, lowered.state, guarded) if fuse else groups
    own = [work + commits for work, commits in zip(rest[::2], rest[1::2], strict=True)]
    faults |= any(group.narrowed for group in itertools.chain(held, *own))
    return Arrangement(lowered, held, own, guarded if faults else frozenset())


def _undoable(groups: list[Group], lowered: Lowered, target: Target) -> list[Group]:
    """Saves what a run overwrites before its last possible overflow, to put back after a fault.

    Nearly every float16 dispatch can overflow. Giving up writes in place for that would copy a
    whole KV cache in each run, and this copies only the rows that change.
    """
    last = max((at for at, group in enumerate(groups) if group.narrowed), default=-1)
    written = (block.whole.located() for group in groups[: last + 1] for block in group.stored)

    def copy(name: str, source: Value, result: Block) -> Group:
        return Group([Pointwise(name, "a", [source], result, -1)], [result])

    saves, restores = [], []
    for place in (place for place in written if place.block in lowered.state):
        saved = Block(place.shape, place.dtype, half=place.block.half)
        saves.append(copy("copy", place, saved))
        restores.append(copy(RESTORE, saved.whole, Block(place.shape, place.dtype, home=place)))
    saves, restores = merged([saves, restores], target, lowered.state, lowered.state)
    return [*saves, *groups, *restores]


def _unsafe_in_place(schedule: Schedule, groups: list[Group], undone: bool) -> Iterator[int]:
    """The states that are overwritten while an older version is in use, or a fault may follow."""
    chains = {number: chain for number, chain in schedule.versions.items() if len(chain) > 1}
    versions = {block: (number, n) for number in chains for n, block in enumerate(chains[number])}
    for number, chain in chains.items():
        result = schedule.values[schedule.program.state[number].write]
        if result.block is not chain[-1] or not result.is_whole:
            yield number
    written: dict[int, int] = {}
    for group in groups if chains else ():
        writes = [found for block in group.stored if (found := _version(block, versions))]
        values = group.reads
        if launch := group.launch:  # It reads each element before it replaces it.
            for name in launch.updated:
                values.remove(launch.inputs[name])
        reads = [found for value in values if (found := _version(value.block, versions))]
        for number, n in writes:
            written[number] = max(n, written.get(number, 0))
        yield from (number for number, n in (*reads, *writes) if n < written.get(number, 0))
        if undone and any(node.fault for node in group.nodes):
            yield from written


def _version(block: Block, versions: Mapping[Block, tuple[int, int]]) -> tuple[int, int] | None:
    while block not in versions and block.home is not None:
        block = block.home.block
    return versions.get(block)
