"""What stands in for the functions that transformers' recurrent layers share.

A layer is told that it has no state, so it always takes its path for a prompt and never branches on
a length. The scan that it then calls is ours, and starts from the step's own state.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from wgtorch.errors import require
from wgtorch.exporter.custom_ops import scans
from wgtorch.exporter.fx.patches import patched
from wgtorch.exporter.generation.stand_ins.run import Run, instead_of


def _stateless(result: Tensor) -> tuple[Tensor, Tensor]:
    """With an empty tensor for the state, which the layer will hand to its cache."""
    return result, result.new_empty(0)


@instead_of("Cache.get_conv_state", "Cache.get_recurrent_state")
def _no_state(*args: Any, **kwargs: Any) -> None:
    return None


@instead_of("Cache.update_recurrent_state")
def _keep_nothing(run: Run, _: Any, cache: Any, recurrent_states: Any, *a: Any, **k: Any) -> None:
    require(not recurrent_states.numel(), "it has a recurrent layer of a kind that has no kernel")


@instead_of("Cache.update_conv_state")
def _window(
    run: Run, _: Any, cache: Any, conv_states: Tensor, *a: Any, conv_kernel_size: int, **k: Any
) -> Tensor:
    require(conv_states.is_floating_point(), "it keeps integers between tokens, to hash n-grams")
    return run.with_history(conv_states.mT, conv_kernel_size).mT


@instead_of("causal_conv1d_forward")
def _convolution(
    run: Run,
    original: Any,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if cache is None or conv1d.kernel_size == (1,):
        return original(conv1d, hidden_states, None, layer_idx, activation, *args, **kwargs)
    result = run.convolve(hidden_states.mT, conv1d.weight[:, 0].T, conv1d.bias)
    return (ACT2FN[activation](result) if activation else result).mT.to(hidden_states.dtype)


@instead_of("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
def _delta_rule(
    run: Run, _: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **k: Any
) -> Any:
    require(k.get("use_qk_l2norm_in_kernel"), "its delta rule has keys that are not of unit length")
    decay = g if g.dim() == 4 else g[..., None]
    result = run.scan(scans.gated_delta_rule, query, key, value, decay, beta)
    return _stateless(result.to(query.dtype))


@instead_of("mamba_selective_scan")
def _mamba(
    run: Run, _: Any, x: Tensor, dt: Tensor, rate: Tensor, key: Tensor, query: Tensor, **k: Any
) -> Any:
    """Its tensors have the tokens last."""
    dtype, x, query, key = x.dtype, x.mT.float(), query.mT[:, :, None], key.mT[:, :, None]
    dt = _step_size(dt.mT, k["delta_bias"], k["delta_softplus"])
    result = run.scan(scans.selective_scan, query, key, (x * dt)[..., None], dt, rate=rate)[..., 0]
    return _stateless(((result + x * k["D"]) * functional.silu(k["z"].mT)).mT.to(dtype))


@instead_of("mamba2_chunk_scan")
def _mamba2(
    run: Run, _: Any, x: Tensor, dt: Tensor, rate: Tensor, key: Tensor, query: Tensor, **k: Any
) -> Any:
    dt, (least, most) = _step_size(dt, k["dt_bias"], k["dt_softplus"]), k["dt_limit"]
    if least > 0 or most < math.inf:  # transformers holds only a prompt's tokens to the limit.
        source, _, count, first = run.rows.unbind(1)
        starts = torch.arange(x.shape[1], device=x.device)[:, None] == first
        decoded = (starts & (source >= 0) & (count == 1)).any(1, keepdim=True)
        dt = torch.where(decoded, dt, dt.clamp(least, most))
    result = run.scan(scans.selective_scan, query, key, x * dt[..., None], dt, rate=rate[:, None])
    return _stateless(result + x * k["D"][:, None])


def _step_size(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return functional.softplus(dt) if softplus else dt


@instead_of("RecurrentGemmaRecurrentBlock.forward")
def _griffin(
    run: Run, _: Any, block: Any, input_states: Tensor, position_ids: Tensor, *a: Any, **k: Any
) -> Any:
    """transformers keeps this block's state in attributes, and not in a cache."""
    x = run.convolve(block.linear_x(input_states), block.conv_1d.weight[:, 0].T, block.conv_1d.bias)
    x = block.rg_lru(x.to(input_states.dtype), position_ids)
    return block.linear_out(x * block.act_fn(block.linear_y(input_states))), None


@instead_of("RecurrentGemmaRglru._rnn_scan")
def _rg_lru(
    run: Run, _: Any, layer: Any, hidden_states: Tensor, recurrent_gate: Tensor, **k: Any
) -> Any:
    """A selective scan whose state is one number for each channel."""
    x, dt = hidden_states, recurrent_gate.float().clamp(min=torch.finfo(torch.float32).tiny).log()
    ones, rate = x.new_ones(1).expand(*x.shape[:2], 1, 1), x.new_ones(x.shape[2], 1)
    result = run.scan(scans.selective_scan, ones, ones, x[..., None], dt, rate=rate)
    return result[..., 0].to(x.dtype), k["recurrent_states"]


@instead_of("MiniMaxModel.forward")
def _with_any_cache(run: Run, original: Any, *args: Any, **kwargs: Any) -> Any:
    """All that `use_cache` does there is insist on a class of cache that has room for its state."""
    return original(*args, **kwargs | {"use_cache": False})


@instead_of("MiniMaxLightningAttention.forward")
def _lightning(run: Run, _: Any, layer: Any, hidden_states: Tensor, *a: Any, **k: Any) -> Any:
    """A selective scan whose decay is the same at every token."""
    heads = layer.act_fn(layer.qkv_proj(hidden_states)).unflatten(2, (-1, 3, layer.head_dim))
    dt = heads.new_ones(1).expand(heads.shape[:3])
    result = run.scan(scans.selective_scan, *heads.unbind(3), dt, rate=-layer.slope_rate[:, 0])
    result = layer.norm(result.flatten(2).to(heads.dtype))
    return layer.out_proj(layer.output_gate(hidden_states).sigmoid() * result), None


@instead_of("ZayaCCAProjection.forward")
def _zaya(
    run: Run, original: Any, layer: Any, hidden_states: Tensor, cache: Any, *a: Any, **k: Any
) -> Any:
    """Half of each value is made from the token before, which it keeps as a recurrent state."""
    with patched(cache, "update_recurrent_state", _no_state):
        query, key, value = original(layer, hidden_states, cache, *a, **k)
    halves = layer.v_proj_current(hidden_states), layer.v_proj_delayed(run.delayed(hidden_states))
    return query, key, torch.cat(halves, -1).view(value.shape)


@instead_of("RwkvSelfAttention.extract_key_value", "RwkvFeedForward.forward")
def _token_shift(run: Run, original: Any, layer: Any, hidden: Tensor, **k: Any) -> Any:
    with patched(layer.time_shift, "forward", run.delayed):
        return original(layer, hidden)


@instead_of("rwkv_linear_attention")
def _wkv(
    run: Run, _: Any, time_decay: Tensor, time_first: Tensor, key: Tensor, value: Tensor, **k: Any
) -> Any:
    result = run.call(scans.wkv, (3, key.shape[2]), key[0], value[0], -time_decay.exp(), time_first)
    return result.to(key.dtype), None
