"""`arange` over floats that follow a size, restated as whole steps that are then scaled."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Graph

from wgtorch.exporter.fx.editing import calls_before, replace

aten = torch.ops.aten


def count_in_whole_steps(graph: Graph) -> None:
    for node in (
        n for n in list(graph.nodes) if getattr(n.target, "overloadpacket", 0) is aten.arange
    ):
        start, end, step = (*node.args, 1)[:3] if node.args[1:] else (0, *node.args, 1)
        numbers: list[Any] = [getattr(n, "meta", {"val": n})["val"] for n in (start, end, step)]
        floats = any(isinstance(n, torch.SymFloat) or (type(n) is float and n % 1) for n in numbers)
        if floats and node.all_input_nodes and (like := node.meta["val"]).is_floating_point():
            call = calls_before(node)
            count = call(math.ceil, call(operator.truediv, call(operator.sub, end, start), step))
            steps = call(aten.arange.default, count, dtype=like.dtype, device=like.device)
            replace(node, call(aten.add.Tensor, call(aten.mul.Tensor, steps, step), start))
