"""Classifiers that read a text's last end token, as those on BART and T5 do.

Their code picks it with a boolean mask, whose result has a data-dependent shape. The copy that is
traced gathers it by position, and the check of answers compares that with the original.
"""

from __future__ import annotations

import copy
from typing import Any

import torch


def traceable(module: Any) -> Any:
    """A copy that shares the weights, or the module itself if it is of another kind."""
    classifies = type(module).__name__.endswith("ForSequenceClassification")
    has_head = classifies and hasattr(module, "classification_head")
    if not (has_head and getattr(module.config, "is_encoder_decoder", False)):
        return module
    twin = copy.copy(module)
    members = {"forward": _forward, "__module__": type(module).__module__}
    twin.__class__ = type(type(module).__name__, (type(module),), members)
    return twin


def _forward(
    self: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}
    if hasattr(self, "_shift_right"):  # BART's network does this by itself.
        inputs["decoder_input_ids"] = self._shift_right(input_ids)
    states = self.base_model(**inputs)[0]
    ends = torch.arange(input_ids.shape[1]) * (input_ids == self.config.eos_token_id)
    last = ends.argmax(1)[:, None, None].expand(-1, 1, states.shape[-1])
    return {"logits": self.classification_head(states.gather(1, last)[:, 0])}
