"""Running the user's code on real tensors, and leaving no trace of the run."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from wgtorch.errors import call_foreign
from wgtorch.exporter.fx.internals import is_functorch_wrapped_tensor, pytree
from wgtorch.exporter.fx.snapshots import restored, save, save_global_generators
from wgtorch.exporter.trace.products import OPERATORS, Products

_UNINITIALISED = {
    *(torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted),
    *(torch.Tensor.new_empty, torch.Tensor.new_empty_strided),
}
_ONLY_READ = {
    *(F.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.Tensor.is_floating_point),
    torch.Tensor.__len__,
    *(torch.Tensor.dtype.__get__, torch.Tensor.device.__get__, torch.Tensor.shape.__get__),  # type: ignore[attr-defined]
}
"""These see nearly all of a model's weights, which would otherwise be held twice."""


class Journal(TorchFunctionMode):
    """Copies each tensor and generator that comes from outside the run, before its first use.

    Any mode also turns off the transformer layers' fast path, as tracing does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        """Those of the results."""
        self.off_cpu = False
        self.products: Products | None = None
        """If given, it is told of each."""
        self._known = WeakIdKeyDictionary()
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in () if _only_reads(func, kwargs or {}) else pytree.tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.Generator):
                self._generators.append((leaf, leaf.get_state()))
            elif is_dense(leaf) and leaf not in self._known:
                self._known[leaf] = True
                self._tensors.append((leaf, leaf.data, leaf.detach().clone()))
        result = call_foreign(func, *args, **(kwargs or {}))
        if self.products and func in OPERATORS and is_dense(result):
            self.products.keep(OPERATORS[func], args, kwargs or {}, result)
        if func in _UNINITIALISED:  # As in a program.
            result.detach().zero_()
        for leaf in filter(is_dense, pytree.tree_leaves(result)):
            self._known[leaf] = True
            self.dtypes.add(leaf.dtype)
            self.off_cpu |= not leaf.is_cpu
        return result

    def undo(self) -> None:
        # Last first: where two share memory, the earlier copy is the untouched one.
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        for tensor, memory, contents in reversed(self._tensors):
            if _placement(tensor) != _placement(memory):
                tensor.data = memory
            if not (torch.equal(memory, contents) or _same_with_nan(memory, contents)):
                memory.copy_(contents)


@contextlib.contextmanager
def undisturbed(*objects: Any) -> Iterator[Journal]:
    """Afterwards the objects, every tensor that was used, and random state are as they were."""
    journal = Journal()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    with (
        restored([*save(objects), *save_global_generators()]),
        torch.random.fork_rng(devices=gpus),
        warnings.catch_warnings(action="ignore"),  # Tracing gives the module's warnings.
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        try:
            with journal:
                yield journal
        finally:
            journal.undo()


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor with data."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    special = value.is_meta or value.is_nested or value.is_quantized
    wrapped = is_functorch_wrapped_tensor(value)  # Inside vmap.
    return value.layout == torch.strided and not (special or wrapped)


def _only_reads(func: Any, kwargs: dict[str, Any]) -> bool:
    if func is F.embedding:
        return kwargs.get("max_norm") is None
    return func in _ONLY_READ and "out" not in kwargs


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _same_with_nan(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
