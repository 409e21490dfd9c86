"""The two modules of a model that chats about pictures. Both run the model's own code."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from wgtorch.errors import require
from wgtorch.exporter.generation.patch_encoder import PatchEncoder, has_patches
from wgtorch.exporter.generation.step import PackedStep
from wgtorch.program.steps import FEATURES, PICTURED, SHIFTS, Row, step_inputs

TILED = ("idefics3", "smolvlm")
_FAMILIES = (*TILED, "llava", "gemma3")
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

    def library_inputs(
        self, tiles: Sequence[Sequence[torch.Tensor]], marks: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """As the processor gives these tiles. `marks` says which tokens are theirs."""
        family, pixels = self.model.config.model_type, torch.cat([tile for (tile,) in tiles])
        marked = {"token_type_ids": marks} if family == "gemma3" else {}
        return {"pixel_values": pixels[None] if family in TILED else pixels, **marked}


def reads_pictures(model: Any) -> bool:
    return model.config.model_type in _FAMILIES or has_patches(model)


def encoder_of(model: Any) -> PatchEncoder | TileEncoder:
    return (PatchEncoder(model) if has_patches(model) else TileEncoder(model)).eval()


class PictureStep(PackedStep):
    """A token that is `pictured` is read as its row of `features`, in place of its embedding.

    In Qwen3-VL's deep stack, the row goes on with what is added after each of the first layers.
    """

    def __init__(self, model: Any, limit: int, chunk: int, context: int, **others: Any) -> None:
        self.further = (FEATURES, PICTURED, *[SHIFTS] * has_patches(model))
        self._depth = len(
            getattr(getattr(model.model, "visual", None), "deepstack_merger_list", ())
        )
        self.width = model.get_input_embeddings().weight.shape[1] * (1 + self._depth)
        super().__init__(model, limit, chunk, context, **others)

    def inputs(
        self, tokens: Any, rows: Sequence[Row], total: int = 0, source: Any = None
    ) -> dict[str, torch.Tensor]:
        """Of text alone."""
        require(not self.rope_switch, "a model with a RoPE switch cannot read pictures yet")
        arrays = step_inputs(self.further, tokens, rows, self.context, width=self.width)
        tensors = (torch.as_tensor(array, device=self.model.device) for array in arrays)
        return super().inputs(tokens, rows, total) | dict(zip(self.further, tensors, strict=True))

    def forward(  # type: ignore[override]
        self,
        tokens: torch.Tensor,
        places: torch.Tensor,
        rows: torch.Tensor,
        features: torch.Tensor,
        pictured: torch.Tensor,
        shifts: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        flags, (own, *deeper) = pictured[:, None] != 0, features.chunk(1 + self._depth, 1)

        def merged(module: Any, given: Any, embedded: torch.Tensor) -> torch.Tensor:
            return torch.where(flags, own.to(embedded.dtype), embedded)

        def added(more: torch.Tensor, module: Any, given: Any, hidden: Any) -> torch.Tensor:
            return torch.where(flags, hidden + more.to(hidden.dtype), hidden)

        def shifted(module: Any, given: Any, named: dict[str, Any]) -> Any:
            assert shifts is not None
            return given, named | {"position_ids": named["position_ids"] + shifts.T[:, None]}

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.model.get_input_embeddings().register_forward_hook(merged))
            if shifts is not None:
                text = self.model.model.language_model
                hooks.enter_context(text.register_forward_pre_hook(shifted, with_kwargs=True))
                for layer, more in zip(text.layers, deeper, strict=False):
                    hooks.enter_context(layer.register_forward_hook(partial(added, more)))
            return super().forward(tokens, places, rows)
