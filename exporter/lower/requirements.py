"""Calls that no program can hold, and the check of a lowered call's result against torch's."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.arguments import dtype_name
from wgtorch.exporter.fx.constant_folding import is_random, is_static
from wgtorch.exporter.fx.internals import pytree
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.program.builder import Ref

aten = torch.ops.aten


class UnsupportedError(WgtorchError):
    """The operator is refused whatever its shapes, unless it reads only constants."""


class DataDependentError(UnsupportedError):
    """The values of a tensor decide a number or a shape."""


def require_supported(node: Node, args: Sequence[Any], symbols: Symbols) -> None:
    name = str(node.target)
    if is_random(node):
        raise UnsupportedError(
            "it draws random numbers. Call module.eval(), or pass the noise in as an input, "
            "or draw it from a seed with wgtorch.randn or wgtorch.rand"
        )
    if node.target in (aten.view.dtype, aten.view_copy.dtype):
        raise UnsupportedError("reinterpreting bits as another dtype is not supported")
    if node.target is aten._local_scalar_dense.default:
        raise DataDependentError(
            "it turns a tensor into a Python number (.item()), which makes the graph "
            "data-dependent. Keep the value as a tensor"
        )
    if re.match(r"aten\._?upsample_(?!nearest)", name) and "float" not in str(args[0].dtype):
        raise UnsupportedError(
            "torch interpolates bytes in fixed point, and differently from one CPU to another. "
            "Call .float() first"
        )
    if node.target is aten.index.Tensor:
        dynamic = any(isinstance(index, Ref) and index.dtype == "bool" for index in args[1])
    else:
        tagged = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
        dynamic = tagged and None in map(symbols.shape, pytree.tree_leaves(node.meta.get("val")))
    if dynamic or (name == "torchvision.nms.default" and name not in OPERATORS):
        raise DataDependentError(
            "its result has a data-dependent shape, and shapes may follow only from the inputs'. "
            "Use torch.where or topk, or filter the results after the run"
        )


def used_results(node: Node) -> Any:
    """The traced value, less results that nothing reads: on CUDA those can have other shapes."""
    traced = node.meta.get("val")
    if not node.users or any(user.target is not operator.getitem for user in node.users):
        return traced
    used = {user.args[1] for user in node.users if user.users}
    return [item if at in used else None for at, item in enumerate(node.meta["val"])]


def checked(result: Any, traced: Any, symbols: Symbols) -> Any:
    """The result, once it is known to have the shapes and dtypes that torch gives it."""
    if isinstance(traced, list | tuple):
        results = list(result) if isinstance(result, list | tuple) else [result]
        require(len(results) == len(traced), f"{len(results)} results, but torch has {len(traced)}")
        return [
            checked(ours, theirs, symbols) for ours, theirs in zip(results, traced, strict=True)
        ]
    # An empty result is folded, so nothing reads it: batch norm's statistics, for one.
    if not isinstance(traced, torch.Tensor) or (is_static(traced) and traced.numel() == 0):
        return result
    require(result is not None, "a result that torch keeps for its backward pass is not computed")
    require(isinstance(result, Ref | torch.Tensor), "several results, but torch has one")
    dtype = result.dtype if isinstance(result, Ref) else dtype_name(result.dtype)
    shape = symbols.shape(traced) or traced.shape
    lengths = zip(result.shape, shape, strict=False)
    same = all(ours == theirs for ours, theirs in lengths if not isinstance(theirs, torch.SymInt))
    require(
        same and len(result.shape) == traced.dim() and dtype == dtype_name(traced.dtype),
        f"the kernel gives {dtype} {list(result.shape)}, "
        f"but torch gives {dtype_name(traced.dtype)} {list(shape)}",
    )
    return result
