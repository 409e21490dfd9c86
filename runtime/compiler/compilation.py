"""Compiles a Program to a Plan. Pure: it needs a description of the device, not the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core import size_text
from wgtorch.ops.core.graph import Kernel, Launch
from wgtorch.ops.core.sizes import example, largest, varies
from wgtorch.ops.core.target import LOOP_BUDGET, Target
from wgtorch.ops.core.value import Block
from wgtorch.program.messages import describe_call, describe_value
from wgtorch.program.model import Program
from wgtorch.program.validation import validate
from wgtorch.runtime.compiler import memory, shader, templates
from wgtorch.runtime.compiler.arrangement import arrange
from wgtorch.runtime.compiler.attribution import work_of
from wgtorch.runtime.compiler.faults import Faults
from wgtorch.runtime.compiler.fusion import Group
from wgtorch.runtime.compiler.likeness import Likenesses
from wgtorch.runtime.compiler.plan import (
    Binding,
    Buffer,
    Dispatch,
    Plan,
    Port,
    StatePort,
    Tier,
)
from wgtorch.runtime.compiler.shader_reuse import Blanks, usual
from wgtorch.runtime.compiler.tiers import load_of, single_step, tiers_of

_Written = tuple[Kernel | None, list[Block], shader.Shader]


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
        single = single_step(program)
        self._arrangement = arranged = arrange(program, target, [single] * bool(single), fuse=fuse)
        self._lowered = arranged.lowered
        self._buffers, self._regions = memory.allocate(program, arranged, target, self._describe)
        self._shaders: dict[str, int] = {}
        self._faults = Faults(program, arranged)
        self._features: set[str] = set()
        self._likenesses = Likenesses(self._regions, arranged.guarded)
        self._written: dict[Hashable, list[_Written]] = defaultdict(list)
        self._traffics: dict[int, int] = {}
        self._render = templates.Renderer()
        self._read_size = size_text.reader(program.sizes.values())
        self.tiers = tiers_of(program, target)
        general, *special = (
            work_of(schedule, arranged.held + own, self._regions)
            for schedule, own in zip(self._lowered.schedules, arranged.own, strict=True)
        )
        self._work = [*special, *[general] * (len(self.tiers) - len(special))]

    def plan(self) -> Plan:
        program, lowered = self._program, self._lowered
        tiers = [
            Tier(limit, tuple(self.dispatch(n, tier=tier) for n in range(len(self._work[tier]))))
            for tier, (limit, _) in enumerate(self.tiers)
        ]

        def port(name: str, index: int, block: Block) -> Port:
            return Port(name, block.shape, program.tensor(index).dtype, self._regions[block].buffer)

        names = dict(zip(program.input_ids, program.input_names, strict=True))
        outputs = lowered.schedules[0].outputs
        status = [Buffer("status", self._faults.buffer_bytes)] if self._faults.messages else []
        return Plan(
            shaders=self.shaders,
            buffers=(*self._buffers, *status),
            dispatches=tiers[-1].dispatches,
            inputs=tuple(port(names[i], i, block) for i, block in lowered.inputs.items()),
            outputs=tuple(map(port, program.output_names, program.output_ids, outputs)),
            faults=tuple(self._faults.messages),
            features=frozenset(self._features),
            sizes=tuple(program.sizes.values()),
            smaller=tuple(tiers[:-1]),
            load=tuple(symbol.name for symbol in load_of(program)),
            state=tuple(
                StatePort(**vars(port(s.name, s.read, block)), storage=self._regions[block].storage)
                for s, block in zip(program.state, lowered.state, strict=True)
            ),
            held=len(self._arrangement.held),
            overflows=self._faults.overflows,
        )

    def shared(self, plan: Plan) -> Plan:
        """This compilation's `plan` with few, short shaders: see `sharing`. It has one tier."""
        self._lowered.graph.expected = self.tiers[-1][1]
        shaders: dict[str, int] = {}
        dispatches = []
        for (group, *_), own in zip(self._work[-1], plan.dispatches, strict=True):
            kernel = usual(self._candidates(group.launch), own.kernel) if group.launch else None
            written = self._shader(group, kernel, blanks := Blanks())
            general = replace(
                own,
                shader=shaders.setdefault(written.source, len(shaders)),
                bindings=tuple(self._binding(group, *each) for each in written.bindings),
                groups=written.groups,
                sizes=blanks.filled(written.sizes, plan.sizes),
            )
            dispatches.append(general)
        return replace(plan, shaders=tuple(shaders), dispatches=tuple(dispatches), smaller=())

    @property
    def shaders(self) -> tuple[str, ...]:
        """The sources that the dispatches made so far refer to."""
        return tuple(self._shaders)

    def dispatch(self, position: int, candidate: str | None = None, tier: int = -1) -> Dispatch:
        """One dispatch, on the named candidate or else the target's choice."""
        self._lowered.graph.expected = self.tiers[tier][1]
        group, calls, observations = self._work[tier][position]
        launch = group.launch
        key = self._key(launch) if launch else ""
        try:
            candidates = self._candidates(launch) if launch else {}
            choices = self._target.choices
            wanted = [candidate, choices.get(key), choices.get(launch.family) if launch else None]
            kernel = next((candidates[n] for n in [*wanted, *candidates] if n in candidates), None)
            written = self._write(group, kernel)
        except WgtorchError as error:
            where = describe_call(self._program, group.nodes[0].call)
            raise WgtorchError(f"{where}: {error}") from None
        return Dispatch(
            shader=self._shaders.setdefault(written.source, len(self._shaders)),
            bindings=tuple(self._binding(group, *each) for each in written.bindings),
            groups=written.groups,
            family=launch.family if launch else "pointwise",
            kernel=kernel.name if kernel else "pointwise",
            candidates=tuple(candidates),
            key=key,
            calls=calls,
            observations=observations,
            flops=launch.flops if launch else 0,
            bytes=self._traffic(group),
            sizes=tuple(map(self._read_size, written.sizes)),
        )

    def _write(self, group: Group, kernel: Kernel | None) -> shader.Shader:
        """Most kernels are the same in every layer, and in every tier."""
        own = self._likenesses[group]
        # A user's own constants need not be comparable, nor tell themselves apart.
        key = (own.kind, repr(kernel)) if not kernel or templates.is_ours(kernel) else group
        for earlier, blocks, written in self._written[key]:
            if earlier == kernel:
                twins: dict[Block | None, Block] = dict(zip(blocks, own.blocks, strict=True))
                bindings = [(block and twins[block], writes) for block, writes in written.bindings]
                return replace(written, bindings=bindings)
        written = self._shader(group, kernel)
        count, limit = len(written.bindings), self._target.storage_buffers
        require(count <= limit, f"needs {count} buffers at once, and this device binds {limit}")
        self._written[key].append((kernel, own.blocks, written))
        self._on_shader(written.source)
        self._features |= written.features
        return written

    def _shader(
        self, group: Group, kernel: Kernel | None, blanks: Blanks | None = None
    ) -> shader.Shader:
        settings = self._regions, self._target, self._faults.code, self._arrangement.guarded
        return shader.write(group, kernel, *settings, self._render, blanks)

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

    def _binding(self, group: Group, block: Block | None, writable: bool) -> Binding:
        if block is None:
            return Binding(
                len(self._buffers), 0, self._faults.binding_bytes(group), writable, "int32"
            )
        region = self._regions[block]
        return Binding(region.buffer, region.offset, region.size, writable, region.storage)

    def _traffic(self, group: Group) -> int:
        """The bytes that a dispatch must move, if it touches each element once."""
        if (kind := self._likenesses[group].kind) in self._traffics:
            return self._traffics[kind]
        total = 0
        for value in {*group.reads, *(block.whole for block in group.stored)}:
            half = self._regions[value.located().block].storage == "float16"
            total += min(value.size, value.block.size, key=example) * (2 if half else 4)
        return self._traffics.setdefault(kind, total)

    def _describe(self, block: Block) -> str:
        schedule = self._lowered.schedules[0]
        for each, own in zip(self._program.state, self._lowered.state, strict=True):
            if own is block:
                return f"state '{each.name}' of shape {list(block.shape)}"
        for index, value in schedule.values.items():
            if value.block is block:
                return f"{describe_value(self._program, index)}, of shape {list(value.shape)},"
        for name, output in zip(self._program.output_names, schedule.outputs, strict=True):
            if output is block:
                return f"output '{name}' of shape {list(block.shape)}"
        for node in (*self._lowered.held, *schedule.nodes):
            if node.result is block or any(value.block is block for value in node.reads):
                call = describe_call(self._program, node.call)
                return f"a tensor of shape {list(block.shape)} in {call}"
        return f"a tensor of shape {list(block.shape)}"
