"""The third check: the program's calls against the module that they were exported from.

Both sides run in torch, so a failure here is the exporter's or the weights', never a kernel's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from wgtorch.exporter.capture import capture, intermediates, is_graph
from wgtorch.exporter.evaluation import working_copy
from wgtorch.precision.conversion import Conversion
from wgtorch.program.origin import Origin
from wgtorch.reference.evaluation import evaluate_call
from wgtorch.reference.flow import Array, Flow
from wgtorch.verification.calling import copied, method_of, module_outputs
from wgtorch.verification.replay import Replay
from wgtorch.verification.report import Outcome
from wgtorch.verification.tolerance import Tolerance


class ModuleCheck:
    """Steps through the module's graph just as far as the walk along the chain needs."""

    def __init__(
        self,
        flow: Flow,
        module: Any,
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        inputs: Sequence[Array],
        tolerance: Tolerance,
    ) -> None:
        program = flow.program
        self._flow, self._module, self._arguments = flow, module, arguments
        # When one node became several calls, only the last of them holds its value.
        last = {
            c.source.nodes[-1]: p
            for p, c in enumerate(program.chain)
            if c.source and c.source.nodes
        }
        method = method_of(program, module)
        if digest := Origin.of(program).graph:
            self.same_names = capture(module, *copied(*arguments), method).digest == digest
        else:
            self.same_names = not is_graph(module) or isinstance(module, ExportedProgram)
        last = last if self.same_names else {}
        self._nodes = {position: node for node, position in last.items()}
        self._wanted = set(last)
        self._scales = facts.scales if (facts := Conversion.of(program)) else {}
        self._stream: Iterator[tuple[str, Any]] = intermediates(module, *copied(*arguments), method)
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
        return self.replay.judge(index, actual, expected)

    def outputs(self) -> list[Array]:
        return module_outputs(self._flow.program, self._module, *self._arguments)
