"""`export_generator`: a language model as one program that reads tokens and keeps a cache."""

from __future__ import annotations

import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import torch

from wgtorch.errors import WgtorchError, refusing, require
from wgtorch.exporter.fx.refusals import RangeError
from wgtorch.exporter.generation.facts import facts_of
from wgtorch.exporter.generation.fidelity import (
    made_up_tokens,
    require_masked_windows,
    require_same_logits,
)
from wgtorch.exporter.generation.samples import samples_of
from wgtorch.exporter.generation.step import Step, eager_attention, positions_argument
from wgtorch.exporter.generation.texts import require_same_text
from wgtorch.exporter.generation.transcripts import with_checked_transcript
from wgtorch.exporter.pipeline import lowered, owning, require_sound_narrowing
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.shapes.defaults import TOKENS as USUAL_CONTEXT
from wgtorch.exporter.shapes.defaults import (
    stated_token_limit,
    transformers_axes,
    varying_what_can,
)
from wgtorch.exporter.sources.hugging_face.audio import speech_metadata
from wgtorch.exporter.sources.hugging_face.loading import transformers_inputs
from wgtorch.exporter.trace.error_messages import advice
from wgtorch.exporter.trace.tracing import TRACING
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.precision import quantization
from wgtorch.precision.float16 import to_float16
from wgtorch.program.generation import SOURCE, START, TOKENS, TOTAL, Generation
from wgtorch.program.model import Program
from wgtorch.program.passes import optimise

CHUNK = 512
DECODER_CHUNK = 16
"""A decoder that has an encoder reads only a few tokens at once."""
_EXAMPLE_SOURCE = 12
_OTHER_MEDIA = re.compile(
    r"(image_)?pixel_values|image_patches|input_features|input_values|audio_(input|values)"
)
"""How the arguments begin by which a model takes pictures or sound."""
_log = logging.getLogger("wgtorch")
_RANGE_SAMPLES = 2
"""fp16 holds a whole cache for each of its samples."""


def export_generator(
    model: Any,
    *,
    context: int | None = None,
    tokenizer: Any = None,
    precision: str = "fp32",
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    keep_float32: Sequence[str] = (),
    chunk: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    check: bool = True,
    progress: Callable[[str], None] = _log.info,
) -> Program:
    """Turn a causal or encoder-decoder model of transformers into a program for `Generator`.

    Args:
        model: One that has `generate`. It is not changed.
        context: The most tokens of prompt and reply together. By default the model's own limit,
            up to 2,048.
        tokenizer: Kept in the program, with its chat template. Without one, it takes only ids.
        precision: `"fp32"` or `"fp16"`.
        quantize: `"int8"` or `"int4"`, for the weights of linear layers and embeddings.
        calibration: Prompts, as texts or lists of ids, or an encoder's inputs.
        keep_float32: Module paths, or globs of them, to leave in float32.
        chunk: The most tokens of a prompt that are read at once. Memory grows with it.
        metadata: JSON facts to keep with the program.
        check: Compare ids and text with the tokenizer's, logits with those of the model's own
            `generate`, and the exported graph with the model.
        progress: Is told of each stage as it begins. By default it is logged.
    """
    require_sound_narrowing(precision, quantize, calibration, keep_float32)
    name = type(model).__name__
    require(
        isinstance(model, torch.nn.Module) and getattr(model, "can_generate", bool)(),
        f"expected a transformers model that has generate(), not {name}: load it with "
        "AutoModelForCausalLM, AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq",
    )
    require(not model.training, "the model is in training mode: call model.eval() first")
    _require_one_medium(model)
    context, chunk = _lengths(model, context, chunk)
    facts = facts_of(model, context, tokenizer)
    if check and facts.tokenizer:
        require_same_text(facts.tokenizer, tokenizer)
    with TRACING, eager_attention(model):
        step, borrowing = _lowered(model, facts, chunk, metadata, check, progress)
        program = optimise(borrowing)
        narrows = quantize is not None or precision == "fp16"
        samples = list(samples_of(step, program, calibration)) if narrows else []

    if quantize is not None:
        progress(f"Quantising to {quantize}")
        fitted, given = (None, samples) if calibration is None else (samples, None)
        program = quantization.quantize(
            program, quantize, fitted, examples=given, keep_float32=keep_float32
        )
    if precision == "fp16":
        progress("Converting to fp16")
        spread = samples[:: ceil_div(len(samples), _RANGE_SAMPLES)]
        program = to_float16(program, spread, keep_float32=keep_float32)
    if check and facts.speech and facts.tokenizer:
        program = with_checked_transcript(program, model, tokenizer)
    return owning(program, borrowing)


def _require_one_medium(model: Any) -> None:
    read = model.main_input_name if model.config.is_encoder_decoder else None
    names = inspect.signature(model.forward).parameters
    unread = [name for name in names if _OTHER_MEDIA.match(name) and name != read]
    if unread:
        sees = any("pixel" in name or "image" in name for name in unread)
        kind, lacking = ("a vision", "pictures") if sees else ("an audio", "sound")
        raise WgtorchError(
            f"{type(model).__name__} is {kind}-language model, and a generator cannot give it "
            f"{lacking} ({unread[0]}). For text alone, export its language model by itself."
        )


def _lengths(model: Any, context: int | None, chunk: int | None) -> tuple[int, int]:
    for name, number, least in (("context", context, 8), ("chunk", chunk, 2)):
        sound = number is None or (isinstance(number, Integral) and number >= least)
        require(sound, f"{name} must be a whole number from {least} up, not {number!r}")
    limit = stated_token_limit(model)
    usual = DECODER_CHUNK if model.config.is_encoder_decoder else CHUNK
    chunk = min(chunk or usual, context or limit or USUAL_CONTEXT)
    if limit and not positions_argument(model):
        # It counts positions itself, and they must exist for a chunk that starts at the very end.
        chunk = min(chunk, max(limit - (context or 0) + 1, 2), max(limit // 8, 2))
        limit -= chunk - 1
    if limit and context and context > limit:
        raise WgtorchError(f"the model has positions for a context of {limit:,}, not {context:,}")
    return int(context or min(limit or USUAL_CONTEXT, USUAL_CONTEXT)), int(chunk)


def _lowered(
    model: Any,
    facts: Generation,
    chunk: int,
    metadata: Mapping[str, Any] | None,
    check: bool,
    progress: Callable[[str], None],
) -> tuple[Step, Program]:
    source, axes = _encoder_input(model) if model.config.is_encoder_decoder else (None, Declared())
    axes[TOKENS, 1], axes[START, 0] = Axis("length", 1, chunk), Axis(START, 1, facts.context)
    name = type(model).__name__
    with refusing(lambda error: f"{name} cannot be run a step at a time. {advice(error)}"):
        step = Step(model, facts.context, chunk, source).eval()
        if check:
            progress("Comparing steps with the model's own generate()")
            require_masked_windows(step, facts.context, source)
            require_same_logits(step, facts.context, chunk, source)
    progress("Capturing the graph")
    # Lengths that differ from each other, and from a count of heads, are not mistaken for them.
    examples = [made_up_tokens(model, min(chunk, 3)), torch.empty(6, 0)]
    examples += [] if source is None else [source]
    named = {TOTAL: torch.tensor([8], device=model.device)} if step.rope_switch else None
    metadata = {**(speech_metadata(model) if facts.tokenizer else {}), **(metadata or {})}
    metadata |= replace(facts, rope_switch=step.rope_switch).as_metadata()
    attempt = partial(lowered, step, tuple(examples), named, None, "full", metadata, check)
    try:
        program, captured = varying_what_can(axes, attempt)
    except RangeError as error:  # The ranges of a generator are not the user's to narrow.
        error.advice = "One step must serve every position and every length of prompt."
        raise
    for warning in captured.warnings:
        warnings.warn(warning, stacklevel=3)
    held = () if source is None else program.input_ids[2:]
    return step, replace(program, held_ids=held, structure=None)


def _encoder_input(model: Any) -> tuple[torch.Tensor, Declared]:
    name = model.main_input_name
    example = (transformers_inputs(model) or {}).get(name)
    require(example is not None, f"the encoder takes '{name}', whose shape is not known here")
    assert example is not None
    example = example[:, :_EXAMPLE_SOURCE] if name == "input_ids" else example
    axes = transformers_axes(model, {name: example}).items()
    varied = {(SOURCE, n): replace(axis, name=SOURCE) for (_, n), axis in axes if n}
    dtype = model.dtype if example.is_floating_point() else example.dtype
    example = example.to(model.device, dtype)
    fixed = name == "input_features" and _refuses_fewer_frames(model, example)
    return example, Declared({} if fixed else varied)


def _refuses_fewer_frames(model: Any, features: torch.Tensor) -> bool:
    """Whisper's encoder takes only 30 seconds, so there is no range to try for."""
    try:
        with torch.no_grad():
            model.get_encoder()(features[..., :-2])
    except (ValueError, RuntimeError):
        return True
    return False
