"""Finds a host for pointwise work that no epilogue could take, and so spares its dispatch."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable
from dataclasses import replace

from wgtorch.ops.core.sizes import largest
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.value import Block, Value
from wgtorch.runtime.compiler.fusion import Group, seen_through

CHEAP = frozenset({"add", "sub", "mul", "neg", "relu", "clamp", "batch_norm", "rotate"})
"""A kernel has many loads, and each gets its own copy of the code."""
STEPS_FOR_A_STORE = 32
"""Storing an element and loading it again takes about as long as this many cheap steps."""
STEPS_FOR_A_DISPATCH = 2**14
"""And a core could do this many in the time that starting a dispatch takes."""


def merged(
    phases: list[list[Group]], target: Target, state: Collection[Block], guarded: Collection[Block]
) -> list[list[Group]]:
    reads = collections.Counter(v.block for each in itertools.chain(*phases) for v in each.reads)

    def fits(group: Group) -> bool:
        return group.fits(target.storage_buffers, guarded)

    def is_movable(group: Group) -> bool:
        """A state may be overwritten before a later dispatch could read it."""
        alone = len(group.stored) == 1 and not group.stored[0].home and reads[group.stored[0]] == 1
        sound = not any(node.fault for node in group.steps)
        return not group.launch and alone and sound and _memory(group.reads).isdisjoint(state)

    def into_loads(groups: list[Group]) -> list[Group]:
        feeders = {each.stored[0]: each for each in groups if each.reads and is_movable(each)}
        for host in groups:
            if not (launch := host.launch):
                continue
            for name, times in launch.rereads.items():
                feeder = feeders.get(launch.inputs[name].block)
                if not feeder or not (launch.loads_once or {s.name for s in feeder.steps} <= CHEAP):
                    continue
                if _repays(feeder, launch.inputs[name], times, target):
                    fed = {**host.feeders, name: feeder}
                    host.feeders = fed if fits(replace(host, feeders=fed)) else host.feeders
        moved = {feeder for host in groups for feeder in host.feeders.values()}
        return [each for each in groups if each not in moved]

    def side_by_side(groups: list[Group]) -> list[Group]:
        kept: list[Group] = []
        for group in groups:
            if kept and _are_independent(kept[-1], group):
                both = Group(kept[-1].nodes + group.nodes, kept[-1].stored + group.stored)
                if fits(both):
                    kept[-1] = both
                    continue
            kept.append(group)
        return kept

    return [side_by_side(into_loads(groups)) for groups in phases]


def _repays(feeder: Group, view: Value, times: int, target: Target) -> bool:
    """Each element is computed again whenever it is loaded."""
    deepest = max(len(seen_through(view, each).layout) for each in feeder.reads)
    surplus = (largest(times) * len(feeder.nodes) - STEPS_FOR_A_STORE) * largest(view.size)
    once = view.is_rearrangement and view.size
    return bool(once and deepest <= 2 and surplus <= STEPS_FOR_A_DISPATCH * target.cores)


def _are_independent(first: Group, second: Group) -> bool:
    """Whether both are pointwise over one shape, and could run in either order."""
    faults = any(node.fault for node in (*first.nodes, *second.nodes))
    if first.launch or second.launch or first.shape != second.shape or faults:
        return False
    ours, theirs = (_memory(block.whole for block in each.stored) for each in (first, second))
    return ours.isdisjoint(_memory(second.reads) | theirs) and theirs.isdisjoint(
        _memory(first.reads)
    )


def _memory(values: Iterable[Value]) -> set[Block]:
    return {value.located().block for value in values}
