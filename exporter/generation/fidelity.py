"""Checks a step module against transformers' own `generate`, before anything is traced."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from wgtorch.errors import WgtorchError, refusing, require
from wgtorch.exporter.generation.step import PackedStep, SizedStep, Step, positions_argument
from wgtorch.exporter.trace.eager import undisturbed
from wgtorch.program.steps import Row
from wgtorch.tasks.generation.cache import Memory, Slot

_SHORT, _SHORT_CHUNK, _NEW_TOKENS = 7, 3, 3
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3}
_HALF_TOLERANCE = 5e-2
"""Relative L2 errors. The two differ only in how their sums are split."""
_FAR = 100_000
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


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def try_packing(model: Any, limit: int, source: torch.Tensor | None = None) -> tuple[int, bool]:
    """The limit of a packed step, and whether it can take several rows. Raises if there is none."""
    tolerance, ids = _TOLERANCE.get(model.dtype, _HALF_TOLERANCE), made_up_tokens(model, 12)
    texts, wanted = (ids[:, :_SHORT], ids[:, _SHORT:]), []
    (first,), (second,) = (text.tolist() for text in texts)
    for text in texts:
        places = torch.arange(text.shape[1], device=text.device)[None]
        given = {name: places} if (name := positions_argument(model)) else {}
        with undisturbed(model):
            result = model(**_inputs(model, text, source), **given, use_cache=False)
        wanted.append(result.logits[:, -1].float())
    step = PackedStep(model, limit, 16, 16, slots=2, source=source).eval()
    read = functools.partial(step.read, source=source)

    def in_pieces(claimed: int) -> torch.Tensor:
        with undisturbed(step):
            step.claimed = claimed
            read(first[:4], [Row.alone(0, 4)])
            return read(first[4:], [Row.alone(4, 3)])

    logits, name = in_pieces(0), type(model).__name__
    error = _error(logits, wanted[0])
    require(error <= tolerance, f"{name} gives other logits (by {error:.2g}) with its state kept")
    unmoved = torch.equal(logits, in_pieces(min(limit - _SHORT, _FAR)))
    require(unmoved, f"{name} counts positions from the length of its cache")
    with contextlib.suppress(WgtorchError), refusing(str), undisturbed(step):
        read(first[:6] + second[:4], [Row(0, 0, 6, -1, 0), Row(1, 0, 4, -1, 1)])
        both = read(second[4:] + first[6:], [Row(1, 4, 1, 1, 2), Row(0, 6, 1, 0, 3)])
        # A model that counts the tokens that are not padding would count another row's.
        padding = getattr(model.config.get_text_config(), "pad_token_id", None)
        padding = padding if padding in range(len(model.get_input_embeddings().weight)) else 0
        after = read([padding, *second], [Row(0, 0, 1, -1, 0), Row(1, 0, 5, -1, 1)])[1:]
        expected = torch.cat([*wanted[::-1], wanted[1]])
        return step.cache.limit, _error(torch.cat([both, after]), expected) <= tolerance
    return step.cache.limit, False


def require_same_logits(step: Step, context: int, source: torch.Tensor | None) -> None:
    """Prompts follow one another as in a generator, each reusing what it can of the KV cache."""
    model, text = step.model, made_up_tokens(step.model, context)
    trials = []
    for what, length, piece in _boundaries(step, context, step.chunk):
        with undisturbed(step):
            prompt = text[:, : min(length, context - _NEW_TOKENS)]
            trials.append((what, piece, *_generated(model, prompt, source)))
    slot = Slot(0, Memory.of(step.extents(), step.chunk, step.rope_switch))
    with undisturbed(step):
        for what, piece, tokens, expected in trials:
            actual = torch.cat(list(_stepped(step, slot, tokens, len(expected), piece, source)))
            error = _error(actual, expected)
            require(
                error <= _TOLERANCE.get(model.dtype, _HALF_TOLERANCE),
                f"{type(model).__name__} gives other logits (by {error:.2g}) when it reads {what}, "
                "with its keys and values kept, than in its own generate(). It may look ahead, "
                "keep other state, or depend on its prepare_inputs_for_generation.",
            )


def _boundaries(step: Step, context: int, chunk: int) -> Iterator[tuple[str, int, int]]:
    """What each prompt tries, its length, and the most that is read of it at once."""
    yield "a prompt in pieces", _SHORT, min(chunk, _SHORT_CHUNK)
    edges = {chunk: "a chunk"} | dict.fromkeys(step.windows(), "its sliding window")
    if (switch := step.rope_switch) and switch.length < context:
        yield "a reply that crosses its RoPE switch", max(switch.length - 1, 1), chunk
        edges[switch.length] = "its RoPE switch"
    # One prompt crosses them all, with more than a chunk left after what it reuses of the first.
    edge = max((length for length in edges if length < context), default=0)
    what = f"past {edges[edge]} of {edge:,} tokens" if edge else "a prompt that fills its context"
    yield what, edge + _SHORT + 2 if edge else context, chunk
    yield "a short prompt after a long one", _SHORT - 2, chunk


def require_masked_windows(step: SizedStep, source: torch.Tensor | None) -> None:
    """transformers drops the rows that leave a window. Ours stay, so the mask must hide them."""
    context = step.limit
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
        _error(actual, expected) <= _TOLERANCE[torch.float32],
        unmasked_window(name, shortest),
    )


def unmasked_window(name: str, window: int) -> str:
    return (
        f"{name} has a sliding window of {window:,} tokens that its attention mask does not apply, "
        f"so it would read older tokens too. Export it with a context of at most {window:,}."
    )


def _inputs(model: Any, tokens: torch.Tensor, source: Any) -> dict[str, torch.Tensor]:
    if source is None:
        return {"input_ids": tokens}
    return {model.main_input_name: source, "decoder_input_ids": tokens}


def _generated(model: Any, prompt: torch.Tensor, source: Any) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = _inputs(model, prompt, source)
    inputs |= {"attention_mask": torch.ones_like(prompt)} if source is None else {}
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
    step: Step, slot: Slot, tokens: torch.Tensor, count: int, chunk: int, source: Any
) -> Iterator[torch.Tensor]:
    """The logits from which each of the last `count` tokens was chosen."""
    ids = tokens[0].tolist()
    given = len(ids) - count
    slot.begin(ids[:given])
    for end in range(given, len(ids)):
        if slot.must_reread:
            slot.begin(ids[:end])
        while slot.past < end:
            row = slot.take(min(chunk, end - slot.past))
            logits = step.read(ids[row.past : slot.past], [row], end, source)
            slot.confirm(row, ids)
        yield logits
