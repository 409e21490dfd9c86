"""`Generator`: checks a request, turns its prompt into ids, and starts its reply."""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from operator import ne
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.sizes import largest, shape_at
from wgtorch.ops.sampling import NO_TOKEN
from wgtorch.program import generation
from wgtorch.program.generation import Generation, Settings
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import Sizing
from wgtorch.program.speech import Speech
from wgtorch.program.steps import ALIGNMENT, FEATURES, SOURCE, encodes_pictures
from wgtorch.program.vision import Vision, step_of
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.inputs import as_array, as_numbers
from wgtorch.tasks.generation.calls import parameters_of
from wgtorch.tasks.generation.codec import Codec
from wgtorch.tasks.generation.decoding import Decoder, Outcome, Steering
from wgtorch.tasks.generation.encoder import Encoder
from wgtorch.tasks.generation.features import Prompt
from wgtorch.tasks.generation.markers import Format
from wgtorch.tasks.generation.pictures import PictureCodec
from wgtorch.tasks.generation.reply import Logprob, Reader, Reply
from wgtorch.tasks.generation.request import Request, offered
from wgtorch.tasks.generation.schemas import schema_with_calls
from wgtorch.tasks.generation.templates import listed_tools
from wgtorch.tasks.inputs.images import is_picture, load_image

if TYPE_CHECKING:
    from wgtorch.tasks.generation.constraints import Grammars

_TAIL = 32
"""A prompt's last tokens, which show whether it has opened or closed the reasoning."""


class _Chat(NamedTuple):
    tools: Mapping[str, Any]
    required: bool
    checkpoint: int | None


class Generator:
    """A language model loaded on a device. It needs neither torch nor transformers.

    `generate`, `complete` and `chat` each return a `Reply`, and take the same settings: `seed`,
    `stop`, `logprobs`, `logit_bias`, `presence_penalty`, `frequency_penalty`, `schema`, `regex`,
    and the fields of `Settings` in place of the model's own. Tokens are chosen greedily unless
    `temperature` is given. `settings.temperature` is the one that the model's authors suggest.

    Args:
        program: What `export_generator` made.
        device: As for a `Runner`.
        context: The most tokens of prompt and reply together, up to the model's own limit. By
            default, the one that was given at export.
        batch: How many replies advance together, each with a KV cache of its own. Any more wait
            their turn. With 1, starting a reply ends the last.
    """

    def __init__(
        self,
        program: Program | Model,
        device: DeviceChoice = None,
        *,
        context: int | None = None,
        batch: int = 1,
    ) -> None:
        whole, program = program, step_of(program)
        self.program, self._facts = program, Generation.of(program)
        alone = FEATURES in program.inputs and whole is program
        require(not alone, "this is the text program alone: load its whole model")
        self._decoder = Decoder(program, device, context, batch)
        self.device = opened = self._decoder.stepper.device
        self._pictures = Encoder(whole, opened) if isinstance(whole, Model) else None
        self.reads_pictures = self._pictures is not None
        self.context, self.batch = self._decoder.context, self._decoder.batch
        self.settings, self._vocabulary = self._facts.settings, generation.vocabulary_of(program)
        self.outcome = Outcome()
        source = program.input_shapes.get(SOURCE)
        self._longest_prompt = largest(source[-1]) if source else self.context

    def generate(self, prompt: Any, **settings: Any) -> Reply[int]:
        """A reply that streams the ids that follow, up to and including an end token.

        The prompt is token ids or a text. A model with an encoder takes its input, which may also
        be an array of features, or a picture: a path or a PIL image.

        A model of speech detects its `language` by default, and Whisper's
        `task` may be `"translate"`. For NLLB and M2M100, `language` is the one to translate into,
        from `source_language`. `opening` replaces the ids that a decoder reads first, with None
        for a language to detect. For each of Whisper's tokens, `on_alignment` is given its
        alignment heads' scores over the frames, in the step that chose it.
        """
        return self._reply(prompt, False, None, settings)

    def complete(self, prompt: Any, **settings: Any) -> Reply[str]:
        """As `generate`, but it streams pieces of text."""
        return self._reply(prompt, True, None, settings)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Reply[str]:
        """The reply to a whole conversation, of which only what is new is read again.

        `tools` are JSON schemas, or functions with type hints and docstrings. They and `variables`
        go to the chat template. `tool_choice` is `"auto"`, `"none"`, `"required"` or a tool's name,
        and a call that it requires fits its schema. A control token in a user's or a tool's
        message is only text. For a model that sees, a message's content may be a list with parts
        such as `{"type": "image", "image": picture}`.
        """
        codec, variables = self._codec, dict(variables or {})
        listed = listed_tools(variables.get("tools") if tools is None else tools)
        allowed, required = offered(parameters_of(listed), tool_choice)
        variables["tools"] = None if tool_choice == "none" else listed
        encode = functools.partial(codec.encode_chat, messages, tells_of_tools=True)
        prompt, checkpoint = encode(variables), None
        if self._decoder.is_recurrent:  # The next turn may rewrite the opening of this reply.
            turns = encode(variables | {"add_generation_prompt": False})
            shared = (at for at, pair in enumerate(zip(turns, prompt, strict=False)) if ne(*pair))
            checkpoint = min(next(shared, len(turns)), len(prompt) - 2)
        return self._reply(prompt, True, _Chat(allowed, required, checkpoint), settings)

    def close(self) -> None:
        """Free the GPU memory. Closing twice is harmless."""
        self._decoder.stepper.close()
        if self._pictures:
            self._pictures.close()

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reply(
        self, prompt: Any, gives_text: bool, chat: _Chat | None, options: dict[str, Any]
    ) -> Reply[Any]:
        """A bad request ends no reply, so every check comes first."""
        seed = options.pop("seed", None)
        seed = secrets.randbits(48) if seed is None else seed
        require(isinstance(seed, Integral), f"the seed must be a whole number, not {seed!r}")
        on_alignment = options.pop("on_alignment", None)
        require(not on_alignment or ALIGNMENT in self.program.outputs, "this model aligns nothing")
        request = Request.taken_from(options, self._vocabulary)
        tokens, source, target = self._prepared(prompt, options)
        tools = chat.tools if chat else {}
        if chat and (chat.required or (tools and request.is_constrained)):
            require(request.regex is None, "give tools or a regex, not both")
            schema = schema_with_calls(None if chat.required else request.schema, tools)
            request = replace(request, schema=schema, stop=[] if chat.required else request.stop)
        settings, stops = self._settings(request, options), self._stops(request)
        settings.most_new_tokens(len(tokens), self.context)
        after = [] if chat or source else tokens

        @functools.cache
        def format() -> Format:
            codec = self._codec
            # Only a chat has its markers taken out, but for those that would be left out unseen.
            markers = codec.added_tokens if chat else set(codec.special_tokens.values())
            tail = codec.spelled([token for token in tokens[-_TAIL:] if token != NO_TOKEN])
            return Format(markers, tail, bool(chat), tools, request.is_constrained)

        def reader() -> Reader:
            return Reader(self._codec, format(), stops, after, self._is_silent)

        steering = Steering(
            request.presence_penalty,
            request.frequency_penalty,
            request.logit_bias,
            request.logprobs,
            forced_first=target,
            on_alignment=on_alignment,
            checkpoint=chat.checkpoint if chat else None,
        )
        if request.is_constrained:
            grammar = request.schema, request.regex
            steering.masks = self._grammars.masks(*grammar, format(), continues=bool(after))
        first = reader() if gives_text or stops else None
        if self._pictures and isinstance(prompt, Prompt):
            tokens = self._pictures.encoded(prompt)
        outcome = Outcome(len(tokens))
        steps = self._decoder.steps(outcome, tokens, source, settings, int(seed), steering)
        self.outcome = outcome
        scored = None if request.logprobs is None else functools.partial(self._logprob, steering)
        return Reply(steps, outcome, first or reader, scored, gives_text, steering.cancel)

    def _prepared(self, prompt: Any, options: dict[str, Any]) -> tuple[list[int], Any, int | None]:
        """What the decoder reads, the encoder's input, and the token of a language to write in."""
        names = ("opening", "language", "task", "source_language")
        opening, language, task, origin = (options.pop(name, None) for name in names)
        known = self._facts.tokenizer.languages if self._facts.tokenizer else {}
        for name, code in (("source_language", origin), ("language", known and language)):
            choices = f"one of {', '.join(known)}" if known else "left out for this model"
            require(not code or code in list(known), f"{name} must be {choices}")
        if encodes_pictures(self.program) and is_picture(prompt):
            prompt = load_image(prompt, self.program.input_shapes[SOURCE], self.program.metadata)
        elif isinstance(prompt, str):
            listens = len(self.program.input_shapes.get(SOURCE, ())) > 2
            require(not listens, "this model takes a recording's features or an array, not a text")
            prompt = self._codec.encode(prompt)
        elif is_picture(prompt) and not isinstance(prompt, bytes):
            way = "as a part of a message to chat" if self._pictures else "only to one that sees"
            require(False, f"this model's prompt is a text or ids: give a picture {way}")
        if origin:
            prompt, marks = self._ids(prompt), set(known.values())
            at = 0 if prompt[0] in marks else -1
            require(prompt[at] in marks, "these ids have no source language's token to replace")
            prompt[at] = known[origin]
        target = known[language] if known and language else None
        require(target is None or opening is None, "an opening has its own language and task")
        first = self._opening(opening, None if known else language, task)
        source = self._source(prompt) if SOURCE in self.program.input_shapes else None
        tokens = first if source else self._ids(prompt, self._vocabulary)
        require(
            len(tokens) < self.context,
            f"the prompt has {len(tokens):,} tokens, which leaves no room in a context of "
            f"{self.context:,}. Shorten it, or load the model with a larger context.",
        )
        return tokens, source, target

    def _settings(self, request: Request, changes: Mapping[str, Any]) -> Settings:
        own = replace(self.settings, temperature=0.0)
        if request.is_constrained:  # These could ban the only token that the grammar allows.
            own = replace(own, min_new_tokens=0, min_length=0, no_repeat_ngram_size=0)
        known = [*vars(own), *(each.name for each in fields(request)), "seed"]
        for name in changes:
            require(name in known, f"there is no setting {name!r}: there are {', '.join(known)}")
        return own.changed(changes)

    def _stops(self, request: Request) -> Sequence[str]:
        own = self._facts.tokenizer.stop_strings if self._facts.tokenizer else ()
        usual = () if request.is_constrained else own
        return usual if request.stop is None else request.stop

    def _logprob(self, steering: Steering, at: int, token: int) -> Logprob:
        def scored(token: float, logprob: float) -> Logprob:
            text = self._codec.spelled([int(token)]) if self._facts.tokenizer else None
            return Logprob(int(token), text, logprob)

        own, *top = steering.scores[at]
        return replace(scored(*own), top=tuple(scored(*each) for each in top))

    @functools.cached_property
    def _codec(self) -> Codec:
        facts = self._facts.tokenizer
        require(facts, "this program has no tokenizer: give token ids, or export with tokenizer=")
        assert facts is not None
        if FEATURES in self.program.inputs:
            return PictureCodec(facts, self._longest_prompt, Vision.of(self.program))
        return Codec(facts, self._longest_prompt)

    @functools.cached_property
    def _grammars(self) -> Grammars:
        from wgtorch.tasks.generation.constraints import Grammars

        return Grammars(self._codec, self._vocabulary, self._facts.end_tokens)

    def _is_silent(self, token: int) -> bool:
        """An end token, or a timestamp."""
        last = self._facts.speech and self._facts.speech.no_timestamps
        return token in self._facts.end_tokens or token > (last or math.inf)

    def _opening(self, given: Any, language: str | None, task: str | None) -> list[int]:
        facts = self._facts
        usual = (facts.speech or Speech()).opening(facts.opening, facts.languages, language, task)
        if given is not None:
            require(facts.opening, "this model has no encoder, so its prompt is its opening")
            require(language is None and task is None, "an opening has its own language and task")
            holes = [at for at, token in enumerate(given) if token is None]
            fits = not holes or (facts.languages and holes[0] and len(holes) == 1)
            require(fits, "an opening may have one None, for a language, after its first token")
            self._ids([token or 0 for token in given], self._vocabulary)
        return [
            NO_TOKEN if token is None else token for token in (usual if given is None else given)
        ]

    def _ids(self, prompt: Any, vocabulary: int | None = None) -> list[int]:
        ids = as_numbers(prompt, "the prompt")
        require(ids.size, "the prompt is empty")
        one = ids.dtype.kind in "iu" and ids.shape in ((ids.size,), (1, ids.size))
        require(one, f"the prompt must be one row of token ids, not {ids.dtype} {list(ids.shape)}")
        for token in (ids.min(), ids.max()) if vocabulary else ():
            require(0 <= token < vocabulary, f"there is no token {token}: there are {vocabulary:,}")
        return list(ids.ravel().tolist())

    def _source(self, prompt: Any) -> tuple[NDArray[Any], dict[str, int]]:
        """The encoder's input as it is stored, and its sizes."""
        port = next(port for port in self._decoder.stepper.plan.inputs if port.name == SOURCE)
        array = as_numbers(self._ids(prompt) if "int" in port.dtype else prompt, "the prompt")
        array = array[None] if array.ndim + 1 == len(port.shape) else array
        require(
            "int" not in port.dtype or array.size <= self._longest_prompt,
            f"the prompt has {array.size:,} tokens, and this model's encoder takes "
            f"{self._longest_prompt:,}: shorten or split it",
        )
        point = Sizing({"prompt": port.shape}).solve([array.shape])
        return as_array(replace(port, shape=shape_at(port.shape, point)), array), point
