"""The third check: the program's calls against the module that they were exported from.

Both sides run in torch, so a failure here is the exporter's or the weights', never a kernel's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from wgtorch.exporter.fx.evaluation import working_copy
from wgtorch.exporter.fx.provenance import module_path
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.sources.capture import intermediates, is_graph
from wgtorch.ops import quantized
from wgtorch.precision.conversion import Conversion
from wgtorch.program.origin import Origin
from wgtorch.reference.evaluation import evaluate_call, without_autocast
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import Arguments
from wgtorch.verification.calling import SourceModel
from wgtorch.verification.report import Layer, Outcome
from wgtorch.verification.rounding import weight_rounding
from wgtorch.verification.rounding.replay import Replay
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
        # When one node became several calls, only the last of them holds its value.
        last = {
            c.source.nodes[-1]: p
            for p, c in enumerate(program.chain)
            if c.source and c.source.nodes
        }
        if digest := Origin.of(program).graph:
            self.same_names = self._captured.digest == digest
        else:
            self.same_names = not is_graph(module) or isinstance(module, ExportedProgram)
        last = last if self.same_names else {}
        self._nodes = {position: node for node, position in last.items()}
        self._wanted = set(last)
        self._scales = facts.scales if (facts := Conversion.of(program)) else {}
        self._stream = self._values()
        self._inputs, self._tolerance = inputs, tolerance
        self._results: dict[str, Any] = {}
        self._waiting: dict[str, Any] = {}
        self.matched: set[int] = set()
        """The values that the module's graph has too."""
        self.unmatched = 0
        """How many calls name a node that the module's graph does not have."""
        rounded = set(filter(flow.is_half, flow.constants))
        evaluate = partial(evaluate_call, program)
        self.replay = Replay("module", flow, inputs, evaluate, tolerance, rounded)

    @property
    def has_sources(self) -> bool:
        return bool(self._nodes)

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
        if (value := self._waiting.pop(node, None)) is None:
            self.unmatched += 1
            return {}
        program = self._flow.program
        tensors = value if isinstance(value, list | tuple) else [value]
        given = dict(zip(program.writes(program.chain[position]), tensors, strict=False))
        found = {}
        for index in self._flow.results(position):
            if isinstance(given.get(index), torch.Tensor):
                array = working_copy(given[index]).contiguous().numpy()
                if array.dtype.kind == "f" and node in self._scales:
                    array = np.asarray(np.ldexp(array, self._scales[node]))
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
        """The submodules whose work a call does: more than one if a norm was folded into it."""
        source = self._flow.program.chain[position].source
        nodes = source.nodes if source and self.has_sources else ()
        found = dict.fromkeys(self._layers[node] for node in nodes if node in self._layers)
        # A function such as relu is laid to the module that calls it, which is no layer.
        own = source.module if source else ""
        return tuple(x for x in found if x.path and not own.startswith(f"{x.path}."))

    @cached_property
    def _layers(self) -> dict[str, Layer]:
        layers = {}
        for node in self._captured.graph.nodes:
            if stack := node.meta.get("nn_module_stack"):
                path, kind = list(stack.values())[-1]
                name = getattr(kind, "__name__", kind).rpartition(".")[2]
                layers[node.name] = Layer(module_path(path), name)
        return layers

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
