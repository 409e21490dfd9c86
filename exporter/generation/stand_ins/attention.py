"""What comes before attention in some families: multimodal RoPE, and sparse attention's indexer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wgtorch.exporter.generation.stand_ins.run import Run, instead_of

_INTERLEAVED = ("Qwen3_5Text", "Qwen3_5MoeText", "Qwen4Text", "Qwen4MoeText")


@instead_of(*(f"{family}RotaryEmbedding.recomposition_frequencies" for family in _INTERLEAVED))
def _interleaved(run: Run, original: Any, rope: Any, freq: Tensor) -> Tensor:
    """Each frequency follows time, height or width. Choosing is one dispatch, and writing 14."""
    axes = torch.arange(3, device=freq.device)[:, None].repeat(1, freq.shape[-1])
    axes = original(rope, axes)
    time, height, width = freq[..., None, :].expand(*freq.shape[:-1], 2, -1).flatten(-2)
    return torch.where(axes == 0, time, torch.where(axes == 1, height, width))
