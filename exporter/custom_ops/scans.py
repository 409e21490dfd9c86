"""The scans and the causal convolution as torch operators. Each gives its result and next state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wgtorch.ops import causal_convolution as convolution
from wgtorch.ops import linear_attention
from wgtorch.ops.wkv import in_torch as wkv_in_torch


@torch.library.custom_op("wgtorch::causal_convolution", mutates_args=())
def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    return _dense(*convolution.in_torch(torch, x, weight, bias, state, rows))


@torch.library.custom_op("wgtorch::gated_delta_rule", mutates_args=())
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor,
    rows: Tensor,
) -> tuple[Tensor, Tensor]:
    given = query, key, value, decay, beta, state, rows
    return _dense(*linear_attention.delta_rule_in_torch(torch, *given))


@torch.library.custom_op("wgtorch::selective_scan", mutates_args=())
def selective_scan(
    query: Tensor, key: Tensor, value: Tensor, dt: Tensor, rate: Tensor, state: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    given = query, key, value, dt, rate, state, rows
    return _dense(*linear_attention.selective_scan_in_torch(torch, *given))


@torch.library.custom_op("wgtorch::wkv", mutates_args=())
def wkv(
    key: Tensor, value: Tensor, decay: Tensor, bonus: Tensor, state: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    return _dense(*wkv_in_torch(torch, key, value, decay, bonus, state, rows))


def _dense(result: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return result.contiguous(), state.contiguous()


@causal_convolution.register_fake
@wkv.register_fake
def _(x: Any, *others: Any) -> Any:
    return x.new_empty(x.shape), others[-2].new_empty(others[-2].shape)


@gated_delta_rule.register_fake
@selective_scan.register_fake
def _(query: Any, key: Any, value: Any, first: Any, second: Any, state: Any, rows: Any) -> Any:
    return value.new_empty(value.shape), state.new_empty(state.shape)
