"""The two modules of a model that chats about pictures. Both run the model's own code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from wgtorch.errors import require
from wgtorch.exporter.generation.step import PackedStep
from wgtorch.program.steps import FEATURES, PICTURED, Row

TILED = ("idefics3", "smolvlm")
FAMILIES = (*TILED, "llava", "gemma3")
"""By `model_type`. Their tiles have one size, and their tokens take positions as text does."""


class TileEncoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        inner, pixels = self.model.model, pixel_values.to(self.model.dtype)
        if self.model.config.model_type in TILED:
            # Its get_image_features first drops padding tiles, by their values. There are none.
            features = inner.connector(inner.vision_model(pixels).last_hidden_state)[0]
        else:
            features = inner.get_image_features(pixels, return_dict=True).pooler_output[0]
        return {FEATURES: features.float()}


class PictureStep(PackedStep):
    """A token that is `pictured` is read as its row of `features`, in place of its embedding."""

    def inputs(
        self, tokens: Any, rows: Sequence[Row], total: int = 0, source: Any = None
    ) -> dict[str, torch.Tensor]:
        """Of text alone."""
        require(not self.rope_switch, "a model with a RoPE switch cannot read pictures yet")
        given = super().inputs(tokens, rows, total)
        length, weight = sum(row.count for row in rows), self.model.get_input_embeddings().weight
        return given | {
            FEATURES: torch.zeros(length, weight.shape[1], device=weight.device),
            PICTURED: torch.zeros(length, dtype=torch.int64, device=weight.device),
        }

    def forward(  # type: ignore[override]
        self,
        tokens: torch.Tensor,
        places: torch.Tensor,
        rows: torch.Tensor,
        features: torch.Tensor,
        pictured: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        def merged(module: Any, given: Any, embedded: torch.Tensor) -> torch.Tensor:
            return torch.where(pictured[:, None] != 0, features.to(embedded.dtype), embedded)

        with self.model.get_input_embeddings().register_forward_hook(merged):
            return super().forward(tokens, places, rows)
