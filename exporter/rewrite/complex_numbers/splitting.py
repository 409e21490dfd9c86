"""Rewrites a graph so that nothing which depends on an input is complex.

It comes before export's check of the graph against the module, so every rewriting is checked.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from wgtorch.errors import require
from wgtorch.exporter.fx.internals import pytree
from wgtorch.exporter.fx.provenance import place_of
from wgtorch.exporter.fx.refusals import Refusal, refuse
from wgtorch.exporter.rewrite.complex_numbers.arithmetic import ComplexParts, rule_for
from wgtorch.exporter.rewrite.complex_numbers.transforms import TRANSFORMS
from wgtorch.exporter.rewrite.decomposition import trace_decomposition

_COMPLEX_INPUT = (
    "an input, or a buffer that changes, is complex. Give its torch.view_as_real instead, and call "
    "torch.view_as_complex inside the module."
)


def split_complex(graph: Graph, changing: Iterable[Node], outputs: Iterable[Node]) -> None:
    """`changing` are the inputs and the state. Complex constants are left for torch to compute."""
    varying = dict.fromkeys(changing)
    require(not any(map(_is_complex, varying)), _COMPLEX_INPUT)
    require(not any(map(_is_complex, outputs)), "a result is complex. Return its view_as_real.")
    parts: dict[Node, Any] = {}
    refusals = []
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        if node.op != "call_function" or not any(source in varying for source in sources):
            continue
        varying[node] = None
        if not any(map(_is_complex, (node, *sources, *node.args))):
            continue
        for source in sources:
            if _is_complex(source) and source not in parts:
                parts[source] = _parts_of(source, node)
        if (result := _rewritten(node, parts)) is None:
            place, reason = place_of(node), "it is not supported for complex tensors"
            refusals.append(Refusal(str(node.target), reason, place.module, place.quote))
        elif not isinstance(result, Node):
            parts[node] = result
        elif result is not node:
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (result,), {}
    if refusals:
        advice = "Rewrite these on the real and imaginary parts, or move them out of the module."
        raise refuse(refusals, "the model has operators that cannot be exported", advice)
    for node in reversed(varying):
        if not node.users and any(map(_is_complex, (node, *node.all_input_nodes))):
            graph.erase_node(node)


def _is_complex(argument: Any) -> bool:
    if not isinstance(argument, Node):
        return isinstance(argument, complex)
    traced = pytree.tree_leaves(argument.meta.get("val"))
    return any(isinstance(each, torch.Tensor) and each.is_complex() for each in traced)


def _parts_of(source: Node, reader: Node) -> Any:
    """For a constant, and for a refused call, so that its readers are looked at too."""
    if not isinstance(source.meta["val"], torch.Tensor):
        return None
    return _inlined(lambda z: torch.view_as_real(z.clone()).unbind(-1), [source], reader)


def _rewritten(node: Node, parts: dict[Node, Any]) -> Any:
    """A real result's node, a complex one's two, or a list of twos. None if there is no rule."""
    target: Any = node.target
    args: Any = node.args
    if target is operator.getitem and parts[args[0]]:
        return parts[args[0]][args[1]]
    if target is operator.getitem:  # Of a call that is refused already.
        return _parts_of(node, node.next) if _is_complex(node) else node
    if target in (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default):
        node.replace_input_with(args[0], parts[args[0]][0])
        return node
    if (rule := TRANSFORMS.get(target) or rule_for(target)) is None:
        return None
    flat = [each for source in node.all_input_nodes for each in parts.get(source, [source])]

    def on_parts(*tensors: Any) -> Any:
        given = iter(tensors)
        values: dict[Node, Any] = {
            source: ComplexParts(next(given), next(given)) if source in parts else next(given)
            for source in node.all_input_nodes
        }
        positional, named = map_arg((node.args, node.kwargs), values.__getitem__)
        result = rule(*positional, **named)
        return None if result is NotImplemented else _as_traced(result, node.meta["val"])

    return _inlined(on_parts, flat, node)


def _as_traced(result: Any, traced: Any) -> Any:
    if isinstance(result, list):
        return list(map(_as_traced, result, traced))
    if isinstance(result, ComplexParts):
        return [part.to(traced.dtype.to_real()) for part in (result.real, result.imag)]
    return result.to(traced.dtype)


def _inlined(function: Callable[..., Any], sources: list[Node], before: Node) -> Any:
    """Add a function's calls to the graph, as coming from the same line as the node after them."""
    values = (source.meta["val"] for source in sources)
    stand_ins = [(tuple(v.shape), v.dtype) if isinstance(v, torch.Tensor) else v for v in values]
    traced, graph = trace_decomposition(function, stand_ins).graph, before.graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    with graph.inserting_before(before):
        for node in traced.nodes:
            if node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {**before.meta, "val": node.meta.get("val")}
    return map_arg(traced.output_node().args[0], copies.__getitem__)
