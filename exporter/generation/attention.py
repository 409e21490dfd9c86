"""The attention function that a packed step gives transformers, and the KV cache behind it.

The model's own cache keeps nothing and its mask is only a token, so the keys and values that reach
the function are those of the step alone, in their final form.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer

from wgtorch.errors import require
from wgtorch.exporter.custom_ops.cache import cached_attention, write_cache
from wgtorch.exporter.fx.patches import transformers_implementation
from wgtorch.exporter.generation.stand_ins.attention import indexer_budget
from wgtorch.program.capacity import Extent

_NAME = "wgtorch"
_run: contextvars.ContextVar[_Run] = contextvars.ContextVar("run")


class PassingCache(DynamicCache):  # type: ignore[misc]
    """It says that it holds `length` tokens, and hands back what it is given."""

    def __init__(self, config: Any, length: int = 0) -> None:
        super().__init__(config=config)
        # Within its budget sparse attention is dense, and its indexer keeps nothing.
        self.layers: list[Any] = [
            DynamicLayer() if type(layer).__name__ == "DynamicCompressedLayer" else layer
            for layer in self.layers
        ]
        self._length = length
        self.window: int | None = None
        """What transformers would keep of the layer that was last updated."""

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        self.window = getattr(layer, "sliding_window", None)
        return keys, values

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self._length + query_length, 0


class _Layer(torch.nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, key: Tensor, value: Tensor, window: int, ring: int, entries: int) -> None:
        super().__init__()
        self.window, self.ring = window, ring
        for name, like in (("keys", key), ("values", value)):
            self.register_buffer(name, like.new_zeros(entries, *like.shape[1:]))


class KeptAttention(torch.nn.ModuleList):
    """A cache for each call of attention, unless it shares an earlier one's keys and values.

    The first call of the model makes them, so that one must not be traced. `limit` is lowered to
    any window that transformers applies by forgetting, and not by a mask, and to the number of keys
    that sparse attention keeps.
    """

    def __init__(self, limit: int, chunk: int, context: int, slots: int) -> None:
        super().__init__()
        self.limit, self._chunk, self._room = limit, chunk, (context, slots)
        self.calls: list[int] = []
        """The layer of each."""
        self.settled = False

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__()

    def settle(self) -> None:
        """After the first call."""
        self.settled = True
        for buffer in self.buffers():
            buffer.zero_()

    @contextlib.contextmanager
    def over(self, model: Any, places: Tensor, cache: PassingCache) -> Iterator[None]:
        """For one call of the model."""
        if not self.settled:
            self.limit = min(self.limit, indexer_budget(model) or self.limit)
        with contextlib.ExitStack() as stack:
            stack.callback(_run.reset, _run.set(_Run(self, places, cache)))
            stack.enter_context(transformers_implementation(model, "attn", _NAME))
            yield

    def add(self, key: Tensor, value: Tensor, window: int) -> int:
        ring = window and window + self._chunk
        self.append(_Layer(key, value, window, ring, Extent(ring=ring).entries(*self._room)))
        return len(self) - 1


@dataclass
class _Run:
    kept: KeptAttention
    places: Tensor
    cache: PassingCache
    calls: int = 0
    caches: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    masks: list[tuple[Tensor, int | None]] = field(default_factory=list)
    """Each with its window, or None if it is neither causal nor a sliding window."""
    seen: dict[tuple[int, int, int], tuple[int, Tensor, Tensor]] = field(default_factory=dict)
    """Each layer, by the ids of the keys and values that it was made for and by its window."""

    def meet(self, key: Tensor, value: Tensor, mask: Any) -> None:
        kept, window = self.kept, next((n for own, n in self.masks if own is mask), None)
        require(window is not None, "its attention has a mask of its own")
        window = window if window and window < kept.limit else 0
        if (forgets := self.cache.window) and not 0 < window <= forgets:
            kept.limit = min(kept.limit, forgets)
        self.cache.window = None
        if (identity := (id(key), id(value), window)) not in self.seen:
            self.seen[identity] = kept.add(_by_token(key), _by_token(value), window), key, value
        kept.calls.append(self.seen[identity][0])


def _mask(*, mask_function: Callable[..., Tensor], device: Any = None, **given: Any) -> Tensor:
    run, token = _run.get(), torch.zeros(1, 1, 1, 1, device=device)
    if not run.kept.settled:
        window = given.get("local_size") or 0
        queries = torch.tensor([[0, 1, 2, window, window + 1, 2 * window + 5]], device=device).T
        keys, first = torch.arange(2 * window + 8, device=device)[None], queries[:1]
        expected = (keys <= queries) & ((keys > queries - window) | (not window))
        plain = not given.get("use_vmap")
        plain = plain and bool((mask_function(first, first, queries, keys) == expected).all())
        run.masks.append((token, window if plain else None))
    return token


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Operands are [1, heads, tokens, features], and the result has the tokens before the heads."""
    run = _run.get()
    if not run.kept.settled:
        shapes = {(t.dim(), *t.shape[::2]) for t in (query, key, value)}
        alike = shapes == {(4, 1, len(run.places))} and key.shape[1] == value.shape[1]
        require(alike, "its attention is not over its own tokens")
        require(position_bias is None, "its attention has a bias for each pair of positions")
        run.meet(key, value, attention_mask)
    number, run.calls = run.kept.calls[run.calls], run.calls + 1
    layer: Any = run.kept[number]
    if number not in run.caches:
        entries = (layer.keys, _by_token(key), layer.values, _by_token(value))
        run.caches[number] = keys, values = write_cache(run.places, layer.ring, *entries)
        layer.keys.copy_(keys)
        layer.values.copy_(values)
    keys, values = run.caches[number]
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    sinks = None if s_aux is None else s_aux.flatten().to(values.dtype)
    operands = (t.to(values.dtype) for t in (_by_token(query), keys, values))
    options = layer.ring, layer.window, scale, float(softcap or 0), sinks
    return cached_attention(*operands, run.places, *options)[None], None


def _by_token(operand: Tensor) -> Tensor:
    return operand[0].transpose(0, 1)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
