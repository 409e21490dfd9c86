"""The KV cache, and attention over it, as torch operators. ops/cache.py explains the arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wgtorch.ops import cache
from wgtorch.ops import cached_attention as attention


@torch.library.custom_op("wgtorch::write_cache", mutates_args=())
def write_cache(
    places: Tensor, ring: int, keys: Tensor, key: Tensor, values: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    keys, values = cache.write_in_torch(torch, places, ring, keys, key, values, value)
    return keys, values


@write_cache.register_fake
def _(places: Any, ring: int, keys: Any, key: Any, values: Any, value: Any) -> Any:
    return keys.new_empty(keys.shape), values.new_empty(values.shape)


@torch.library.custom_op("wgtorch::cached_attention", mutates_args=())
def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    places: Tensor,
    ring: int,
    window: int,
    scale: float,
    cap: float,
    sinks: Tensor | None,
    bias: Tensor | None,
    chunked: bool,
) -> Tensor:
    given = query, keys, values, places, ring, window, scale, cap, sinks, bias, chunked
    result: Tensor = attention.in_torch(torch, *given)
    return result.contiguous()


@cached_attention.register_fake
def _(query: Any, keys: Any, values: Any, *others: Any) -> Any:
    return query.new_empty(*query.shape[:2], values.shape[2])
