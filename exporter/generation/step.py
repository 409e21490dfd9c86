"""One step of generation as a module with state: the model's own code, around our cache.

wgtorch/program/steps.py describes the two kinds of step.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.patches import transformers_implementation
from wgtorch.exporter.generation.attention import KeptAttention, PassingCache
from wgtorch.exporter.generation.recurrence import Recurrence
from wgtorch.exporter.generation.rope import Rope
from wgtorch.exporter.generation.stand_ins.attention import indexer_budget
from wgtorch.program.capacity import SNAPSHOTS, Extent
from wgtorch.program.generation import RopeSwitch
from wgtorch.program.steps import PLACES, ROWS, SOURCE, START, TOKENS, TOTAL, Row, step_inputs

_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_RECURRENT_LAYERS = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class RecurrentError(WgtorchError):
    """Only a packed step can keep such a model's state."""


class Step(torch.nn.Module):
    """`limit` is the longest text that it may be given, and `context` what its buffers hold."""

    names: tuple[str, ...]
    """Of its inputs."""
    rope_switch: RopeSwitch | None

    def __init__(self, model: Any, limit: int, chunk: int, context: int, slots: int = 1) -> None:
        super().__init__()
        self.model, self.limit, self.chunk, self.context = model, limit, chunk, context
        self._tokens = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        self._positions = positions_argument(model)
        parameters = inspect.signature(model.forward).parameters
        self._picks_logits = "logits_to_keep" in parameters
        self._cache = "cache" if "cache" in parameters else "past_key_values"
        self.rope = Rope(model, limit)
        self.recurrence = Recurrence(model, slots * SNAPSHOTS)

    def inputs(
        self, tokens: Any, rows: Sequence[Row], total: int = 0, source: Any = None
    ) -> dict[str, torch.Tensor]:
        arrays = step_inputs(self.names, tokens, rows, self.context, total, source)
        pairs = zip(self.names, arrays, strict=True)
        return {name: torch.as_tensor(array, device=self.model.device) for name, array in pairs}

    def read(self, *given: Any, **named: Any) -> torch.Tensor:
        """The logits after `inputs`."""
        logits: torch.Tensor = self(**self.inputs(*given, **named))["logits"]
        return logits

    def windows(self) -> Collection[int]:
        raise NotImplementedError

    def extents(self) -> Collection[Extent]:
        return ()

    def _switch(self, cache: Any) -> RopeSwitch | None:
        """Phi's generate() drops its cache there. Other models' keep the keys that they have."""
        if not (switch := self.rope.switch):
            return None
        tokens = torch.zeros(1, switch + 1, dtype=torch.int64, device=self.model.device)
        prepared = self.model.prepare_inputs_for_generation(tokens, **{self._cache: cache(switch)})
        return RopeSwitch(switch, prepared.get(self._cache) is None)

    def _call(self, tokens: torch.Tensor, kept: Any, **given: Any) -> Any:
        given |= {self._tokens: tokens} | ({"logits_to_keep": kept} if self._picks_logits else {})
        return self.model(**given, use_cache=True, return_dict=True)


class PackedStep(Step):
    """The model takes the rows for one text. Only our operators mix its tokens.

    With an encoder, all the rows attend to one `source`, of which this is an example.
    """

    def __init__(
        self, model: Any, limit: int, chunk: int, context: int, slots: int = 1, source: Any = None
    ) -> None:
        super().__init__(model, limit, chunk, context, slots)
        kinds = {type(layer).__name__ for layer in PassingCache(model.config).layers}
        _require_known(type(model).__name__, kinds - _PLAIN_LAYERS - _RECURRENT_LAYERS)
        dense = min(limit, indexer_budget(model) or limit)
        self.cache = KeptAttention(dense, chunk, context, slots)
        self.claimed = 0
        """The length that the model is told its cache has, which must make no difference."""
        self.rope_switch = self._switch(lambda length: PassingCache(model.config, length))
        self.names = (TOKENS, PLACES, ROWS, *[SOURCE] * (source is not None))
        self.names += (TOTAL,) * bool(self.rope_switch)
        if source is not None:
            self._known = _remembering(model.get_encoder(), source)
        with torch.no_grad():
            self.read([0, 0], [Row(0, 0, 2, -1, -1)], 0, source)
        self.cache.settle()
        keeps = len(self.cache) or self.recurrence.used
        require(keeps, f"{type(model).__name__} keeps nothing between tokens")

    def forward(
        self,
        tokens: torch.Tensor,
        places: torch.Tensor,
        rows: torch.Tensor,
        source: torch.Tensor | None = None,
        total: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        cache: Any = PassingCache(self.model.config, self.claimed)
        given: dict[str, Any] = {}
        if source is not None:
            cache = EncoderDecoderCache(cache, PassingCache(self.model.config))
            encoder = self.model.get_encoder()
            given["encoder_outputs"] = self._known(source) or encoder(source, return_dict=True)
        given[self._cache] = cache
        if self._positions:
            given[self._positions] = places[None, :, 1]
        lasts = last_tokens(tokens, rows)
        with (
            self.rope.at(total),
            self.recurrence.over(rows[:, :4]),
            self.cache.over(self.model, places, cache),
        ):
            logits = self._call(tokens, lasts, **given).logits[0]
        return {"logits": (logits if self._picks_logits else logits[lasts]).float()}

    def windows(self) -> Collection[int]:
        return {layer.window for layer in self.cache if layer.window}

    def extents(self) -> Collection[Extent]:
        rings = {Extent(ring=layer.ring) for layer in self.cache}
        return rings | ({Extent(recurrent=True)} if self.recurrence.used else set())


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


class SizedStep(Step):
    """The model's own attention reads the cache, so it may compute that in any way."""

    def __init__(self, model: Any, limit: int, chunk: int, source: torch.Tensor | None) -> None:
        super().__init__(model, limit, chunk, limit)
        if budget := indexer_budget(model):
            sparse = f"{type(model).__name__} has sparse attention"
            advice = f"Export it with a context of at most {budget:,}, within which it is dense."
            raise WgtorchError(f"{sparse}. {advice}") if limit > budget else RecurrentError(sparse)
        probe = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
        with torch.no_grad(), self.rope.at(None):
            result = self._run(probe, source, torch.tensor([[-1, -1, 2, 0]], device=model.device))
        if self.recurrence.used:
            raise RecurrentError(f"{type(model).__name__} has recurrent layers")
        # Any start may go with any length, so there is room for a chunk past the context.
        self.cache = torch.nn.ModuleList(
            _Kept(layer, limit + chunk) if layer else None  # type: ignore[misc]
            for layer in _attention_layers(type(model).__name__, result.get(self._cache))
        )
        self.rope_switch = self._switch(self._cache_of)
        self.names = (TOKENS, START, *[SOURCE] * (source is not None))
        self.names += (TOTAL,) * bool(self.rope_switch)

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
            given[self._positions] = positions.clamp(max=self.limit - 1)[None]
        if self.rope_switch:
            length = positions[-1:] + 1
            length = length if total is None else length.maximum(total)
        with self.rope.at(length):
            return {"logits": self._run(tokens, source, tokens, **given).logits[:, -1].float()}

    def windows(self) -> Collection[int]:
        return {length for length, _ in self.windowed_values()}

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

    def _run(self, tokens: torch.Tensor, source: Any, rows: torch.Tensor, **given: Any) -> Any:
        """Only recurrent layers read `rows`, and a model that has any is refused."""
        if source is not None:
            given[self.model.main_input_name] = source
        with self.recurrence.over(rows):
            return self._call(tokens, 1, **given)


def last_tokens(tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return rows[:, 4].clamp(max=tokens.shape[1] - 1)


def _remembering(encoder: Any, example: torch.Tensor) -> Callable[[torch.Tensor], Any]:
    """Export's trials all read the example, and an encoder may take far longer than a step."""
    with torch.no_grad():
        known = encoder(example, return_dict=True)
    return lambda source: known if source is example else None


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
    kinds = {type(layer).__name__ for layer in layers} - _PLAIN_LAYERS
    kinds = kinds if type(cache) is DynamicCache else {type(cache).__name__}
    require(
        cache is not None,
        f"{name} returns no key-value cache: it is recurrent, or it is not set up as a decoder",
    )
    if kinds and kinds <= _RECURRENT_LAYERS:
        raise RecurrentError(f"{name} has recurrent layers")
    _require_known(name, kinds)
    filled = [layer if getattr(layer, "keys", None) is not None else None for layer in layers]
    require(any(filled), f"{name} leaves its key-value cache empty")
    return filled


def _require_known(name: str, unknown: Collection[str]) -> None:
    require(
        not unknown,
        f"{name} keeps a {' and a '.join(sorted(unknown))} between tokens, and a generator can "
        "keep only attention's keys and values, and recurrent state",
    )
