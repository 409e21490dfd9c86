"""Checks a step module against transformers' own `generate`, before anything is traced."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from wgtorch.errors import refusing, require
from wgtorch.exporter.generation.step import Step
from wgtorch.exporter.trace.eager import undisturbed
from wgtorch.tasks.generation.cache import Cached

_SHORT, _SHORT_CHUNK, _NEW_TOKENS = 7, 3, 3
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3}
_HALF_TOLERANCE = 5e-2
"""Relative L2 errors. The two differ only in how their sums are split."""
_LOUD = 1e3
"""One row of values this large shows among thousands, and still fits in float16."""


def made_up_tokens(model: Any, count: int) -> torch.Tensor:
    """A row of ids, without those that mean something to the model's code, such as padding's."""
    stated = vars(model.config) | vars(model.config.get_text_config())
    special = [v for name, v in stated.items() if "token_" in name and isinstance(v, int)]
    ids = torch.arange(len(model.get_input_embeddings().weight))
    ids = ids[~torch.isin(ids, torch.tensor(special, dtype=ids.dtype))]
    seeded = torch.Generator().manual_seed(0)
    return ids[torch.randint(len(ids), (1, count), generator=seeded)].to(model.device)


def require_same_logits(step: Step, context: int, chunk: int, source: torch.Tensor | None) -> None:
    """Prompts follow one another as in a generator, each reusing what it can of the KV cache."""
    model, text = step.model, made_up_tokens(step.model, context)
    trials = []
    for what, length, piece in _boundaries(step, context, chunk):
        with undisturbed(step):
            prompt = text[:, : min(length, context - _NEW_TOKENS)]
            trials.append((what, piece, *_generated(model, prompt, source)))
    cached = Cached(step.rope_switch)
    with undisturbed(step):
        for what, piece, tokens, expected in trials:
            actual = torch.cat(list(_stepped(step, cached, tokens, len(expected), piece, source)))
            error = float((actual - expected).norm() / expected.norm())
            require(
                error <= _TOLERANCE.get(model.dtype, _HALF_TOLERANCE),
                f"{type(model).__name__} gives other logits (by {error:.2g}) when it reads {what}, "
                "with its keys and values kept, than in its own generate(). It may look ahead, "
                "keep other state, or depend on its prepare_inputs_for_generation.",
            )


def _boundaries(step: Step, context: int, chunk: int) -> Iterator[tuple[str, int, int]]:
    """What each prompt tries, its length, and the most that is read of it at once."""
    yield "a prompt in pieces", _SHORT, min(chunk, _SHORT_CHUNK)
    edges = {chunk: "a chunk"} | {n: "its sliding window" for n, _ in step.windowed_values()}
    if switch := step.rope_switch:
        yield "a reply that crosses its RoPE switch", max(switch.length - 1, 1), chunk
        edges[switch.length] = "its RoPE switch"
    # One prompt crosses them all, with more than a chunk left after what it reuses of the first.
    edge = max((length for length in edges if length < context), default=0)
    what = f"past {edges[edge]} of {edge:,} tokens" if edge else "a prompt that fills its context"
    yield what, edge + _SHORT + 2 if edge else context, chunk
    yield "a short prompt after a long one", _SHORT - 2, chunk


def require_masked_windows(step: Step, context: int, source: torch.Tensor | None) -> None:
    """transformers drops the rows that leave a window. Ours stay, so the mask must hide them."""
    windows = [(length, values) for length, values in step.windowed_values() if length < context]
    if not windows:
        return
    name, start = type(step.model).__name__, torch.empty(context, 0)
    token = made_up_tokens(step.model, 1)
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
    problem = "fails in its own generate(), so there is nothing to check the export against"
    with refusing(lambda e: f"{type(model).__name__} {problem}: {type(e).__name__}: {e}"):
        result = GenerationMixin.generate(model, **inputs)
    return result.sequences, torch.cat(result.logits).float()


def _stepped(
    step: Step, cached: Cached, tokens: torch.Tensor, count: int, chunk: int, source: Any
) -> Iterator[torch.Tensor]:
    """The logits from which each of the last `count` tokens was chosen."""
    ids = tokens[0].tolist()
    given = len(ids) - count
    for stretch in cached.stretches(given, count):
        past, total = cached.begin(ids[:given]), torch.tensor([given], device=tokens.device)
        for end in (*range(past + chunk, given, chunk), *range(given, given + stretch)):
            logits = step(tokens[:, past:end], torch.empty(past + 1, 0), source, total)["logits"]
            cached.tokens = ids[: (past := end)]
            if end >= given:
                yield logits
        given += stretch
