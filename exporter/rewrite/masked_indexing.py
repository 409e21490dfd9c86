"""Indexing that torch traces with a data-dependent number or shape, restated without one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from wgtorch.exporter.fx.editing import calls_before, replace
from wgtorch.exporter.fx.internals import symbolic_shapes

aten = torch.ops.aten

_ALSO_POINTWISE = (aten._to_copy, aten.alias, aten.clone, aten.floor_divide, aten.full_like)


def restate_selections(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.select.int, aten.select_scatter.default):
            _index_by_tensor(node)
        elif node.target is aten.index_put.default:
            _update_under_mask(node)


def _index_by_tensor(node: Any) -> None:
    """`x[:, i]`, where `i` is a tensor of one integer."""
    x, *source, dim, item = node.args
    if getattr(item, "target", None) is not aten._local_scalar_dense.default:
        return
    call, like = calls_before(node), x.meta["val"]
    index = call(aten._to_copy.default, item.args[0], dtype=torch.int64)
    indices = [*[None] * (dim % like.dim()), call(aten.view.default, index, [1])]
    if source:
        values = call(aten._to_copy.default, *source, dtype=like.dtype)
        values = call(aten.unsqueeze.default, values, dim)
        replace(node, call(aten.index_put.default, x, indices, values))
    else:
        replace(node, call(aten.select.int, call(aten.index.Tensor, x, indices), dim, 0))


def _update_under_mask(node: Any) -> None:
    """`y[mask] = f(x[mask])`, for a pointwise `f`, is `where(mask, f(x), y)`."""
    target, indices, values, *accumulate = node.args
    (*skipped, mask), like = indices, target.meta["val"]
    if any(skipped) or mask is None or mask.meta["val"].dtype != torch.bool:
        return
    after = like.dim() - len(skipped) - mask.meta["val"].dim()
    steps: dict[Any, None] = {}

    def follows(each: Any) -> bool:
        traced = each.meta["val"]
        if not isinstance(traced, torch.Tensor) or each in steps:
            return each in steps or not symbolic_shapes.free_unbacked_symbols(traced)
        if not symbolic_shapes.free_unbacked_symbols(
            traced.shape
        ):  # It must be the same for all that is chosen.
            return traced.dim() <= after or (traced.dim() == after + 1 and traced.shape[0] == 1)
        if each.target is aten.index.Tensor:
            fits = _same(each.args[1], indices) and each.args[0].meta["val"].dim() == like.dim()
        else:
            fits = _is_pointwise(each) and all(map(follows, each.all_input_nodes))
        steps[each] = None
        return fits

    if not follows(values) or not steps:
        return
    call, whole = calls_before(node), dict[Node, Node]()
    for _ in range(after):
        mask = call(aten.unsqueeze.default, mask, -1)

    def operand(each: Node, result: torch.Tensor) -> Node:
        """What was not chosen must not make an integer overflow, or be divided by zero."""
        if each not in whole or result.is_floating_point() or result.dtype == torch.bool:
            return whole.get(each, each)
        one = call(aten.full.default, [], 1, dtype=each.meta["val"].dtype, device=like.device)
        return call(aten.where.self, mask, whole[each], one)

    for step in steps:
        if step.target is aten.index.Tensor:
            whole[step] = step.args[0]
        else:
            given: Any = map_arg(
                (step.args, step.kwargs), partial(operand, result=step.meta["val"])
            )
            whole[step] = call(step.target, *given[0], **given[1])
    new = call(aten._to_copy.default, whole[values], dtype=like.dtype)
    new = call(aten.add.Tensor, target, new) if any(accumulate) else new
    replace(node, call(aten.where.self, mask, new, target))


def _is_pointwise(node: Any) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return tagged or getattr(node.target, "overloadpacket", None) in _ALSO_POINTWISE


def _same(first: Any, second: Any) -> bool:
    """Whether two arguments are computed alike, as when `x > 0` is written twice."""
    if isinstance(first, Node) and isinstance(second, Node) and first is not second:
        alike = _is_pointwise(first) and first.target == second.target
        return alike and first.kwargs == second.kwargs and _same(first.args, second.args)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return type(first) is type(second) and first == second
