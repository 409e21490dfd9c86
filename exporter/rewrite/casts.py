"""Where a float dtype changes the answer by more than rounding error.

A program computes every float in float32, so a cast between floats is normally dropped. But in
`x.half().float()` the rounding is the whole point, as it is when the cast's result is returned.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

_CAST = torch.ops.aten._to_copy.default
_HALVES = {torch.float16, torch.bfloat16}


@torch.library.custom_op("wgtorch::round_to_half", mutates_args=())
def _round_to_half(x: torch.Tensor, bfloat: bool) -> torch.Tensor:
    return x.to(torch.bfloat16 if bfloat else torch.float16).float()


@_round_to_half.register_fake
def _(x: torch.Tensor, bfloat: bool) -> torch.Tensor:
    return torch.empty_like(x, dtype=torch.float32)


def keep_roundings(graph: Graph) -> None:
    """A dtype that an input or weight has is the model's storage, and casts to it only tidy up."""
    stored = {_dtype(node) for node in graph.find_nodes(op="placeholder")}
    for node in graph.find_nodes(op="call_function", target=_CAST):
        only_rounds = all(user.op == "output" or user.target is _CAST for user in node.users)
        source, dtype = node.all_input_nodes[0], _dtype(node)
        if only_rounds and dtype in _HALVES - stored and dtype != _dtype(source):
            node.target = torch.ops.wgtorch.round_to_half.default
            node.args, node.kwargs = (source, dtype == torch.bfloat16), {}


def state_epsilons(graph: Graph) -> None:
    """RMS norm's default epsilon is float32's in a program, and smaller for a float64 tensor."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rms_norm.default):
        x, shape, weight, eps = (*node.args, None, None)[:4]
        if eps is None and _dtype(node) == torch.float64:
            node.args = x, shape, weight, torch.finfo(torch.float64).eps


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)
