"""Gives Python the values of traced tensors that depend only on the model's constants.

While it is traced, a tensor has no data. But the graph so far says how it was made, and that part
of the graph can be run on the real weights.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from wgtorch.errors import call_foreign
from wgtorch.exporter.fx.arguments import named_arguments
from wgtorch.exporter.fx.constant_folding import is_random, read_for_shape
from wgtorch.exporter.fx.internals import (
    DisableTorchFunction,
    FakeTensor,
    proxy_tensor,
    pytree,
    without_dispatch_modes,
)

_NEED_DATA = {
    *("__bool__", "__int__", "__index__", "__float__", "__contains__", "__array__"),
    *("item", "tolist", "numpy", "is_nonzero", "equal", "allclose"),
    *("nonzero", "argwhere", "where", "masked_select", "unique", "unique_consecutive"),
    *("bincount", "repeat_interleave", "one_hot", "__getitem__"),
}
"""The functions whose result, or its shape, may depend on the values of their arguments."""
_MAY_HAVE_FIXED_SHAPE = ("where", "__getitem__")


class ConstantValues(TorchFunctionMode):
    """`weights` pairs each traced parameter and buffer with the real one, by name."""

    def __init__(self, weights: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__()
        self._weights = {_placement(traced): real for traced, real in weights.values()}
        self._memories = {name: _memory(traced) for name, (traced, _) in weights.items()}
        self._read: set[int] = set()

    def stale(self) -> set[str]:
        """The weights that were taken for constants, and that the graph has changed since."""
        if not self._read:
            return set()
        changed = {memory for node in _tracer().graph.nodes for memory in _written(node)}
        return {name for name, memory in self._memories.items() if memory in self._read & changed}

    def are_same(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Whether they hold the same values on every input, but for rounding."""
        with contextlib.suppress(_Unknown):
            if first is not second and (first.shape, first.dtype) == (second.shape, second.dtype):
                return bool(self._computed(torch.allclose, (first, second, 1e-6, 0), {}))
        return first is second

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _NEED_DATA and (name not in _MAY_HAVE_FIXED_SHAPE or _selects(args, kwargs)):
            with contextlib.suppress(_Unknown):
                return self._computed(func, args, kwargs)
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], self._index(args[1]), *args[2:])
        elif not name.endswith("_"):  # A method's own tensor may be what its result is a view of.
            own = int(hasattr(torch.Tensor, name))
            args = (*args[:own], *map(self._as_size, args[own:]))
            kwargs = {k: v if k == "out" else self._as_size(v) for k, v in kwargs.items()}
        return call_foreign(func, *args, **kwargs)

    def _computed(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._value, (args, kwargs))
        with _untraced():
            result = call_foreign(func, *args, **kwargs)
        return pytree.tree_map_only(torch.Tensor, _traced, result)

    def _as_size(self, argument: Any) -> Any:
        """A tensor that is made from a number can be read again, as a size would be."""
        if type(argument) in (list, tuple):
            return type(argument)(map(self._as_size, argument))
        if isinstance(argument, FakeTensor) and argument.dim() == 0 and _is_whole(argument):
            with contextlib.suppress(_Unknown):
                return _traced(self._value(argument))
        return argument

    def _index(self, index: Any) -> Any:
        """With the positions that each constant mask chooses in its place."""
        if isinstance(index, list):
            return index
        items: list[Any] = []
        for item in index if isinstance(index, tuple) else [index]:
            if isinstance(item, slice):
                item = slice(*map(self._as_size, (item.start, item.stop, item.step)))
            is_mask = isinstance(item, torch.Tensor) and item.dtype == torch.bool and item.dim()
            with contextlib.suppress(_Unknown):
                if is_mask:
                    items += self._computed(torch.where, (item,), {})
                    continue
            items.append(self._as_size(item))
        return tuple(items)

    def _value(self, tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, FakeTensor):
            return tensor
        tracer = _tracer()
        if (slot := proxy_tensor.get_proxy_slot(tensor, tracer, None)) is None:
            raise _Unknown
        values: dict[Node, Any] = {}
        read: set[int] = set()
        with _untraced():
            for node, hollow in _history(slot.proxy.node):
                if node.op == "placeholder":
                    values[node] = self._weight(node)
                    read.update(_memories(node))
                elif node.op == "get_attr":
                    values[node] = _data(getattr(tracer.root, str(node.target))).clone()
                else:
                    given = values | {each: _blank(each.meta["val"]) for each in hollow}
                    args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
                    values[node] = call_foreign(node.target, *args, **kwargs)  # type: ignore[arg-type]
        self._read |= read
        return values[slot.proxy.node]

    def _weight(self, node: Node) -> torch.Tensor:
        traced = node.meta.get("val")
        if not isinstance(traced, torch.Tensor) or _placement(traced) not in self._weights:
            raise _Unknown
        return self._weights[_placement(traced)]


class _Unknown(Exception):
    """A value depends on the inputs, on state, or on chance."""


def _history(wanted: Node) -> list[tuple[Node, list[Node]]]:
    """The nodes that make a value or write to its memory, each with the inputs whose shape will do.

    A write through a view is not among the inputs of those that later read its base.
    """
    needed, memories, written = {wanted}, set(_memories(wanted)), set[int]()
    history = []
    for node in reversed(wanted.graph.nodes):
        writes = set(_written(node))
        if node in needed or writes & memories:
            written |= writes
            is_state = node.op != "call_function" and written.intersection(_memories(node))
            if is_state or is_random(node):
                raise _Unknown
            hollow = read_for_shape(node)
            sources = [source for source in node.all_input_nodes if source not in hollow]
            needed.update(sources)
            memories.update(memory for source in sources for memory in _memories(source))
            history.append((node, hollow))
    return history[::-1]


def _written(node: Node) -> Iterator[int]:
    for parameter, given in named_arguments(node):
        if parameter.alias_info and parameter.alias_info.is_write:
            for target in pytree.tree_leaves(given):
                yield from _memories(target) if isinstance(target, Node) else ()


def _memories(node: Node) -> list[int]:
    results = pytree.tree_leaves(node.meta.get("val"))
    return [_memory(result) for result in results if isinstance(result, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _placement(tensor: torch.Tensor) -> str:
    return f"{_memory(tensor)} {tensor.storage_offset()} {tuple(tensor.shape)} {tensor.stride()}"


def _selects(args: Any, kwargs: Any) -> bool:
    """Whether it is `where(mask)` or `x[mask]`."""
    last = args[-1] if args else None
    return len(args) <= 2 and not kwargs and getattr(last, "dtype", None) == torch.bool


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _tracer() -> Any:
    if (mode := proxy_tensor.get_proxy_mode()) is None:
        raise _Unknown
    return mode.tracer


def _data(tensor: Any) -> torch.Tensor:
    if isinstance(tensor, FakeTensor) or not isinstance(tensor, torch.Tensor):
        raise _Unknown
    return tensor


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


def _traced(real: torch.Tensor) -> torch.Tensor:
    with _untraced():
        numbers, shape, dtype, device = real.tolist(), real.shape, real.dtype, real.device
    tensor = torch.tensor(numbers, dtype=dtype, device=device)
    return tensor if tensor.shape == shape else tensor.reshape(shape)


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with DisableTorchFunction(), without_dispatch_modes(), torch.no_grad():
        yield
