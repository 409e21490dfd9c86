"""Adding calls to a traced graph, each with the shape and dtype that tracing would give it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

Call = Callable[..., Node]


def calls_before(node: Node, name: str | None = None) -> Call:
    """A function that adds a call before the node, from the same place in the model."""

    def call(operator: Any, *args: Any, **kwargs: Any) -> Node:
        with node.graph.inserting_before(node):
            new = node.graph.create_node("call_function", operator, args, kwargs, name)
        given: Any = map_arg((args, kwargs), lambda each: each.meta["val"])
        with node.meta["val"].fake_mode:
            new.meta = {**node.meta, "val": operator(*given[0], **given[1])}
        return new

    return call


def replace(node: Node, other: Node) -> None:
    """Put another node in a node's place, and drop whatever only that node read."""
    node.replace_all_uses_with(other)
    pending = [node]
    while pending:
        last = pending.pop()
        if last.op == "call_function" and not last.users and not last._erased:
            pending += last.all_input_nodes
            node.graph.erase_node(last)
