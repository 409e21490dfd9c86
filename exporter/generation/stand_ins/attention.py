"""What comes before attention in some families: multimodal RoPE, and sparse attention's indexer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import create_causal_mask

from wgtorch.errors import WgtorchError
from wgtorch.exporter.generation.stand_ins.run import Run, instead_of

_INTERLEAVED = ("Qwen3_5Text", "Qwen3_5MoeText", "Qwen4Text", "Qwen4MoeText")
_INDEXED = (
    "AXK2",
    "DeepseekV32",
    "Dots3NoteText",
    "GlmMoeDsa",
    "HYV4",
    "Qwen4TextQSA",
    "Qwen4MoeTextQSA",
)
_INDEXERS = [f"{family}Indexer" for family in _INDEXED]


@instead_of(*(f"{family}RotaryEmbedding.recomposition_frequencies" for family in _INTERLEAVED))
def _interleaved(run: Run, original: Any, rope: Any, freq: Tensor) -> Tensor:
    """Each frequency follows time, height or width. Choosing is one dispatch, and writing 14."""
    axes = torch.arange(3, device=freq.device)[:, None].repeat(1, freq.shape[-1])
    axes = original(rope, axes)
    time, height, width = freq[..., None, :].expand(*freq.shape[:-1], 2, -1).flatten(-2)
    return torch.where(axes == 0, time, torch.where(axes == 1, height, width))


def indexer_budget(model: Any) -> int | None:
    """How many keys sparse attention keeps. Up to that length it keeps all, and so is dense."""
    if not any(type(module).__name__ in _INDEXERS for module in model.modules()):
        return None
    config = model.config.get_text_config()
    return int(getattr(config, "indexer_budget", None) or config.index_topk)


class _EveryKey(NamedTuple):
    """What an indexer chooses within its budget."""

    mask: Any


@instead_of(*(f"{indexer}.forward" for indexer in _INDEXERS))
def _choose(*args: Any, attention_mask: Any, **kwargs: Any) -> _EveryKey:
    return _EveryKey(attention_mask)


@instead_of("create_compression_mask")
def _causal_mask(run: Run, _: Any, **given: Any) -> Any:
    names = ("config", "inputs_embeds", "attention_mask", "cache")
    return create_causal_mask(**{name: given[name] for name in names})


@instead_of("build_attention_mask_from_topk")
def _chosen_mask(run: Run, original: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = kwargs.get("topk_indices")
    return chosen.mask if isinstance(chosen, _EveryKey) else original(*args, **kwargs)


@instead_of("Cache.update_compressed_states")
def _compress(*args: Any, **kwargs: Any) -> None:
    raise WgtorchError("it keeps compressed keys between tokens")
