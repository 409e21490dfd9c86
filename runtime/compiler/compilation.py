"""Compiles a Program to a Plan. Pure: it needs a description of the device, not the device."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core import size_text
from wgtorch.ops.core.graph import Kernel, Launch, Node
from wgtorch.ops.core.sizes import example, largest, varies
from wgtorch.ops.core.target import LOOP_BUDGET, Target
from wgtorch.ops.core.value import Block
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Program
from wgtorch.program.validation import validate
from wgtorch.runtime.compiler import fusion, memory, shader
from wgtorch.runtime.compiler.fusion import Group
from wgtorch.runtime.compiler.lowering import Lowered, lower
from wgtorch.runtime.compiler.memory import Region
from wgtorch.runtime.compiler.plan import Binding, Buffer, Dispatch, Observation, Plan, Port, Tier
from wgtorch.runtime.compiler.tiers import tiers_of

STATUS_BYTES = 16


def compile_program(
    program: Program,
    target: Target | None = None,
    *,
    fuse: bool = True,
    on_shader: Callable[[str], None] = lambda source: None,
) -> Plan:
    """Without `fuse`, every node is a dispatch of its own and every copy is made.

    `on_shader` gets each source as it is written, so that a driver can start on it meanwhile.
    """
    return Compilation(program, target or Target(), fuse=fuse, on_shader=on_shader).plan()


class Compilation:
    """Everything up to the choice of kernels, which changes no buffer and no other dispatch."""

    def __init__(
        self, program: Program, target: Target, *, fuse: bool, on_shader: Callable[[str], None]
    ) -> None:
        validate(program)
        self._program, self._target, self._on_shader = program, target, on_shader
        self._lowered = lowered = lower(program, target, fuse=fuse)
        inputs = [lowered.values[index].block for index in lowered.inputs]
        nodes = fusion.place(lowered.nodes, inputs) if fuse else lowered.nodes
        self._groups = fusion.group(nodes, target.storage_buffers, fuse=fuse)
        self._buffers, self._regions = memory.allocate(
            self._groups, inputs, lowered.outputs, target, self._describe
        )
        self._observations = _observations(program, lowered, self._groups, self._regions)
        self._calls = _covered_calls(program, self._groups, self._observations)
        self._shaders: dict[str, int] = {}
        self._faults: dict[str, int] = {}
        self._features: set[str] = set()
        self._written: list[list[tuple[Kernel | None, shader.Shader]]] = [[] for _ in self._groups]
        self._read_size = size_text.reader(program.sizes.values())
        self.tiers = tiers_of(program, target)

    def plan(self) -> Plan:
        program, lowered = self._program, self._lowered
        tiers = [
            Tier(limit, tuple(self.dispatch(n, tier=tier) for n in range(len(self._groups))))
            for tier, (limit, _) in enumerate(self.tiers)
        ]
        names = dict(zip(program.input_ids, program.input_names, strict=True))
        named = [(names[index], index, lowered.values[index].block) for index in lowered.inputs]
        named += zip(program.output_names, program.output_ids, lowered.outputs, strict=True)
        ports = [
            Port(name, block.shape, program.tensor(index).dtype, self._regions[block].buffer)
            for name, index, block in named
        ]
        status = [Buffer("status", STATUS_BYTES)] if self._faults else []
        return Plan(
            shaders=self.shaders,
            buffers=(*self._buffers, *status),
            dispatches=tiers[-1].dispatches,
            inputs=tuple(ports[: len(lowered.inputs)]),
            outputs=tuple(ports[len(lowered.inputs) :]),
            faults=tuple(self._faults),
            features=frozenset(self._features),
            sizes=tuple(program.sizes.values()),
            smaller=tuple(tiers[:-1]),
        )

    @property
    def shaders(self) -> tuple[str, ...]:
        """The sources that the dispatches made so far refer to."""
        return tuple(self._shaders)

    def dispatch(self, position: int, candidate: str | None = None, tier: int = -1) -> Dispatch:
        """One dispatch, on the named candidate or else the target's choice."""
        self._lowered.graph.expected = self.tiers[tier][1]
        group = self._groups[position]
        launch = group.launch
        key = self._key(launch) if launch else ""
        try:
            candidates = self._candidates(launch) if launch else {}
            choices = self._target.choices
            wanted = [candidate, choices.get(key), choices.get(launch.family) if launch else None]
            kernel = next((candidates[n] for n in [*wanted, *candidates] if n in candidates), None)
            written = self._write(position, kernel)
        except WgtorchError as error:
            where = describe_call(self._program, group.nodes[0].call)
            raise WgtorchError(f"{where}: {error}") from None
        return Dispatch(
            shader=self._shaders.setdefault(written.source, len(self._shaders)),
            bindings=tuple(self._binding(*binding) for binding in written.bindings),
            groups=written.groups,
            family=launch.family if launch else "pointwise",
            kernel=kernel.name if kernel else "pointwise",
            candidates=tuple(candidates),
            key=key,
            calls=self._calls[position],
            observations=tuple(self._observations[position]),
            flops=launch.flops if launch else 0,
            bytes=self._traffic(group),
            sizes=tuple(map(self._read_size, written.sizes)),
        )

    def _write(self, position: int, kernel: Kernel | None) -> shader.Shader:
        """Most kernels are the same in every tier."""
        for earlier, written in self._written[position]:
            if earlier == kernel:
                return written
        group = self._groups[position]
        written = shader.write(group, kernel, self._regions, self._target, self._fault_code)
        count, limit = len(written.bindings), self._target.storage_buffers
        require(count <= limit, f"needs {count} buffers at once, and this device binds {limit}")
        self._written[position].append((kernel, written))
        self._on_shader(written.source)
        self._features |= written.features
        return written

    def _candidates(self, launch: Launch) -> dict[str, Kernel]:
        """Only software adapters are known to cut loops short, so only they refuse long ones."""
        budget = LOOP_BUDGET if self._target.software else math.inf
        offered = launch.candidates() if callable(launch.candidates) else launch.candidates
        candidates = {kernel.name: kernel for kernel in offered if largest(kernel.trips) <= budget}
        trips = min(largest(kernel.trips) for kernel in offered)
        problem = f"its kernel loops {trips:,} times, and a software adapter is held to {budget:,}"
        require(candidates, problem)
        return candidates

    def _key(self, launch: Launch) -> str:
        def sides(shape: tuple[int, ...]) -> str:
            return "x".join("~" * varies(n) + str(self._lowered.graph.typical(n)) for n in shape)

        def signature(shape: tuple[int, ...], block: Block) -> str:
            region = self._regions.get(block)
            half = region is not None and region.storage == "float16"
            return sides(shape) + "h" * half

        inputs = [signature(value.shape, value.located().block) for value in launch.reads]
        return f"{launch.family} {' '.join(inputs)} -> {sides(launch.result.shape)}"

    def _binding(self, block: Block | None, writable: bool) -> Binding:
        if block is None:
            return Binding(len(self._buffers), 0, STATUS_BYTES, writable, "int32")
        region = self._regions[block]
        return Binding(region.buffer, region.offset, region.size, writable, region.storage)

    def _fault_code(self, node: Node) -> int:
        message = f"{describe_call(self._program, node.call)}: {node.fault}"
        return self._faults.setdefault(message, len(self._faults) + 1)

    def _traffic(self, group: Group) -> int:
        """The bytes that a dispatch must move, if it touches each element once."""
        total = 0
        for value in {*group.reads, *(block.whole for block in group.stored)}:
            half = self._regions[value.located().block].storage == "float16"
            total += min(value.size, value.block.size, key=example) * (2 if half else 4)
        return total

    def _describe(self, block: Block) -> str:
        for index, value in self._lowered.values.items():
            if value.block is block:
                return f"tensor {index} of shape {list(value.shape)}"
        for name, output in zip(self._program.output_names, self._lowered.outputs, strict=True):
            if output is block:
                return f"output '{name}' of shape {list(block.shape)}"
        for node in self._lowered.nodes:
            if node.result is block or any(value.block is block for value in node.reads):
                call = describe_call(self._program, node.call)
                return f"a tensor of shape {list(block.shape)} in {call}"
        return f"a tensor of shape {list(block.shape)}"


def _observations(
    program: Program, lowered: Lowered, groups: list[Group], regions: dict[Block, Region]
) -> list[list[Observation]]:
    """For each dispatch, the program's values that it completes."""
    blocks = [value.block for value in lowered.values.values()] + lowered.outputs
    after = fusion.completion(groups, blocks)
    values = {index: value for index, value in lowered.values.items() if value.block in after}
    computed = {index for call in program.chain for index in program.writes(call)}
    for index, output in zip(program.output_ids, lowered.outputs, strict=True):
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
