"""What a packed step needs in place of code that takes its tokens for one whole text.

That is attention which a family spells out, a bias for each pair of positions, or a count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from wgtorch.errors import require
from wgtorch.exporter.generation import attention
from wgtorch.exporter.generation.stand_ins.run import Run, instead_of

_StandIn = Callable[..., Any]


def _if_packed(*names: str) -> Callable[[_StandIn], _StandIn]:
    """It is given the original function, and no `Run`."""

    def register(function: _StandIn) -> _StandIn:
        @instead_of(*names)
        def either(run: Run, original: Any, *args: Any, **kwargs: Any) -> Any:
            if attention.places() is None:
                return original(*args, **kwargs)
            return function(original, *args, **kwargs)

        return function

    return register


@_if_packed(*(f"{family}Attention.compute_bias" for family in ("T5", "MT5", "UMT5", "LongT5")))
def _buckets(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """From its greatest distance on, all share a bucket."""
    count = layer.relative_attention_max_distance + 2
    return attention.by_distance(original(layer, 1, count, past_seen_tokens=count - 1).flip(-1))


@_if_packed("InklingRelativeLogits.forward")
def _relative_logits(_: Any, layer: Any, states: Tensor, *args: Any) -> Tensor:
    return attention.by_distance(functional.pad(states @ layer.proj, (0, 2)).transpose(1, 2))


@_if_packed("BloomAttention.forward")
def _bloom(_: Any, layer: Any, hidden_states: Tensor, residual: Tensor, **k: Any) -> Any:
    two = torch.ones(1, 2, device=hidden_states.device)
    bias = -build_alibi_tensor(two, layer.num_heads, torch.float32)[None]
    heads = layer._reshape(layer.query_key_value(hidden_states))
    result = attention.attend(*heads, scale=layer.inv_norm_factor, bias=bias)
    return layer.dense(result.flatten(2)) + residual, None


@_if_packed("MptAttention.forward")
def _mpt(_: Any, layer: Any, hidden_states: Tensor, position_bias: Tensor, **k: Any) -> Any:
    mixed, bias = layer.Wqkv(hidden_states), position_bias[None, ..., -2:].flip(-1)
    mixed = mixed.clamp(-layer.clip_qkv, layer.clip_qkv) if layer.clip_qkv else mixed
    heads = _in_heads(mixed.chunk(3, 2), layer.head_dim)
    result = attention.attend(*heads, scale=layer.softmax_scale, bias=bias)
    return layer.out_proj(result.flatten(2)), None


@_if_packed("GPTNeoSelfAttention._attn")
def _gpt_neo(_: Any, layer: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Any:
    window = attention.Window(layer.config.window_size if layer.attention_type == "local" else 0)
    return attention.attend(query, key, value, window, scale=1.0).transpose(1, 2), None


@_if_packed(*(f"{family}SelfAttention.forward" for family in ("Git", "MegatronBert", "RemBert")))
def _like_bert(_: Any, layer: Any, hidden_states: Tensor, *args: Any, **k: Any) -> Any:
    require(k.get("encoder_hidden_states") is None, "it spells out its cross-attention")
    parts = (each(hidden_states) for each in (layer.query, layer.key, layer.value))
    return attention.attend(*_in_heads(parts, layer.attention_head_size)).flatten(2), None


@_if_packed("M2M100SinusoidalPositionalEmbedding.forward")
def _sinusoids(_: Any, layer: Any, input_ids: Tensor, *args: Any) -> Any:
    """It counts the tokens that are not padding, which would be those of other rows too."""
    places, padding = attention.places(), layer.padding_idx
    assert places is not None
    rows = torch.where(input_ids == padding, padding, places[:, 1] + padding + 1)
    return functional.embedding(rows, layer.weights)


@_if_packed("blockwise_overlay")
def _no_blocks(*args: Any) -> Any:
    """The tokens of a picture see each other through their places, and text has no blocks."""
    return lambda batch, head, query, key: query < 0


def _in_heads(parts: Iterable[Any], size: int) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (part.unflatten(2, (-1, size)).transpose(1, 2) for part in parts)
    return query, key, value
