"""Capturing ExecuTorch's forms of a model: edge programs, executable programs and `.pte` files."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.evaluation import working_copy
from wgtorch.exporter.fx.internals import OpOverload
from wgtorch.exporter.fx.patches import quietly
from wgtorch.exporter.fx.pytrees import name_inputs
from wgtorch.exporter.rewrite.aten_graph import Capture, decompose, describe, read_signature
from wgtorch.exporter.trace.flat_call import flat_call
from wgtorch.exporter.trace.tracing import trace_call
from wgtorch.program.messages import located

# Importing ExecuTorch logs warnings about itself, and turns the root logger up to INFO.
_level = logging.root.level
with quietly():
    from executorch.exir import EdgeProgramManager, ExecutorchProgramManager

    from wgtorch.exporter.sources.executorch import pte
    from wgtorch.exporter.sources.executorch.steps import DIM_ORDER_OPERATORS
logging.root.setLevel(_level)


def capture_executorch(
    model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, method: str | None
) -> Capture:
    if isinstance(model, Path):
        with located(model):
            try:
                data = model.read_bytes()
            except OSError as error:
                raise WgtorchError(f"cannot read it: {error.strerror}") from None
            return _capture_bytes(data, args, kwargs, method)
    if isinstance(model, ExecutorchProgramManager):
        return _capture_bytes(model.buffer, args, kwargs, method)
    if isinstance(model, EdgeProgramManager):
        model = model.exported_program(pte.choose_method(sorted(model.methods), method))
    require(isinstance(model, ExportedProgram), f"cannot export a {type(model).__name__}")

    attributes = model.graph.find_nodes(op="get_attr", sort=False, target=None)
    lowered = (getattr(model.graph_module, node.target) for node in attributes)
    if delegates := [module.backend_id for module in lowered if hasattr(module, "backend_id")]:
        with located("the edge program"):
            pte.refuse_foreign_delegates(delegates)
        with quietly():  # to_executorch rewrites the program that it is given.
            executable = EdgeProgramManager(copy.deepcopy(model)).to_executorch()
        return _capture_bytes(executable.buffer, args, kwargs, None)
    return read_signature(model, _as_aten(model.graph), describe(model, args, kwargs))


def _capture_bytes(
    data: bytes, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, name: str | None
) -> Capture:
    with quietly():
        method = pte.read_method(data, name)
    given = list(name_inputs(lambda *_, **__: None, args or (), kwargs or {}).values())
    wanted, got = [list(port.shape) for port in method.ports], [list(t.shape) for t in given]
    require(not given or wanted == got, f"it was exported for inputs of {wanted}, not {got}")
    captured = decompose(trace_call(flat_call(method, pte.blank_inputs(method), None, None)))
    nodes = list(captured.inputs.values())
    names = ["input"] if len(nodes) == 1 else [f"input.{at}" for at in range(len(nodes))]
    examples = tuple(map(working_copy, given)) if given else None
    inputs = dict(zip(names, nodes, strict=True))
    return replace(captured, inputs=inputs, examples=examples, traced=None)


def _as_aten(edge: Graph) -> Graph:
    """A copy of an edge graph that calls the ATen operators which its own stand for."""
    graph = Graph()
    graph.output(graph.graph_copy(edge, {}))
    for node in graph.nodes:
        target: Any = getattr(node.target, "_op", None)
        if not isinstance(target, OpOverload):
            continue
        node.target = DIM_ORDER_OPERATORS.get(target._schema.name, target)
        if node.target is not target:
            node.kwargs = {key: value for key, value in node.kwargs.items() if key == "dtype"}
    return graph
