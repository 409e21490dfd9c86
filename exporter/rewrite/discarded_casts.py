"""Casts whose impossible results the model throws away.

T5 casts `log(distance)` to an integer, and then takes another value wherever the distance is 0. At
fixed shapes that is all computed during export. With a length that varies it runs on the GPU, where
a cast of infinity makes the run raise.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from wgtorch.exporter.fx.editing import calls_before

aten = torch.ops.aten

_ELEMENTWISE = (aten._to_copy.default, aten.full_like.default)


def spare_discarded_casts(graph: Graph) -> None:
    """Cast 0 in place of a float that fits no integer, if a `where` discards what comes of it."""
    for cast in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        source, result = cast.all_input_nodes[0], cast.meta["val"]
        narrows = result.dtype in (torch.int32, torch.int64)
        if narrows and source.meta["val"].is_floating_point() and (path := _path_to_choice(cast)):
            _spare(source, *path)


def _path_to_choice(cast: Node) -> tuple[list[Node], Node] | None:
    """The elementwise calls by which a value reaches one side of a `where`, and nothing else."""
    region, shape = [cast], str(cast.meta["val"].shape)
    pending, node = set(cast.users), cast
    while pending:
        node = node.next
        if node not in pending:
            continue
        pending.remove(node)
        tags = getattr(node.target, "tags", ())
        elementwise = torch.Tag.pointwise in tags or node.target in _ELEMENTWISE
        if not elementwise or str(getattr(node.meta["val"], "shape", None)) != shape:
            return None
        if node.target is aten.where.self and not pending:
            condition, *sides = (argument in region for argument in node.args)
            if not condition and sum(sides) == 1:
                return region, node
        region.append(node)
        pending |= node.users.keys()
    return None


def _spare(source: Node, region: list[Node], choice: Node) -> None:
    cast, condition = region[0], choice.all_input_nodes[0]
    call = calls_before(choice, "spared")
    kept = condition if choice.args[1] in region else call(aten.logical_not.default, condition)
    fits = call(aten.lt.Scalar, call(aten.abs.default, source), 2.0**31)
    stays = call(aten.logical_or.default, kept, fits)
    spared = call(aten.where.self, stays, source, call(aten.full_like.default, source, 0))
    cast.replace_input_with(source, spared)
    for node in region:  # The condition may have come after them.
        choice.prepend(node)
