"""`export_generator`: a language model as one program that reads tokens and keeps a cache."""

from __future__ import annotations

import copy
import itertools
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import torch
import transformers

from wgtorch.errors import WgtorchError, refusing, require
from wgtorch.exporter.fx.refusals import RangeError
from wgtorch.exporter.generation.alignment import packed_step
from wgtorch.exporter.generation.facts import facts_of
from wgtorch.exporter.generation.fidelity import (
    made_up_tokens,
    require_masked_windows,
    require_same_logits,
    try_packing,
    unmasked_window,
)
from wgtorch.exporter.generation.media import account_for_other_media
from wgtorch.exporter.generation.picture_chat import PictureChat
from wgtorch.exporter.generation.picture_step import PictureStep, reads_pictures
from wgtorch.exporter.generation.pictures import Framed, framed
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
from wgtorch.exporter.sources.hugging_face.audio import speech_metadata
from wgtorch.exporter.sources.hugging_face.checkpoints import stored
from wgtorch.exporter.sources.hugging_face.loading import transformers_inputs
from wgtorch.exporter.sources.merging import merged
from wgtorch.exporter.trace.error_messages import advice
from wgtorch.exporter.trace.tracing import TRACING
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.precision import quantization
from wgtorch.precision.float16 import to_float16
from wgtorch.program.capacity import with_room
from wgtorch.program.generation import Generation
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.passes import optimise
from wgtorch.program.steps import (
    LENGTH,
    PLACES,
    ROWS,
    SOURCE,
    START,
    TOKENS,
    TOTAL,
    Row,
    is_packed,
)
from wgtorch.program.vision import TEXT, VISION

CHUNK = 512
DECODER_CHUNK = 16
"""A decoder that has an encoder reads only a few tokens at once."""
MOST_ROWS = 16
"""Of a step. A larger batch takes turns."""
PICTURES_CONTEXT = 4096
"""One picture may take a thousand tokens."""
NO_LIMIT = 2**20
"""The longest context of a model that states none."""
_EXAMPLE_SOURCE, _EXAMPLE_CONTEXT = 12, 16
_log = logging.getLogger("wgtorch")
_RANGE_SAMPLES = 2
"""fp16 holds a whole cache for each of its samples."""


def export_generator(
    model: Any,
    *,
    context: int | None = None,
    tokenizer: Any = None,
    processor: Any = None,
    max_pixels: int | None = None,
    precision: str = "fp32",
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    keep_float32: Sequence[str] = (),
    chunk: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    check: bool = True,
    progress: Callable[[str], None] = _log.info,
) -> Any:
    """Turn a causal or encoder-decoder model of transformers into a `Program` for `Generator`.

    One that chats about pictures becomes a `Model` of two programs, `vision` and `text`.

    Args:
        model: One that has `generate`, or a `PeftModel` of one, which is merged. It is not changed.
        context: The most tokens of prompt and reply together, unless another is chosen at load.
            By default the model's own limit, up to 2,048, or 4,096 for a chat about pictures.
        tokenizer: Kept in the program, with its chat template. Without one, it takes only ids.
        processor: For a model that reads pictures. By default, that of its checkpoint.
        max_pixels: For Qwen-VL, the area to which larger pictures are shrunk, in place of the
            processor's own.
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
    if hasattr(tokenizer, "image_processor"):
        processor, tokenizer = tokenizer, None
    for what, number, least in (("context", context, 8), ("chunk", chunk, 2)):
        sound = number is None or (isinstance(number, Integral) and number >= least)
        require(sound, f"{what} must be a whole number from {least} up, not {number!r}")
    chat = _picture_chat(model, processor, context or PICTURES_CONTEXT, max_pixels)
    shrinks = chat and chat.codec.vision.patching
    require(shrinks or max_pixels is None, f"max_pixels is for Qwen-VL's pictures, not for {name}")
    if tokenizer is None or chat:
        tokenizer = getattr(chat.processor if chat else processor, "tokenizer", None)
    if chat:  # Its conversations are written by the processor's template, which is checked.
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = None
    limit = stated_token_limit(model)
    facts = facts_of(model, _context(context, limit), tokenizer)
    if check and facts.tokenizer:
        require_same_text(facts.tokenizer, tokenizer)
    frame = None
    if chat:
        facts = replace(facts, tokenizer=chat.codec.facts)
        context = context or min(limit or PICTURES_CONTEXT, PICTURES_CONTEXT)
        metadata = {**(metadata or {}), **chat.codec.vision.as_metadata()}
    elif model.config.is_encoder_decoder and model.main_input_name == "pixel_values":
        frame = framed(model, processor, has_tokenizer=bool(facts.tokenizer))
        metadata = {**frame.metadata, **(metadata or {})}
    with TRACING, eager_attention(model):
        exporting = _Export(model, facts, context, chunk, metadata, check, progress, chat, frame)
        step, borrowing = exporting.step()
        program = optimise(borrowing)
        narrows = quantize is not None or precision == "fp16"
        samples = list(samples_of(step, program, calibration)) if narrows else []
        seen = chat.steps(step, len(chat.sample[0])) if chat and narrows else ()
        pictured = [[*each.values()] for each in itertools.islice(seen, 1)]
        samples += pictured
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
        spread += [each for each in pictured if each is not spread[-1]]
        program = to_float16(program, spread, keep_float32=keep_float32)
    program = with_room(program, Generation.of(program).context)
    if check and facts.speech and facts.tokenizer:
        program = with_checked_transcript(program, model, tokenizer)
    if not chat:
        return owning(program, borrowing)
    progress("Exporting the vision encoder")
    vision = chat.vision_program(precision, quantize, check=check)
    return Model({VISION: vision, TEXT: owning(program, borrowing)})


def _picture_chat(model: Any, processor: Any, *limits: Any) -> PictureChat | None:
    """None for a model that will take one medium."""
    followed, wanted = reads_pictures(model), processor is not None
    if followed and not wanted and model.name_or_path:
        processor = stored(transformers.AutoProcessor, model.name_or_path)
    if followed and hasattr(processor, "image_processor") and hasattr(processor, "tokenizer"):
        return PictureChat.of(model, processor, *limits)
    account_for_other_media(model, followed=followed, wanted=wanted)
    return None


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
    chat: PictureChat | None
    frame: Framed | None

    def step(self) -> tuple[Step, Program]:
        """A packed one if the model allows. No list could say which do, so that is tried."""
        if self.chat:
            return self._packed()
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
        source, axes = self._source()
        with self._stepping():
            limit, packs = try_packing(model, stated, source)
            unmasked = limit < stated and (self.context or 0) > limit
            require(not unmasked, unmasked_window(type(model).__name__, limit))
            context = _context(self.context, limit)
            chunk = int(min(self.chunk or (CHUNK if source is None else DECODER_CHUNK), context))
            if self.check:
                room = min(context, USUAL_CONTEXT)
                self._compare(PackedStep(model, limit, chunk, room, source=source), source)
            if self.chat:
                self._require_pictures(self.chat, limit, chunk)
                step: Step = PictureStep(model, limit, chunk, _EXAMPLE_CONTEXT).eval()
            else:
                step = packed_step(model, self.facts, limit, chunk, _EXAMPLE_CONTEXT, source)
        length = min(chunk, 3)
        along = [(TOKENS, 1), (PLACES, 0), *((name, 0) for name in getattr(step, "further", ()))]
        axes.update(dict.fromkeys(along, Axis(LENGTH, 1, chunk)))
        rows = [Row.alone(0, length)]
        if packs:
            axes[ROWS, 0] = Axis(ROWS, 1, min(MOST_ROWS, chunk))
            rows = [Row(0, 0, 1, -1, 0), Row(0, 1, length - 1, -1, 1)]
        examples = step.inputs(made_up_tokens(model, length).cpu(), rows, 0, source)
        return step, self._lowered(step, examples, axes, context=context, limit=limit)

    def _require_pictures(self, chat: PictureChat, limit: int, chunk: int) -> None:
        vision = chat.codec.vision
        least = vision.count + MOST_ROWS  # Each other row of the step keeps a token.
        require(
            not vision.both_ways or chunk >= least,
            f"a picture's tokens are read in one step, so the context and the chunk must be at "
            f"least {least:,}",
        )
        if self.check:
            chat.require_same_logits(limit, chunk)

    def _sized(self) -> tuple[Step, Program]:
        model, limit = self.model, stated_token_limit(self.model)
        usual = DECODER_CHUNK if model.config.is_encoder_decoder else CHUNK
        chunk = int(min(self.chunk or usual, self.context or limit or USUAL_CONTEXT))
        if limit and not positions_argument(model):
            # It counts positions itself, and they must exist for a chunk that starts at the end.
            chunk = min(chunk, max(limit - (self.context or 0) + 1, 2), max(limit // 8, 2))
            limit -= chunk - 1
        context, config = _context(self.context, limit), model.config.get_text_config()
        # The range of `start` is traced, so it leaves room for a longer context at load, unless
        # the model would behave otherwise there, or cannot be traced that far.
        changes = getattr(config, "sliding_window", None) or "longrope" in str(config)
        if not changes and (longer := _context(None, limit)) > context:
            try:
                return self._sized_up_to(longer, context, chunk)
            except WgtorchError as error:
                _log.info("Its context cannot be lengthened at load: %s", error)
        return self._sized_up_to(context, context, chunk)

    def _sized_up_to(self, limit: int, context: int, chunk: int) -> tuple[Step, Program]:
        model, (source, axes) = self.model, self._source()
        axes[TOKENS, 1], axes[START, 0] = Axis(LENGTH, 1, chunk), Axis(START, 1, limit)
        with self._stepping():
            step = SizedStep(model, limit, chunk, source).eval()
            if self.check:
                require_masked_windows(step, source)
                self._compare(step, source, context)
        # Lengths that differ from each other, and from a count of heads, are not mistaken for them.
        tokens = made_up_tokens(model, min(chunk, 3)).cpu()
        examples = step.inputs(tokens, [Row.alone(5, tokens.shape[1])], 8, source)
        return step, self._lowered(step, examples, axes, context=context)

    def _source(self) -> tuple[torch.Tensor | None, Declared]:
        """An example of the encoder's input, and the axes of it that vary."""
        model = self.model
        if self.frame:
            return self.frame.example.to(model.device, model.dtype), Declared()
        return _encoder_input(model) if model.config.is_encoder_decoder else (None, Declared())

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
        held = program.input_ids[-1:] if SOURCE in examples else ()
        return replace(program, structure=None, held_ids=held)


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
