"""Restating `as_strided`, which addresses torch's memory, over row-major elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from wgtorch.errors import WgtorchError
from wgtorch.exporter.fx.provenance import place_of
from wgtorch.ops.core.layout import Strided

aten = torch.ops.aten


def restate_strides(graph: Graph) -> None:
    """Leave no node whose value depends on how its input lies in memory."""
    for node in list(graph.nodes):
        if node.target in (aten.as_strided.default, aten.as_strided_copy.default):
            _restate(graph, node)
        elif node.target is aten.as_strided_scatter.default:
            base = node.all_input_nodes[0].meta["val"]
            if not base.is_contiguous() or base.storage_offset():
                raise _refusal(node)


def _restate(graph: Graph, node: Node) -> None:
    arguments: dict[str, Any] = dict(
        zip(("self", "size", "stride", "storage_offset"), node.args, strict=False), **node.kwargs
    )
    base, size, stride = arguments["self"], arguments["size"], arguments["stride"]
    lengths, steps, start = map_arg((size, stride, arguments.get("storage_offset")), _traced)
    if start is None:
        start = base.meta["val"].storage_offset()
    end = start + sum((length - 1) * step for length, step in zip(lengths, steps, strict=True))
    while (order := _covering_order(base.meta["val"], start, end)) is None:
        if not getattr(base.target, "is_view", False):
            raise _refusal(node)
        base = base.args[0]

    value = base.meta["val"]
    view = Strided(tuple(lengths), tuple(steps), start - value.storage_offset())
    if list(order) != sorted(order):
        with graph.inserting_before(node):
            base = graph.call_function(aten.permute.default, (base, list(order)))
        base.meta = {**node.meta, "val": value.permute(order)}
    node.kwargs = {}
    if view.is_dense and view.size == value.numel():
        node.target, node.args = aten.view.default, (base, list(size))
    elif isinstance(view.offset, torch.SymInt):
        raise WgtorchError(f"{node.target} in {place_of(node)} starts at a place that varies")
    else:
        node.target, node.args = aten.as_strided_copy.default, (base, size, stride, view.offset)


def _traced(node: Node) -> Any:
    return node.meta["val"]


def _covering_order(value: torch.Tensor, start: int, end: int) -> Sequence[int] | None:
    """The axis order in which a tensor is one unbroken run of memory that includes start..end."""
    layout = Strided(tuple(value.shape), tuple(value.stride()))
    order = range(value.dim()) if layout.is_dense else layout.order
    offset = value.storage_offset()
    covers = offset <= start and end < offset + value.numel()
    return order if covers and layout.permute(order).is_dense else None


def _refusal(node: Node) -> WgtorchError:
    return WgtorchError(
        f"{node.target} in {place_of(node)} addresses the memory of a tensor that is not "
        "contiguous. Call .contiguous() on the tensor first, or use unfold or slices."
    )
