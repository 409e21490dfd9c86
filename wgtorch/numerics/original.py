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

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.capture import final_outputs, intermediates
from wgtorch.exporter.evaluation import working_copy, working_dtype
from wgtorch.exporter.trees import flatten_result, name_inputs, substitute
from wgtorch.numerics.chain import Array, Flow
from wgtorch.numerics.conversion import Conversion
from wgtorch.numerics.reference import evaluate_call
from wgtorch.numerics.replay import Replay
from wgtorch.numerics.report import Outcome
from wgtorch.numerics.tolerance import Tolerance
from wgtorch.program.model import Program


class Original:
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
        self._nodes = {position: node for node, position in last.items()}
        self._wanted = set(last)
        self._scales = facts.scales if (facts := Conversion.of(program)) else {}
        self._stream: Iterator[tuple[str, Any]] = intermediates(module, *_copied(*arguments))
        self._waiting: dict[str, Any] = {}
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
        return found

    def judge(self, index: int, expected: Array) -> Outcome:
        actual = self.replay.values[index]
        if actual.shape != expected.shape:
            shapes = f"{list(actual.shape)}, and the module's is {list(expected.shape)}"
            return Outcome.failure("module", f"its shape is {shapes}")
        return self.replay.judge(index, actual, expected)

    def outputs(self) -> list[Array]:
        return module_outputs(self._flow.program, self._module, *self._arguments)


def module_outputs(
    program: Program, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Array]:
    """What the module returns in float32 on the CPU, leaving it and the arguments as they are.

    The module itself is called wherever it can be, so that tracing is checked too.
    """
    args, kwargs = _copied(args, kwargs)
    if _runs_in_float32(module, args, kwargs):
        try:
            with torch.no_grad():
                result = module(*args, **kwargs)
        except Exception as error:
            raise WgtorchError(f"the module fails on these inputs: {error}") from error
        tensors = list(flatten_result(result)[0].values())
    else:
        tensors = final_outputs(module, args, kwargs)
    outputs = [working_copy(tensor).numpy() for tensor in tensors]
    theirs = [list(output.shape) for output in outputs]
    ours = [list(program.tensor(index).shape) for index in program.output_ids]
    require(theirs == ours, f"the module returns {theirs}, but the program returns {ours}")
    return outputs


def _runs_in_float32(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    owner, tensors = getattr(module, "__self__", module), _tensors(args, kwargs)
    if isinstance(owner, torch.nn.Module):
        tensors += [*owner.parameters(), *owner.buffers()]
    plain = all(t.is_cpu and t.dtype == working_dtype(t.dtype) for t in tensors)
    return plain and callable(module) and not isinstance(module, ExportedProgram)


def _tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return list(name_inputs(lambda *_, **__: None, args, kwargs).values())


def _copied(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments as torch tensors that a module may write to."""
    copies = (tensor.detach().clone() for tensor in _tensors(args, kwargs))
    return substitute(tuple(args), copies), substitute(dict(kwargs), copies)
