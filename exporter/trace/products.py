"""Spares export's check the large products that it has just seen the module compute.

They take far longer than a copy of their operands. The graph is given a result only for the very
same arguments, for which torch would compute the same again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_arg

from wgtorch.exporter.fx.evaluation import evaluate

OPERATORS = {
    F.linear: torch.ops.aten.linear.default,
    F.scaled_dot_product_attention: torch.ops.aten.scaled_dot_product_attention.default,
}
FEWEST_ROWS = 512
_MOST_BYTES = 2**28


class Products:
    """Those of one run of a module."""

    def __init__(self) -> None:
        self._calls: list[tuple[Any, list[Any], torch.Tensor]] = []
        self._room = _MOST_BYTES

    def keep(self, operator: Any, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        """It takes copies, since the module may go on to write to any of them."""
        if result.shape[:-1].numel() < FEWEST_ROWS:
            return
        arguments = _in_order(operator, args, kwargs)
        tensors = [result, *filter(torch.is_tensor, arguments)]
        as_in_graph = all(t.is_cpu and t.dtype in (torch.float32, torch.bool) for t in tensors)
        if as_in_graph and (size := sum(t.nbytes for t in tensors)) <= self._room:
            copies = [a.detach().clone() if torch.is_tensor(a) else a for a in arguments]
            self._calls.append((operator, copies, result.detach().clone()))
            self._room -= size

    def evaluate(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        """A node's value, given its inputs'."""
        if calls := [call for call in self._calls if call[0] is node.target]:
            arguments = _in_order(node.target, *map_arg((node.args, node.kwargs), value_of))
            for _, earlier, result in calls:
                if all(map(_are_same, arguments, earlier)):
                    return result
        return evaluate(node, value_of)


def _in_order(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    rest = operator._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]


def _are_same(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return first.dtype == second.dtype and torch.equal(first, second)
    return not (torch.is_tensor(first) or torch.is_tensor(second)) and first == second
