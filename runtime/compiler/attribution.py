"""Ties each dispatch back to the program: the calls that it does, and the values that it ends."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from wgtorch.ops.core.value import Block
from wgtorch.program.model import Program
from wgtorch.runtime.compiler import fusion
from wgtorch.runtime.compiler.fusion import Group
from wgtorch.runtime.compiler.lowering import Schedule
from wgtorch.runtime.compiler.memory import Region
from wgtorch.runtime.compiler.plan import Observation


class Work(NamedTuple):
    group: Group
    calls: tuple[int, ...]
    observations: tuple[Observation, ...]


def work_of(schedule: Schedule, groups: list[Group], regions: dict[Block, Region]) -> list[Work]:
    observations = _observations(schedule, groups, regions)
    calls = _covered_calls(schedule.program, groups, observations)
    return list(map(Work, groups, calls, map(tuple, observations)))


def _observations(
    schedule: Schedule, groups: list[Group], regions: dict[Block, Region]
) -> list[list[Observation]]:
    """For each dispatch, the program's values that it completes."""
    program = schedule.program
    blocks = [value.block for value in schedule.values.values()] + schedule.outputs
    after = fusion.completion(groups, blocks)
    values = {index: value for index, value in schedule.values.items() if value.block in after}
    computed = {index for call in program.chain for index in program.writes(call)}
    for index, output in zip(program.output_ids, schedule.outputs, strict=True):
        if index in computed and output in after:
            values.setdefault(index, output.whole)
    observations: list[list[Observation]] = [[] for _ in groups]
    for index, value in values.items():
        located = value.located()
        region = regions[located.block]
        *levels, last = located.layout
        start = region.offset // np.dtype(region.storage).itemsize
        layout = (*levels, dataclasses.replace(last, offset=last.offset + start))
        observation = Observation(index, region.buffer, region.storage, layout)
        observations[after[value.block]].append(observation)
    return observations


def _covered_calls(
    program: Program, groups: list[Group], observations: list[list[Observation]]
) -> list[tuple[int, ...]]:
    """A call with no node of its own (a view, a folded pad) goes with its result or its reader."""
    doers: dict[int, set[int]] = defaultdict(set)
    for position, group in enumerate(groups):
        for node in group.nodes:
            doers[node.call].add(position)
    seen_after = {seen.value: at for at, listed in enumerate(observations) for seen in listed}
    first_reader: dict[int, int] = {}
    calls: list[list[int]] = [[] for _ in groups]
    for position in reversed(range(len(program.chain))):
        call = program.chain[position]
        results = program.writes(call)
        dispatches = doers[position] | {seen_after[i] for i in results if i in seen_after}
        dispatches = dispatches or {first_reader[i] for i in results if i in first_reader}
        for dispatch in dispatches:
            calls[dispatch].append(position)
        for index in program.reads(call) if dispatches else ():
            first_reader[index] = min(*dispatches, first_reader.get(index, len(groups)))
    return [tuple(reversed(positions)) for positions in calls]
