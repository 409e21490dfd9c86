"""Once a graph is known to differ from its module: where that starts, and the likely cause."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from wgtorch.errors import WgtorchError, call_foreign, refusing
from wgtorch.exporter.check.baselines import module_baseline, recorded_baseline
from wgtorch.exporter.check.rounding import Trial, are_close, differences
from wgtorch.exporter.fx.internals import pytree
from wgtorch.exporter.fx.provenance import Place, place_of
from wgtorch.exporter.rewrite.aten_graph import Capture, decompose
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.exporter.trace.flat_call import FlatCall
from wgtorch.exporter.trace.tracing import Trace, trace_call

_OVERLAPPING_VIEWS = ("unfold", "expand", "expand_as", "broadcast_to", "as_strided")
_OPERATORS_NAMED = 4
_ANOTHER_PATH = (
    "it takes another path while it is traced. Look for torch.compiler.is_compiling(), "
    "is_exporting(), is_tracing() or a test of a tensor's type, in it or in what makes its "
    "arguments. For a transformers model, try attn_implementation='eager'."
)


def explain(call: FlatCall | None, captured: Capture, trial: Trial, known: str = "") -> str:
    """The lines of the error that follow the difference itself."""
    assert captured.traced is not None
    module, repeatable, recorded = None, True, True
    # The difference stands whether or not these further runs succeed.
    with warnings.catch_warnings(action="ignore"):
        if call is not None:
            with contextlib.suppress(WgtorchError), refusing(str):
                repeatable = _same(module_baseline(call).run(trial.inputs), trial)
                recorded = _same(recorded_baseline(captured.traced).run(trial.inputs), trial)
            with contextlib.suppress(WgtorchError), refusing(str):
                module = _first_to_differ(call, trial.inputs, Symbols(captured.symbols.shapes))
    if not repeatable:
        cause = (
            "it draws random numbers, or keeps a state outside the module: two runs on the same "
            "inputs differ. Pass the noise or the state in as an input."
        )
    elif known:
        cause = known
    elif recorded:
        cause = _decomposition_fault(captured.traced, captured, module)
    else:
        cause = _tracing_fault(captured.traced, module)
    where = "" if module is None else f"The first to differ is {Place(module)}.\n"
    return f"{where}The likely cause: {cause}"


def _same(first: Trial, second: Trial) -> bool:
    return are_close(list(first.outputs.values()), list(second.outputs.values()))


@dataclass
class _Visit:
    """One call of a submodule, with the names under which its tensors are returned."""

    module: str
    name: str
    caller: _Visit | None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


class _Probe:
    """The same call, but returning what goes into and comes out of every submodule."""

    def __init__(self, call: FlatCall, *, varying: bool) -> None:
        self._shape = torch.Tensor.dim if varying else lambda tensor: list(tensor.shape)
        self.call = replace(call, function=lambda *args, **kwargs: self._run(call, args, kwargs))
        self.finished: list[_Visit] = []
        self._current: _Visit | None = None
        self._counts: Counter[str] = Counter()
        self._tensors: dict[str, torch.Tensor] = {}

    def _run(self, call: FlatCall, args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
        self.finished, self._current, self._counts, self._tensors = [], None, Counter(), {}
        with contextlib.ExitStack() as hooks:
            for path, module in call.owner.named_modules():
                enter = partial(_Probe._enter, self, path)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            self._keep("result", [("", call_foreign(call.function, *args, **kwargs))])
        return self._tensors

    def _enter(self, path: str, _module: Any, args: Any, kwargs: Any) -> None:
        self._counts[path] += 1
        visit = self._current = _Visit(path, f"call {self._counts[path]} of {path}", self._current)
        visit.inputs = self._keep(f"{visit.name} takes", [*enumerate(args), *kwargs.items()])

    def _leave(self, _module: Any, _args: Any, result: Any) -> None:
        visit = self._current
        assert visit is not None
        visit.outputs = self._keep(f"{visit.name} gives", [("", result)])
        self.finished.append(visit)
        self._current = visit.caller

    def _keep(self, name: str, values: Iterable[tuple[Any, Any]]) -> list[str]:
        # A shape in the name leaves out a mask that is merely laid out in another way.
        tensors = {
            f"{name} {key} {at} {self._shape(leaf)} {leaf.dtype}": leaf.clone()
            for key, value in values
            for at, leaf in enumerate(pytree.tree_leaves(value))
            if isinstance(leaf, torch.Tensor) and not leaf.is_complex()
        }
        self._tensors.update(tensors)
        return list(tensors)


def _first_to_differ(call: FlatCall, inputs: Sequence[torch.Tensor], symbols: Symbols) -> str:
    """The innermost module that is given the same tensors and returns others."""
    probe = _Probe(call, varying=bool(symbols.sizes))
    trial = module_baseline(probe.call).run(inputs)
    visits = probe.finished
    traced = replace(trace_call(probe.call, symbols), check_memory=lambda state: None)
    wrong = differences(decompose(traced), trial).keys()
    visit = next((visit for visit in visits if wrong & visit.outputs), None)
    while visit is not None and wrong & visit.inputs:
        visit = visit.caller
    return "" if visit is None else visit.module


def _calls(traced: Trace, module: str | None) -> list[Node]:
    """Those that a module makes itself, or all of them if the module is not known."""
    calls = [node for node in traced.program.graph.nodes if hasattr(node.target, "_schema")]
    return [node for node in calls if place_of(node).module == module] or calls


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _decomposition_fault(traced: Trace, captured: Capture, module: str | None) -> str:
    calls = _calls(traced, module)
    for node in calls:
        if view := _view_written_through(node):
            return (
                f"{_name(node)} writes in place through {view}, which torch.export cannot follow, "
                f"in {place_of(node)}\nCompute a new tensor, or assign to slices of the original."
            )
    kept = {node.target for node in captured.graph.nodes}
    rewritten = {node.target: node for node in calls if node.target not in kept}
    suspects = [node for node in rewritten.values() if not getattr(node.target, "is_view", False)]
    lines = [f"  {node.target} in {place_of(node)}" for node in suspects[:_OPERATORS_NAMED]]
    more = ["  ..."] if suspects[_OPERATORS_NAMED:] else []
    headline = "torch decomposes an operator wrongly for these arguments. Write it in another way."
    return "\n".join([headline, *lines, *more])


def _view_written_through(node: Any) -> str | None:
    if not node.target._schema.is_mutable:
        return None
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        schema = getattr(node.target, "_schema", None)
        if schema is not None and _name(node) in _OVERLAPPING_VIEWS:
            return _name(node)
        if schema is not None and not (schema.is_mutable or node.target.is_view):
            break
    return None


def _tracing_fault(traced: Trace, module: str | None) -> str:
    if traced.writes.rebindings:
        return (
            "it assigns to a tensor's .data, which torch.export does not record, at "
            f"{traced.writes.rebindings[0].quote}\nAssign to the variable itself."
        )
    program = traced.program
    targets = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in _calls(traced, module):
        names = (targets.get(source.name) for source in node.all_input_nodes)
        constants: Iterable[Any] = (program.constants[name] for name in names if name)
        # torch cannot resize memory that is numpy's.
        if any(not constant.untyped_storage().resizable() for constant in constants):
            return (
                "a numpy array changes after a tensor is made from it, and torch.export keeps "
                f"only its last values, in {place_of(node)}\nCopy the array first. Otherwise, "
                f"{_ANOTHER_PATH}"
            )
    return _ANOTHER_PATH
