"""Whisper's step, which also says where in the recording each row's last token was heard."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from wgtorch.exporter.generation.step import PackedStep, last_tokens
from wgtorch.program.generation import Generation
from wgtorch.program.steps import ALIGNMENT


class AlignedStep(PackedStep):
    """The scores are computed apart, so that attention itself stays one fused kernel."""

    heads: tuple[tuple[int, int], ...] = ()

    def forward(  # type: ignore[override]
        self, tokens: Tensor, places: Tensor, rows: Tensor, source: Tensor
    ) -> dict[str, Tensor]:
        layers = self.model.get_decoder().layers
        projected: dict[Any, Tensor] = {}

        def keep(projection: Any, given: Any, result: Tensor) -> None:
            projected[projection] = result[0]

        with contextlib.ExitStack() as hooks:
            for number in dict(self.heads):
                for projection in (
                    layers[number].encoder_attn.q_proj,
                    layers[number].encoder_attn.k_proj,
                ):
                    hooks.enter_context(projection.register_forward_hook(keep))
            outputs = super().forward(tokens, places, rows, source)
        if not self.heads:  # A step is run once as it is made.
            return outputs
        queries, keys = [], []
        for number, head in self.heads:
            attention = layers[number].encoder_attn
            own = slice(head * attention.head_dim, (head + 1) * attention.head_dim)
            queries.append(projected[attention.q_proj][:, own])
            keys.append(projected[attention.k_proj][:, own] * attention.scaling)
        scores = torch.stack(queries)[:, last_tokens(tokens, rows)] @ torch.stack(keys).mT
        return outputs | {ALIGNMENT: scores.transpose(0, 1).float()}


def packed_step(
    model: Any, facts: Generation, limit: int, chunk: int, context: int, source: Tensor | None
) -> PackedStep:
    if not (facts.speech and facts.speech.alignment_heads):
        return PackedStep(model, limit, chunk, context, source=source).eval()
    step = AlignedStep(model, limit, chunk, context, source=source).eval()
    step.heads = facts.speech.alignment_heads
    return step
