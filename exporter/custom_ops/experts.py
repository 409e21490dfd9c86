"""Mixtures of experts. However a model applies each row's expert, it becomes one operator."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from wgtorch.exporter.fx.editing import calls_before, replace
from wgtorch.ops.experts import linear_in_torch

aten = torch.ops.aten

_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_SAME_AT_SAME_SHAPE = (aten.expand.default, aten.view.default, aten.clone.default)


@torch.library.custom_op("wgtorch::expert_linear", mutates_args=())
def expert_linear(x: torch.Tensor, weight: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = linear_in_torch(torch, x, weight, experts)
    return result


@expert_linear.register_fake
def _(x: torch.Tensor, weight: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def grouped_product(
    x: torch.Tensor, weight: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """`grouped_mm`, which torch traces only in bfloat16. Rows after the last group are zero."""
    if (x.dim(), weight.dim()) != (2, 3) or offs is None or bias is not None:
        return NotImplemented
    rows = torch.arange(x.shape[0], dtype=offs.dtype, device=x.device)
    groups, last = torch.searchsorted(offs, rows, right=True), weight.shape[0] - 1
    product = expert_linear(x, weight.transpose(1, 2), groups.clamp(max=last))
    return product.masked_fill((groups > last)[:, None], 0).to(out_dtype or x.dtype)


def grouped_products(graph: Graph) -> dict[Any, Any]:
    """Decompositions of those that a graph has. transformers has an operator of its own."""
    return {node.target: grouped_product for node in graph.nodes if str(node.target) in _GROUPED}


def read_weights_in_place(graph: Graph) -> None:
    """`bmm(weights[experts], x)` would first copy a whole matrix for each row."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        for side, (matrices, vectors) in enumerate((node.args, node.args[::-1])):
            length = vectors.meta["val"].shape[2 - side]
            if isinstance(length, int) and length == 1 and (found := _indexed(matrices)):
                weight, experts, turned = found
                call = calls_before(node)
                if turned != bool(side):
                    weight = call(aten.permute.default, weight, [0, 2, 1])
                x = call(aten.select.int, vectors, 2 - side, 0)
                product = call(torch.ops.wgtorch.expert_linear.default, x, weight, experts)
                replace(node, call(aten.unsqueeze.default, product, 2 - side))
                break


def _indexed(node: Any) -> tuple[Node, Node, bool] | None:
    """If it is `weight[experts]`, those two, and whether each matrix is then transposed."""
    turned = False
    while True:
        if node.target is aten.permute.default and list(node.args[1]) == [0, 2, 1]:
            turned = not turned
        elif node.target not in _SAME_AT_SAME_SHAPE or _shape(node) != _shape(node.args[0]):
            break
        node = node.args[0]
    if node.target is aten.index.Tensor and len(node.args[1]) == 1:
        weight, (experts,) = node.args
    elif node.target is aten.index_select.default and node.args[1] == 0:
        weight, _, experts = node.args
    else:
        return None
    stack, index = weight.meta["val"], experts.meta["val"]
    fixed = stack.dim() == 3 and all(isinstance(n, int) and n for n in stack.shape)
    numbered = index.dim() == 1 and index.dtype in (torch.int32, torch.int64)
    return (weight, experts, turned) if fixed and numbered and stack.is_floating_point() else None


def _shape(node: Node) -> list[str]:
    """As text, since comparing lengths that vary would assume the answer."""
    return [str(length) for length in node.meta["val"].shape]
