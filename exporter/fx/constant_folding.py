"""Constant folding: computing at export time whatever does not depend on the inputs."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Graph, Node

from wgtorch.errors import refusing
from wgtorch.exporter.fx.evaluation import eager_dtype, evaluate
from wgtorch.exporter.fx.internals import HigherOrderOperator
from wgtorch.exporter.fx.provenance import place_of

aten = torch.ops.aten

SMALL = 1024
"""Elements below which a constant is not worth a call to avoid storing."""

_OF_FIRST_SHAPE = (
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like, aten.fill),
    *(aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros),
    *(aten.sym_size, aten.sym_numel),
)
_OF_SECOND_SHAPE = (aten.type_as, aten.expand_as, aten.view_as, aten.reshape_as)
_READS_ONLY_SHAPE: dict[Any, int] = {
    **dict.fromkeys(_OF_FIRST_SHAPE, 0),
    **dict.fromkeys(_OF_SECOND_SHAPE, 1),
}
_REARRANGES = {
    *(aten.clone, aten._unsafe_view, aten.view_copy, aten.permute_copy, aten.slice_copy),
    *(aten.select_copy, aten.squeeze_copy, aten.unsqueeze_copy, aten.split_with_sizes_copy),
}


def fold(
    graph: Graph, known: Mapping[Node, Any], outputs: Iterable[Node]
) -> tuple[dict[Node, Any], list[Node]]:
    """The values of the constant nodes, and the calls left to make, in order."""
    values = dict(known)
    for node in graph.nodes:
        if node.op == "call_function":
            _fold_node(node, values)
    outputs = list(outputs)
    _unfold_shared_views(values, _live(graph, values, outputs), outputs)
    return values, _live(graph, values, outputs)


def compact(array: NDArray[Any]) -> NDArray[Any]:
    """The smallest array that broadcasts to this one: a mask repeated for each head, say."""
    for axis, length in enumerate(array.shape):
        if length > 1 and array.size:
            bits = np.moveaxis(array, axis, 0).view(f"u{array.itemsize}")
            if np.array_equal(bits[0], bits[1]) and (bits == bits[0]).all():
                array = array.take([0], axis)
    return array


def is_random(node: Node) -> bool:
    # Attention has the tag for its dropout, which capture has refused by now.
    tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return tagged and "attention" not in str(node.target)


def is_static(value: Any) -> bool:
    """Whether a traced value is a tensor whose shape does not depend on data."""
    return isinstance(value, torch.Tensor) and all(isinstance(n, int) for n in value.shape)


def read_for_shape(node: Node, *, fixed: bool = True) -> list[Node]:
    """The input, if any, of which a node needs only the dtype and a shape, which is `fixed`."""
    position = _READS_ONLY_SHAPE.get(getattr(node.target, "overloadpacket", None))
    model: Any = None if position is None else node.args[position]
    suits = model and (not fixed or is_static(model.meta["val"]))
    return [model] if suits and node.args.count(model) == 1 else []


def _fold_node(node: Node, values: dict[Node, Any]) -> None:
    traced: Any = node.meta.get("val")
    if is_static(traced) and traced.numel() == 0:
        values[node] = torch.empty(traced.shape, dtype=eager_dtype(traced.dtype))
        return
    likes = {model: model.meta["val"] for model in read_for_shape(node)}
    stand_ins = {
        model: torch.empty((), dtype=eager_dtype(like.dtype)).expand(like.shape)
        for model, like in likes.items()
    }
    available = all(source in values or source in stand_ins for source in node.all_input_nodes)
    if not available or is_random(node) or isinstance(node.target, HigherOrderOperator):
        return
    problem = "{} fails on the model's own constants in {}\n{}"
    with refusing(lambda error: problem.format(node.target, place_of(node), error)):
        values[node] = evaluate(node, lambda n: stand_ins[n] if n in stand_ins else values[n])


def _live(graph: Graph, values: Mapping[Node, Any], outputs: Iterable[Node]) -> list[Node]:
    needed, calls = set(outputs), []
    for node in reversed(graph.nodes):
        if node in needed and node not in values and node.op == "call_function":
            calls.append(node)
            needed.update(node.all_input_nodes)
    return calls[::-1]


def _unfold_shared_views(values: dict[Node, Any], calls: list[Node], outputs: list[Node]) -> None:
    """Keep views as calls where folding them would store a weight twice, as tied ones do."""
    stored = dict.fromkeys((*outputs, *(n for call in calls for n in call.all_input_nodes)))
    chains: dict[int, list[list[Node]]] = defaultdict(list)
    for node in stored:
        if isinstance(values.get(node), torch.Tensor):
            chain = [node]
            while _is_view(chain[-1]) and chain[-1].all_input_nodes[0] in values:
                chain.append(chain[-1].all_input_nodes[0])
            if isinstance(root := values[chain[-1]], torch.Tensor):
                chains[root.data_ptr()].append(chain)
    for group in chains.values():
        tensors = (values[chain[0]] for chain in group)
        sizes = {(t.data_ptr(), t.shape, t.stride()): _stored_size(t) for t in tensors}
        if len(sizes) > 1 and sum(sizes.values()) > values[group[0][-1]].numel() + SMALL:
            for view in {view for chain in group for view in chain[:-1]}:
                del values[view]


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    rearranges = getattr(node.target, "overloadpacket", None) in _REARRANGES
    retypes = node.target in (aten.view.dtype, aten.view_as_real.default)
    is_view = getattr(node.target, "is_view", False) and not retypes
    return rearranges or is_view


def _stored_size(tensor: torch.Tensor) -> int:
    lengths = zip(tensor.shape, tensor.stride(), strict=True)
    return int(np.prod([length for length, stride in lengths if stride]))
