"""The attention function that a packed step gives transformers, and the KV cache behind it.

The model's own cache keeps nothing and its mask is only a token, so the keys and values that reach
the function are those of the step alone, in their final form.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer

from wgtorch.errors import require
from wgtorch.exporter.custom_ops.cache import cached_attention, write_cache
from wgtorch.exporter.fx.patches import transformers_implementation
from wgtorch.exporter.generation.positions import Past
from wgtorch.program.capacity import Extent

_NAME = "wgtorch"
_run: contextvars.ContextVar[_Run] = contextvars.ContextVar("run")


class Window(NamedTuple):
    """A `length` of 0 is none. One that is `chunked` starts again at each multiple of it."""

    length: int = 0
    chunked: bool = False


_NO_WINDOW = Window()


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
        self.last_keys: Tensor | None = None

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        self.window, self.last_keys = getattr(layer, "sliding_window", None), keys
        return keys, values

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        own = places()
        return self._length if own is None else Past(self._length, own[:, 1])

    def get_mask_sizes(self, query_length: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self._length + query_length, 0


class _Layer(torch.nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, key: Tensor, value: Tensor, window: Window, ring: int, entries: int) -> None:
        super().__init__()
        (self.window, self.chunked), self.ring = window, ring
        for name, like in (("keys", key), ("values", value)):
            self.register_buffer(name, like.new_zeros(entries, *like.shape[1:]))


class KeptAttention(torch.nn.ModuleList):
    """A cache for each call of attention, unless it shares an earlier one's keys and values.

    The first call of the model makes them, so that one must not be traced. `limit` is lowered to
    any window that transformers applies by forgetting, and not by a mask.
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
    def over(self, model: Any, places: Tensor, cache: Any) -> Iterator[None]:
        """For one call of the model, whose cache is a `PassingCache` or a pair of them."""
        own = getattr(cache, "self_attention_cache", cache)
        run = _Run(self, places, own, getattr(cache, "cross_attention_cache", None))
        with contextlib.ExitStack() as stack:
            stack.callback(_run.reset, _run.set(run))
            stack.enter_context(transformers_implementation(model, "attn", _NAME))
            yield

    def add(self, key: Tensor, value: Tensor, window: Window) -> int:
        ring = window.length and window.length + self._chunk
        self.append(_Layer(key, value, window, ring, Extent(ring=ring).entries(*self._room)))
        return len(self) - 1


@dataclass
class _Run:
    kept: KeptAttention
    places: Tensor
    cache: PassingCache
    across: PassingCache | None
    """What cross-attention is given for a cache."""
    calls: int = 0
    is_by_distance: bool = False
    caches: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    masks: list[tuple[Tensor, Window | None]] = field(default_factory=list)
    """Each with its window, or None if it is not causal within one."""
    seen: dict[tuple[int, int, Window], tuple[int, Tensor, Tensor]] = field(default_factory=dict)
    """Each layer, by the ids of the keys and values that it was made for and by its window."""

    def meet(self, query: Tensor, key: Tensor, value: Tensor, window: Window) -> None:
        shapes = {(t.dim(), *t.shape[::2]) for t in (query, key, value)}
        alike = shapes == {(4, 1, len(self.places))} and key.shape[1] == value.shape[1]
        require(alike, "its attention is not over its own tokens")
        kept = self.kept
        window = window if window.length < kept.limit else _NO_WINDOW
        if (forgets := self.cache.window) and not 0 < window.length <= forgets:
            kept.limit = min(kept.limit, forgets)
        self.cache.window = None
        if (identity := (id(key), id(value), window)) not in self.seen:
            self.seen[identity] = kept.add(_by_token(key), _by_token(value), window), key, value
        kept.calls.append(self.seen[identity][0])


def places() -> Tensor | None:
    """Those of the packed step that is running, if one is."""
    run = _run.get(None)
    return run.places if run else None


def by_distance(table: Tensor) -> Tensor:
    """Say that the model's `position_bias` is such a table as `attend` takes."""
    _run.get().is_by_distance = True
    return table


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Window = _NO_WINDOW,
    *,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Operands are [1, heads, tokens, features], and the result has the tokens before the heads.

    `bias` is [1, heads, tokens or 1, distances]. ops/cached_attention.py explains it.
    """
    run = _run.get()
    if not run.kept.settled:
        run.meet(query, key, value, window)
    number, run.calls = run.kept.calls[run.calls], run.calls + 1
    layer: Any = run.kept[number]
    if number not in run.caches:
        entries = (layer.keys, _by_token(key), layer.values, _by_token(value))
        run.caches[number] = keys, values = write_cache(run.places, layer.ring, *entries)
        layer.keys.copy_(keys)
        layer.values.copy_(values)
    keys, values = run.caches[number]
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    sinks = None if sinks is None else sinks.flatten().to(values.dtype)
    bias = None if bias is None else _by_token(bias).to(values.dtype).expand(query.shape[2], -1, -1)
    operands = (t.to(values.dtype) for t in (_by_token(query), keys, values))
    options = layer.ring, layer.window, scale, float(cap or 0), sinks, bias, layer.chunked
    result: Tensor = cached_attention(*operands, run.places, *options)
    return result[None]


def _mask(*, mask_function: Callable[..., Tensor], device: Any = None, **given: Any) -> Tensor:
    run, token = _run.get(), torch.zeros(1, 1, 1, 1, device=device)
    if not run.kept.settled:
        length = given.get("local_size") or 0
        queries = torch.tensor([[0, 1, 2, length, length + 1, 2 * length + 5]], device=device).T
        keys, first = torch.arange(2 * length + 8, device=device)[None], queries[:1]
        starts = {Window(length): (queries - length + 1) * bool(length)}
        starts |= {Window(length, chunked=True): queries // length * length} if length else {}
        seen = None if given.get("use_vmap") else mask_function(first, first, queries, keys)
        masks = {window: (start <= keys) & (keys <= queries) for window, start in starts.items()}
        fitting = (each for each in masks if seen is not None and (seen == masks[each]).all())
        run.masks.append((token, next(fitting, None)))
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
    run, window = _run.get(), _NO_WINDOW
    if run.across is not None and key is run.across.last_keys:
        if not run.kept.settled:
            biased = position_bias is not None and position_bias.any()
            require(not (biased or softcap) and s_aux is None, "its cross-attention is not plain")
        grouped = query.shape[1] != key.shape[1]
        result = scaled_dot_product_attention(query, key, value, scale=scaling, enable_gqa=grouped)
        return result.transpose(1, 2), None
    if not run.kept.settled:
        listed = position_bias is None or run.is_by_distance
        require(listed, "its attention has a bias for each pair of positions")
        found = next((each for token, each in run.masks if token is attention_mask), None)
        require(found is not None, "its attention has a mask of its own")
        window = found or window
    options: Any = {"scale": scaling, "cap": softcap, "sinks": s_aux, "bias": position_bias}
    return attend(query, key, value, window, **options), None


def _by_token(operand: Tensor) -> Tensor:
    return operand[0].transpose(0, 1)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
