"""Captures any form of a model that `export` takes, and runs its graph in eager torch."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from wgtorch.environment import utf8_name
from wgtorch.errors import refusing, require
from wgtorch.exporter.fx.constant_folding import is_static
from wgtorch.exporter.fx.evaluation import eager_copy, evaluate
from wgtorch.exporter.fx.patches import quietly
from wgtorch.exporter.fx.pytrees import name_inputs, substitute, user_inputs, with_tensors
from wgtorch.exporter.rewrite.aten_graph import Capture, decompose, describe
from wgtorch.exporter.shapes.declaring import Declared, Settled, declare, declared_by
from wgtorch.exporter.shapes.ranges import settle
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.exporter.trace.error_messages import explained
from wgtorch.exporter.trace.flat_call import flat_call, own_copy, weight_dtype
from wgtorch.exporter.trace.gradients import is_joint, returning_gradients
from wgtorch.exporter.trace.tracing import TRACING, Trace, export_with, trace_call
from wgtorch.exporter.trace.user_warnings import merged_inputs
from wgtorch.extras import explain_missing
from wgtorch.interpreter import with_deep_stack

Evaluate = Callable[[Node, Callable[[Node], Any]], Any]


@with_deep_stack
def capture(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    method: str | None = None,
    dynamic_shapes: Any = None,
) -> Capture:
    """Trace and decompose anything that `export` takes.

    The same model and input shapes always give the same node names.
    """
    with TRACING:
        if isinstance(model, str | os.PathLike):
            path = Path(model)
            require(path.suffix in (".pt2", ".pte"), f"{path}: expected a .pt2 or .pte file")
            model = path if path.suffix == ".pte" else load_exported(path)
        if isinstance(model, Capture):
            return model
        exported = isinstance(model, ExportedProgram)
        require(not exported or method in (None, "forward"), "the only method here is 'forward'")
        if _is_executorch(model):
            require(
                not dynamic_shapes, "ExecuTorch's forms have fixed shapes here: export the module"
            )
            try:
                from wgtorch.exporter.sources.executorch.edge import capture_executorch
            except ModuleNotFoundError as error:
                raise explain_missing(error) or error from None
            return capture_executorch(model, args, kwargs, method)
        if exported and is_joint(model):
            traced = _adopt(returning_gradients(model), args, kwargs, dynamic_shapes)
            return decompose(replace(traced, differentiates=True))
        if exported:
            return decompose(_adopt(model, args, kwargs, dynamic_shapes))
        call = flat_call(model, args, kwargs, method)
        if dynamic_shapes is None:
            return decompose(trace_call(call))
        if not isinstance(shapes := dynamic_shapes, Settled):
            declared = declare(dynamic_shapes, call.function, *call.arguments)
            shapes = settle(
                declared, call.examples, lambda each: trace_call(call, each).program.graph
            )
        return Symbols(shapes).traced(lambda each: decompose(trace_call(call, each)))[0]


def intermediates(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    method: str | None = None,
) -> Iterator[tuple[str, Any]]:
    """Each node's name and value in eager torch, in graph order, on the CPU and never in half.

    A value is a tensor, or a sequence of them for a node with several results. Values are let
    go once nothing reads them, so this takes about the memory of one eager run.
    """
    captured = capture(model, args, kwargs, method)
    for node, value in _run(captured, captured.examples, evaluate):
        if node.op == "call_function":
            yield node.name, value


def final_outputs(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], method: str | None
) -> list[torch.Tensor]:
    """The eager value of each output, also for models that cannot be called, such as a `.pte`."""
    captured = capture(model, args, kwargs, method)
    return list(graph_outputs(captured, captured.examples).values())


def graph_outputs(
    captured: Capture,
    inputs: Sequence[torch.Tensor] | None,
    compute: Evaluate = evaluate,
    steps: int = 1,
) -> dict[str, torch.Tensor]:
    """Those of the last of several runs on the same inputs, starting from the initial state."""
    wanted = {*captured.outputs.values(), *(each.write for each in captured.state.values())}
    with torch.random.fork_rng(devices=[]):  # A graph may hold a draw that nothing reads.
        for _ in range(steps):
            values = {n: value for n, value in _run(captured, inputs, compute) if n in wanted}
            state = {
                name: replace(s, initial=values[s.write]) for name, s in captured.state.items()
            }
            captured = replace(captured, state=state)
    return {name: values[node] for name, node in captured.outputs.items()}


def _run(
    captured: Capture, inputs: Sequence[torch.Tensor] | None, compute: Evaluate
) -> Iterator[tuple[Node, Any]]:
    require(inputs is not None, "give inputs to run the model on")
    examples = map(eager_copy, inputs or ())
    values = {**captured.constants, **dict(zip(captured.inputs.values(), examples, strict=True))}
    values |= {each.read: each.initial for each in captured.state.values()}
    yield from list(values.items())
    for node in captured.graph.find_nodes(op="placeholder"):
        values.setdefault(node, torch.empty(0))  # A token orders effects, and holds nothing.
    nodes = [node for node in captured.graph.nodes if node.op == "call_function"]
    last_reader = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    for node in nodes:
        values[node] = compute(node, values.__getitem__)
        yield node, values[node]
        for source in (node, *node.all_input_nodes):
            if last_reader[source] is node:
                del values[source]


def is_graph(model: Any) -> bool:
    """Whether a model was exported already, so that it is read and not traced."""
    return isinstance(model, ExportedProgram) or not callable(model)


def load_exported(path: Path) -> ExportedProgram:
    """Read a `.pt2` file. torch unpickles parts of it, so it must come from someone you trust."""
    require(path.is_file(), f"{path}: no such file")
    require(zipfile.is_zipfile(path), f"{path} is not a .pt2 archive, or is cut short")
    problem = f"{path}: torch {torch.__version__} cannot read it"
    with refusing(lambda error: f"{problem}: {error}"), quietly(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.export.load(utf8_name(path))


def _is_executorch(model: Any) -> bool:
    if isinstance(model, ExportedProgram):
        edge = (type(node.target).__module__.startswith("executorch") for node in model.graph.nodes)
        return model.dialect == "EDGE" or any(edge)
    return isinstance(model, Path) or type(model).__module__.startswith("executorch.exir")


def _adopt(
    program: ExportedProgram,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> Trace:
    """Example inputs alone fix the shapes of a program whose shapes vary."""
    if all(map(is_static, user_inputs(program).values())):
        require(not dynamic_shapes, "this graph was exported at fixed shapes: export the module")
        return describe(program, args, kwargs)
    if not (args or kwargs):
        require(program.example_inputs, "this graph has no example inputs: give some")
        args, kwargs = program.example_inputs
        dynamic_shapes = dynamic_shapes or declared_by(program)
    with explained():
        module = program.module()
    given = with_tensors((tuple(args or ()), dict(kwargs or {})), weight_dtype(module))
    # Copies, because torch.export takes one tensor given twice for a single input.
    named = name_inputs(lambda *_, **__: None, *given)
    given = substitute(given, map(own_copy, named, named.values()))

    def retrace(symbols: Symbols) -> ExportedProgram:
        with explained():
            again = export_with(symbols, module, given)
        if symbols.sizes:
            symbols.bind(user_inputs(again).values())
        return again

    shapes = dynamic_shapes or {}
    if dynamic_shapes and not isinstance(dynamic_shapes, Settled):
        names = (
            user_inputs(program)
            if isinstance(shapes, Declared)
            else name_inputs(module.forward, *given)
        )
        examples = dict(zip(names, named.values(), strict=True))
        shapes = settle(declare(shapes, module, *given), examples, lambda each: retrace(each).graph)
    symbols = Symbols(shapes)
    traced = describe(retrace(symbols), args, kwargs, varying=bool(symbols.sizes))
    return replace(traced, hazards=merged_inputs(program), symbols=symbols)
