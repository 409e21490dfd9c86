"""The third check: the program's calls against the module that they were exported from.

Both sides run in torch, so a failure here is the exporter's or the weights', never a kernel's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from wgtorch.exporter.fx.evaluation import working_copy
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.sources.capture import intermediates, is_graph
from wgtorch.ops import quantized
from wgtorch.precision.conversion import Conversion
from wgtorch.program.origin import Origin
from wgtorch.reference.evaluation import evaluate_call, without_autocast
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import Arguments
from wgtorch.verification.calling import SourceModel
from wgtorch.verification.checks.counterparts import Counterparts, layer_of
from wgtorch.verification.rounding import weight_rounding
from wgtorch.verification.rounding.replay import Replay
from wgtorch.verification.rows import Layer, Outcome
from wgtorch.verification.tolerance import Tolerance


class ModuleCheck:
    """Steps through the module's graph just as far as the walk along the chain needs."""

    def __init__(
        self,
        flow: Flow,
        original: SourceModel,
        arguments: Arguments,
        inputs: Sequence[Array],
        state: Sequence[Array],
        tolerance: Tolerance,
    ) -> None:
        program, module = flow.program, original.module
        self._flow, self._original, self._arguments = flow, original, arguments
        self._state = state
        if digest := Origin.of(program).graph:
            # A module traced with sizes that vary has a digest too, which any change alters.
            retraced = original.has_sizes and not is_graph(module)
            self.same_names = self._captured.digest == digest or (
                retraced and self._counterparts.are_many
            )
        else:
            self.same_names = not is_graph(module) or isinstance(module, ExportedProgram)
        self._recorded = [
            call.source.nodes if call.source and self.same_names else () for call in program.chain
        ]
        self._nodes: dict[int, str] = {}
        """The module's node whose value each call's result is."""
        self.unmatched: set[int] = set()
        """The positions of the calls that have no counterpart in the module's graph."""
        # When one node became several calls, only the last of them holds its value.
        for name, position in {n[-1]: p for p, n in enumerate(self._recorded) if n}.items():
            if found := self._counterparts.of([name]):
                self._nodes[position] = found[0].name
            else:
                self.unmatched.update(self._parts(position))
        self._wanted = set(self._nodes.values())
        self._scales = facts.scales if (facts := Conversion.of(program)) else {}
        self._stream = self._values()
        self._inputs, self._tolerance = inputs, tolerance
        self._results: dict[str, Any] = {}
        self._waiting: dict[str, Any] = {}
        self.matched: set[int] = set()
        """The values that the module's graph has too."""
        rounded = set(filter(flow.is_half, flow.constants))
        evaluate = partial(evaluate_call, program)
        self.replay = Replay("module", flow, inputs, evaluate, tolerance, rounded)

    @property
    def has_sources(self) -> bool:
        return any(self._recorded)

    @without_autocast()
    def advance(self, position: int) -> dict[int, Array]:
        """The module's own values for the results of the next call, where it has them."""
        self.replay.advance(position)
        if (node := self._nodes.get(position)) is None:
            return {}
        if node not in self._waiting:
            for name, value in self._stream:
                if name in self._wanted:
                    self._waiting[name] = value
                if name == node:
                    break
        value, program = self._waiting.pop(node), self._flow.program
        exponent = self._scales.get(self._recorded[position][-1])
        tensors = value if isinstance(value, list | tuple) else [value]
        given = dict(zip(program.writes(program.chain[position]), tensors, strict=False))
        found = {}
        for index in self._flow.results(position):
            if isinstance(given.get(index), torch.Tensor):
                array = working_copy(given[index]).contiguous().numpy()
                if array.dtype.kind == "f" and exponent:
                    array = np.asarray(np.ldexp(array, exponent))
                found[index] = array
        self.matched.update(found)
        return found

    def judge(self, index: int, expected: Array) -> Outcome:
        actual = self.replay.values[index]
        if actual.shape != expected.shape:
            shapes = f"{list(actual.shape)}, and the module's is {list(expected.shape)}"
            return Outcome.failure("module", f"its shape is {shapes}")
        segment, chain = self.replay.segment(index), self._flow.program.chain
        rounded = any(chain[position].name in quantized.NAMES for position in segment.positions)
        if rounded and self._flow.is_float(index):
            factor = self._tolerance.factor
            return weight_rounding.judge(self._flow, segment, actual, expected, factor)
        return self.replay.judge(index, actual, expected)

    @without_autocast()
    def blame(self, index: int, outcome: Outcome) -> tuple[int, Outcome]:
        """The call that a result's difference starts at, and what the module does otherwise there.

        A call with no counterpart cannot be compared, so its error shows only in a later one.
        """
        position = self._flow.producers[index]
        if outcome.ok:
            return position, outcome
        segment, counterparts = self.replay.segment(index), self._counterparts
        for at in segment.positions:
            if at in self.unmatched and (names := self._recorded[at]):
                others = counterparts.describe(counterparts.lacking(names))
                reason = (
                    "it has no counterpart in the module"
                    + f", which has {others} there" * bool(others)
                )
                shown = "" if at == position else f"that shows in call {position}, where "
                return at, replace(outcome, calls=(), reason=f"{reason}: {shown}{outcome.reason}")
        names = tuple(n for at in segment.positions or [position] for n in self._recorded[at])
        held = [array for i, array in segment.leaves.items() if i in self._flow.constants]
        if lacking := counterparts.lacking(names):
            hint = f"The program lacks a step of the module: {counterparts.describe(lacking)}"
        elif changed := counterparts.changed_constants(names, held):
            hint = f"Its constants may be stale: they come from {counterparts.describe(changed)}"
        else:
            return position, outcome
        return position, outcome.because(f"{outcome.reason}. {hint}")

    def judge_quantized_output(self, index: int, actual: Array, expected: Array) -> Outcome:
        arguments = self._flow, self._inputs, index, actual, expected, self._tolerance.factor
        return weight_rounding.judge_output(*arguments)

    def outputs(self) -> list[Array]:
        return self._original.outputs(self._arguments, self._state)

    @without_autocast()
    def traced_output(self, number: int) -> Array | None:
        """An output as the module's graph computes it, if the program took that very value.

        No rounding lies between the two then, so any difference is a step that the program lacks.
        """
        program = self._flow.program
        if program.output_ids[number] not in self.matched:
            return None
        deque(self._stream, maxlen=0)
        value = self._results.get(self._original.results(self._captured)[number].name)
        return None if value is None else working_copy(value).numpy()

    def layers(self, position: int) -> tuple[Layer, ...]:
        """The submodules whose work a call does: more than one if a norm was folded into it.

        For a call with no counterpart, they include what the module has in its place.
        """
        source, names = self._flow.program.chain[position].source, self._recorded[position]
        if not (source and names):
            return ()
        nodes = self._counterparts.of(names)
        nodes += self._counterparts.lacking(names) if position in self.unmatched else []
        found = dict.fromkeys(filter(None, map(layer_of, nodes)))
        # A function such as relu is laid to the module that calls it, which is no layer.
        return tuple(x for x in found if x.path and not source.module.startswith(f"{x.path}."))

    def _parts(self, position: int) -> Iterator[int]:
        """A call, and those before it that the same node became."""
        chain = self._flow.program.chain
        source = chain[position].source
        yield position
        while source and position and chain[position - 1].source == replace(source, nodes=()):
            yield (position := position - 1)

    @cached_property
    def _counterparts(self) -> Counterparts:
        return Counterparts(self._flow.program, self._captured)

    @cached_property
    def _captured(self) -> Capture:
        return self._original.graph(self._arguments, self._state)

    def _values(self) -> Iterator[tuple[str, Any]]:
        graph = self._captured
        results = (*graph.outputs.values(), *(each.write for each in graph.state.values()))
        outputs = {node.name for node in results}
        for name, value in intermediates(graph, ()):
            if name in outputs:
                self._results[name] = value
            yield name, value
