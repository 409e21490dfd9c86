"""`export_generator`: a language model as one program that reads tokens and keeps a cache."""

from __future__ import annotations

import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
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
    try_packing,
    unmasked_window,
)
from wgtorch.exporter.generation.samples import samples_of
from wgtorch.exporter.generation.step import (
    PackedStep,
    RecurrentError,
    SizedStep,
    Step,
    eager_attention,
    positions_argument,
)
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
from wgtorch.exporter.sources.hugging_face.adapters import merged
from wgtorch.exporter.sources.hugging_face.audio import speech_metadata
from wgtorch.exporter.sources.hugging_face.loading import transformers_inputs
from wgtorch.exporter.trace.error_messages import advice
from wgtorch.exporter.trace.tracing import TRACING
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.precision import quantization
from wgtorch.precision.float16 import to_float16
from wgtorch.program.capacity import with_room
from wgtorch.program.generation import Generation
from wgtorch.program.model import Program
from wgtorch.program.passes import optimise
from wgtorch.program.steps import LENGTH, PLACES, ROWS, SOURCE, START, TOKENS, TOTAL, Row, is_packed

CHUNK = 512
DECODER_CHUNK = 16
"""A decoder that has an encoder reads only a few tokens at once."""
MOST_ROWS = 16
"""Of a step. A larger batch takes turns."""
NO_LIMIT = 2**20
"""The longest context of a model that states none."""
_EXAMPLE_SOURCE, _EXAMPLE_CONTEXT = 12, 16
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
        model: One that has `generate`, or a `PeftModel` of one, which is merged. It is not changed.
        context: The most tokens of prompt and reply together, unless another is chosen at load.
            By default the model's own limit, up to 2,048.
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
    model = merged(model)
    name = type(model).__name__
    require(
        isinstance(model, torch.nn.Module) and getattr(model, "can_generate", bool)(),
        f"expected a transformers model that has generate(), not {name}: load it with "
        "AutoModelForCausalLM, AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq",
    )
    require(not model.training, "the model is in training mode: call model.eval() first")
    _require_one_medium(model)
    for what, number, least in (("context", context, 8), ("chunk", chunk, 2)):
        sound = number is None or (isinstance(number, Integral) and number >= least)
        require(sound, f"{what} must be a whole number from {least} up, not {number!r}")
    limit = stated_token_limit(model)
    facts = facts_of(model, _context(context, limit), tokenizer)
    if check and facts.tokenizer:
        require_same_text(facts.tokenizer, tokenizer)
    with TRACING, eager_attention(model):
        step, borrowing = _Export(model, facts, context, chunk, metadata, check, progress).step()
        program = optimise(borrowing)
        narrows = quantize is not None or precision == "fp16"
        samples = list(samples_of(step, program, calibration)) if narrows else []
    if samples and is_packed(program):  # No sample needs more of a cache than its own tokens.
        program = with_room(program, max(sample[0].size for sample in samples))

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
    program = with_room(program, Generation.of(program).context)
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


def _context(given: int | None, limit: int | None) -> int:
    if limit and given and given > limit:
        raise WgtorchError(f"the model has positions for a context of {limit:,}, not {given:,}")
    return int(given or min(limit or USUAL_CONTEXT, USUAL_CONTEXT))


@dataclass(frozen=True)
class _Export:
    """`context` and `chunk` are the caller's."""

    model: Any
    facts: Generation
    context: int | None
    chunk: int | None
    metadata: Mapping[str, Any] | None
    check: bool
    progress: Callable[[str], None]

    def step(self) -> tuple[Step, Program]:
        """A packed one if the model allows. No list could say which do, so that is tried."""
        if self.model.config.is_encoder_decoder:
            return self._sized()
        try:
            return self._packed()
        except WgtorchError as error:
            _log.info("Its own attention is kept, so replies will take turns: %s", error)
            try:
                return self._sized()
            except RecurrentError:
                raise error from None

    def _packed(self) -> tuple[Step, Program]:
        model, stated = self.model, stated_token_limit(self.model) or NO_LIMIT
        with self._stepping():
            limit, packs = try_packing(model, stated)
            unmasked = limit < stated and (self.context or 0) > limit
            require(not unmasked, unmasked_window(type(model).__name__, limit))
            context = _context(self.context, limit)
            chunk = int(min(self.chunk or CHUNK, context))
            if self.check:
                self._compare(PackedStep(model, limit, chunk, min(context, USUAL_CONTEXT)), None)
            step = PackedStep(model, limit, chunk, _EXAMPLE_CONTEXT).eval()
        length = min(chunk, 3)
        axes = Declared(dict.fromkeys([(TOKENS, 1), (PLACES, 0)], Axis(LENGTH, 1, chunk)))
        rows = [Row.alone(0, length)]
        if packs:
            axes[ROWS, 0] = Axis(ROWS, 1, min(MOST_ROWS, chunk))
            rows = [Row(0, 0, 1, -1, 0), Row(0, 1, length - 1, -1, 1)]
        examples = step.inputs(made_up_tokens(model, length).cpu(), rows)
        return step, self._lowered(step, examples, axes, context=context, limit=limit)

    def _sized(self) -> tuple[Step, Program]:
        model, limit = self.model, stated_token_limit(self.model)
        has_encoder = model.config.is_encoder_decoder
        usual = DECODER_CHUNK if has_encoder else CHUNK
        chunk = int(min(self.chunk or usual, self.context or limit or USUAL_CONTEXT))
        if limit and not positions_argument(model):
            # It counts positions itself, and they must exist for a chunk that starts at the end.
            chunk = min(chunk, max(limit - (self.context or 0) + 1, 2), max(limit // 8, 2))
            limit -= chunk - 1
        context, config = _context(self.context, limit), model.config.get_text_config()
        # The range of `start` is traced, so it leaves room for a longer context at load, unless
        # the model would behave otherwise there.
        changes = getattr(config, "sliding_window", None) or "longrope" in str(config)
        limit = context if changes else max(context, _context(None, limit))
        source, axes = _encoder_input(model) if has_encoder else (None, Declared())
        axes[TOKENS, 1], axes[START, 0] = Axis(LENGTH, 1, chunk), Axis(START, 1, limit)
        with self._stepping():
            step = SizedStep(model, limit, chunk, source).eval()
            if self.check:
                require_masked_windows(step, source)
                self._compare(step, source, context)
        # Lengths that differ from each other, and from a count of heads, are not mistaken for them.
        tokens = made_up_tokens(model, min(chunk, 3)).cpu()
        examples = step.inputs(tokens, [Row.alone(5, tokens.shape[1])], 8, source)
        program = self._lowered(step, examples, axes, context=context)
        return step, replace(program, held_ids=program.input_ids[2:] if has_encoder else ())

    def _stepping(self) -> AbstractContextManager[None]:
        name = type(self.model).__name__
        return refusing(lambda error: f"{name} cannot be run a step at a time. {advice(error)}")

    def _compare(self, step: Step, source: torch.Tensor | None, context: int = 0) -> None:
        self.progress("Comparing steps with the model's own generate()")
        require_same_logits(step.eval(), context or step.context, source)

    def _lowered(
        self, step: Step, examples: dict[str, torch.Tensor], axes: Declared, **found: Any
    ) -> Program:
        self.progress("Capturing the graph")
        named = {TOTAL: examples.pop(TOTAL)} if step.rope_switch else None
        spoken = speech_metadata(self.model) if self.facts.tokenizer else {}
        facts = replace(self.facts, rope_switch=step.rope_switch, **found)
        metadata = {**spoken, **(self.metadata or {}), **facts.as_metadata()}
        given = tuple(examples.values()), named, None, "full", metadata, self.check
        try:
            program, captured = varying_what_can(axes, partial(lowered, step, *given))
        except RangeError as error:  # The ranges of a generator are not the user's to narrow.
            error.advice = "One step must serve every position and every length of prompt."
            raise
        for warning in captured.warnings:
            warnings.warn(warning, stacklevel=5)
        return replace(program, structure=None)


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
