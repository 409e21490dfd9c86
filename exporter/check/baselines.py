"""What a captured graph is compared with: the user's module, or the graph that torch recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter
from torch.nn.parameter import is_lazy

from wgtorch.errors import require
from wgtorch.exporter.check.rounding import Trial
from wgtorch.exporter.fx.internals import FakeTensor
from wgtorch.exporter.trace.eager import undisturbed
from wgtorch.exporter.trace.flat_call import FlatCall
from wgtorch.exporter.trace.gradients import with_autograd_if_needed
from wgtorch.exporter.trace.products import Products
from wgtorch.exporter.trace.tracing import Trace


@dataclass(frozen=True)
class Baseline:
    """A function from a program's inputs to its outputs, and the objects that it may change."""

    function: Callable[[Sequence[torch.Tensor]], Mapping[str, torch.Tensor]]
    objects: Any = None

    def run(self, inputs: Sequence[torch.Tensor], steps: int = 1) -> Trial:
        """Run it in eager torch, with no effect on anything."""
        return with_autograd_if_needed(lambda autograd: self._run(inputs, steps, autograd))

    def _run(self, inputs: Sequence[torch.Tensor], steps: int, autograd: bool) -> Trial:
        with undisturbed(self.objects) as journal, torch.set_grad_enabled(autograd):
            journal.products = products = Products()
            for _ in range(steps):
                results = self.function([tensor.clone() for tensor in inputs])
            for t in results.values():
                unusual = t.layout != torch.strided or t.is_meta or t.is_nested or t.is_quantized
                require(not unusual, "it returns a tensor that is not dense")
            outputs = {name: t.detach().to("cpu", copy=True) for name, t in results.items()}
        require(
            not any(isinstance(t, FakeTensor) for t in outputs.values()),
            "it returns a fake tensor, which an earlier trace left in some cache",
        )
        dtypes = frozenset(journal.dtypes)
        return Trial(inputs, outputs, dtypes, journal.off_cpu, steps, products)


def module_baseline(call: FlatCall) -> Baseline:
    def function(inputs: Sequence[torch.Tensor]) -> Mapping[str, torch.Tensor]:
        weights = (*call.owner.parameters(), *call.owner.buffers())
        require(not any(map(is_lazy, weights)), "a run would initialise its lazy modules")
        return call(inputs)[0]

    bound_to = getattr(call.function, "__self__", None)
    return Baseline(function, (call.owner, call.function, bound_to, call.arguments))


def recorded_baseline(traced: Trace) -> Baseline:
    """The graph before decomposition, which writes in place and calls what the module called."""
    program = traced.program
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")

    def function(inputs: Sequence[torch.Tensor]) -> Mapping[str, torch.Tensor]:
        given, values = iter(inputs), []
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            value = node.meta.get("val")
            if spec.kind != InputKind.USER_INPUT:
                value = stored.get(str(spec.target))
            elif isinstance(value, torch.Tensor):
                value = next(given).to(value.device, value.dtype)
            values.append(value)
        results = Interpreter(program.graph_module).run(*values, enable_io_processing=False)
        outputs = [
            result
            for result, spec in zip(results, signature.output_specs, strict=True)
            if spec.kind == OutputKind.USER_OUTPUT and isinstance(result, torch.Tensor)
        ]
        return dict(zip(traced.output_names, outputs, strict=True))

    return Baseline(function)
