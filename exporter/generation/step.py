"""One step of generation as a module with state: the model's own code, around our cache."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from wgtorch.errors import require
from wgtorch.exporter.fx.patches import transformers_implementation
from wgtorch.exporter.generation.rope import Rope
from wgtorch.program.generation import RopeSwitch

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class _Kept(torch.nn.Module):
    """One layer's keys and values, with a row for every position."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, layer: Any, rows: int) -> None:
        super().__init__()
        self.window: int | None = getattr(layer, "sliding_window", None)
        for name in ("keys", "values"):
            like = getattr(layer, name)
            self.register_buffer(name, like.new_zeros(*like.shape[:-2], rows, like.shape[-1]))


class _KeptLayer(DynamicLayer):  # type: ignore[misc]
    """A sliding window keeps every row too. The model's mask hides those outside it."""

    def __init__(self, kept: _Kept, past: int) -> None:
        super().__init__()
        self._kept, self.is_initialized = kept, True
        self._show(past)

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        for buffer, new in ((self._kept.keys, keys), (self._kept.values, values)):
            buffer.narrow(-2, self._length, new.shape[-2]).copy_(new)
        self._show(self._length + keys.shape[-2])
        return self.keys, self.values

    def get_seq_length(self, *args: Any) -> int:
        return self._length

    def _show(self, length: int) -> None:
        self._length = length
        self.keys, self.values = (b.narrow(-2, 0, length) for b in self._kept.buffers())


class Step(torch.nn.Module):
    """wgtorch/program/generation.py describes the inputs and the output."""

    def __init__(self, model: Any, context: int, chunk: int, source: torch.Tensor | None) -> None:
        super().__init__()
        self.model, self._last_position = model, context - 1
        self._tokens = "input_ids" if source is None else "decoder_input_ids"
        self._positions = positions_argument(model)
        parameters = inspect.signature(model.forward).parameters
        self._only_last = "logits_to_keep" in parameters
        self._cache = "cache" if "cache" in parameters else "past_key_values"
        probe = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
        self.rope = Rope(model, context)
        with torch.no_grad(), self.rope.at(None):
            result = self._call(probe, source)
        # Any start may go with any length, so there is room for a chunk past the context.
        self.cache = torch.nn.ModuleList(
            _Kept(layer, context + chunk) if layer else None  # type: ignore[misc]
            for layer in _attention_layers(type(model).__name__, result.get(self._cache))
        )
        switch = self.rope.switch
        self.rope_switch = RopeSwitch(switch, self._rereads_past(switch)) if switch else None

    def forward(
        self,
        tokens: torch.Tensor,
        start: torch.Tensor,
        source: torch.Tensor | None = None,
        total: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        past = start.shape[0] - 1
        cache = self._cache_of(past)
        if source is not None:
            cache = EncoderDecoderCache(cache, DynamicCache())
        given, length = {self._cache: cache}, None
        if self._positions or self.rope_switch:
            positions = torch.arange(tokens.shape[1], device=tokens.device) + past
        if self._positions:
            given[self._positions] = positions.clamp(max=self._last_position)[None]
        if self.rope_switch:
            length = positions[-1:] + 1
            length = length if total is None else length.maximum(total)
        with self.rope.at(length):
            return {"logits": self._call(tokens, source, **given).logits[:, -1].float()}

    def windowed_values(self) -> list[tuple[int, torch.Tensor]]:
        """The length and the kept values of each layer that has a sliding window."""
        layers = (kept for kept in self.cache if isinstance(kept, _Kept))
        return [(kept.window, kept.values) for kept in layers if kept.window]

    def _cache_of(self, past: int) -> Any:
        cache = DynamicCache()
        cache.layers = [
            _KeptLayer(kept, past) if isinstance(kept, _Kept) else DynamicLayer()
            for kept in self.cache
        ]
        return cache

    def _rereads_past(self, switch: int) -> bool:
        """Phi's generate() drops its cache there. Other models' keep the keys that they have."""
        tokens = torch.zeros(1, switch + 1, dtype=torch.int64, device=self.model.device)
        given = {self._cache: self._cache_of(switch)}
        return self.model.prepare_inputs_for_generation(tokens, **given).get(self._cache) is None

    def _call(self, tokens: torch.Tensor, source: torch.Tensor | None, **given: Any) -> Any:
        given |= {self._tokens: tokens} | ({"logits_to_keep": 1} if self._only_last else {})
        if source is not None:
            given[self.model.main_input_name] = source
        return self.model(**given, use_cache=True, return_dict=True)


def positions_argument(model: Any) -> str | None:
    name = "decoder_position_ids" if model.config.is_encoder_decoder else "position_ids"
    return name if name in inspect.signature(model.forward).parameters else None


def eager_attention(model: Any) -> AbstractContextManager[None]:
    """Spelled out, attention has its soft caps, sinks and biases, and no branch on a length."""
    return transformers_implementation(model, "attn", "eager")


def _attention_layers(name: str, cache: Any) -> Sequence[Any]:
    """The layers of the cache that the model made for itself. One that it left empty is None."""
    cache = getattr(cache, "self_attention_cache", cache)
    layers = getattr(cache, "layers", ())
    kinds = {type(layer).__name__ for layer in layers} - {*_PLAIN_LAYERS, "DummyLayer"}
    kinds = kinds if type(cache) is DynamicCache else {type(cache).__name__}
    require(
        cache is not None,
        f"{name} returns no key-value cache: it is recurrent, or it is not set up as a decoder",
    )
    require(
        not kinds,
        f"{name} keeps a {' and a '.join(sorted(kinds))} between tokens, and a generator can keep "
        "only attention's keys and values",
    )
    filled = [layer if getattr(layer, "keys", None) is not None else None for layer in layers]
    require(any(filled), f"{name} leaves its key-value cache empty")
    return filled
