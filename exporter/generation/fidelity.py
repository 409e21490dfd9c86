"""Checks a step module against transformers' own `generate`, before anything is traced."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.generation.step import Step
from wgtorch.exporter.trace.eager import undisturbed

_NEW_TOKENS = 3
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3}
_HALF_TOLERANCE = 5e-2
"""Relative L2 errors. The two differ only in how their sums are split."""
_LOUD = 1e3
"""One row of values this large shows among thousands, and still fits in float16."""


def require_same_logits(
    step: Step, prompt: torch.Tensor, chunk: int, source: torch.Tensor | None
) -> None:
    """The prompt is read in pieces, which goes wrong in a model that looks ahead within it."""
    model, name = step.model, type(step.model).__name__
    with undisturbed(step):
        tokens, expected = _generated(model, prompt, source)
    with undisturbed(step):
        actual = torch.cat(list(_stepped(step, tokens, prompt.shape[1], chunk, source)))
    error = float((actual - expected).norm() / expected.norm())
    require(
        error <= _TOLERANCE.get(model.dtype, _HALF_TOLERANCE),
        f"{name} gives other logits (by {error:.2g}) when it reads a prompt in pieces, with its "
        "keys and values kept, than in its own generate(). It may look ahead, keep other state, "
        "or depend on its prepare_inputs_for_generation.",
    )


def require_masked_windows(
    step: Step, token: torch.Tensor, context: int, source: torch.Tensor | None
) -> None:
    """transformers drops the rows that leave a window. Ours stay, so the mask must hide them."""
    windows = [(length, values) for length, values in step.windowed_values() if length < context]
    if not windows:
        return
    name, start = type(step.model).__name__, torch.empty(context, 0)
    with undisturbed(step):
        expected = step(token, start, source)["logits"]
    with undisturbed(step):
        for length, values in windows:
            values[..., : context - length, :].normal_(std=_LOUD)
        actual = step(token, start, source)["logits"]
    shortest = min(length for length, _ in windows)
    require(
        float((actual - expected).norm() / expected.norm()) <= _TOLERANCE[torch.float32],
        f"{name} has a sliding window of {shortest:,} tokens that its attention mask does not "
        f"apply, so it would read older tokens too. Export it with a context of at most "
        f"{shortest:,}.",
    )


def _generated(model: Any, prompt: torch.Tensor, source: Any) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    if source is not None:
        inputs = {model.main_input_name: source, "decoder_input_ids": prompt}
    # Its own settings could end the text early. The caller puts them back.
    model.generation_config = GenerationConfig(
        max_new_tokens=_NEW_TOKENS,
        decoder_start_token_id=int(prompt[0, 0]),
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    try:
        result = GenerationMixin.generate(model, **inputs)
    except Exception as error:
        raise WgtorchError(
            f"{type(model).__name__} fails in its own generate(), so there is nothing to check the "
            f"export against: {type(error).__name__}: {error}"
        ) from error
    return result.sequences, torch.cat(result.logits).float()


def _stepped(
    step: Step, tokens: torch.Tensor, given: int, chunk: int, source: Any
) -> Iterator[torch.Tensor]:
    past = 0
    for end in (*range(chunk, given, chunk), *range(given, tokens.shape[1])):
        logits = step(tokens[:, past:end], torch.empty(past + 1, 0), source)["logits"]
        if (past := end) >= given:
            yield logits
