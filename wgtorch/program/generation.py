"""Programs that generate: what their metadata says, and the sampler that is added to run them.

Such a program takes `tokens` and `start`, and an encoder's `source` if it has one. It gives the
logits after the last token. `start` is empty, and its first axis is the place of the first token,
counted from 1: a size, unlike a number in a tensor, can set how much work attention does.

A model with a RoPE switch also takes `total`, the length of the prompt that the tokens are part of.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import msgspec
import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.sampling import NEXT_TOKEN, Ban, Choice
from wgtorch.program.builder import Builder
from wgtorch.program.contents import State, renumbered
from wgtorch.program.loading import derived
from wgtorch.program.memory import plan_memory
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.speech import Speech, from_version_2

TOKENS, START, SOURCE, LOGITS, SETTINGS = "tokens", "start", "source", "logits", "settings"
TOTAL = "total"
KEY = "generation"


@dataclass(frozen=True)
class Settings:
    """How tokens are chosen. The names are transformers', and a temperature of 0 is greedy."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int = 0
    min_length: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    def __post_init__(self) -> None:
        for name, number in vars(self).items():
            least, most = 0, 1 if name.endswith("_p") else math.inf
            span = "from 0 to 1" if most == 1 else "0 or more"
            sound = number is None or (least <= number <= most and math.isfinite(number))
            require(sound, f"{name} must be {span}, not {number}")
        require(self.repetition_penalty > 0, "repetition_penalty must be above 0: 1 is none")

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        for name in changes:
            known = ", ".join(vars(self))
            require(name in vars(self), f"there is no setting {name!r}: there are {known}")
        given = {k: np.asarray(v).tolist() for k, v in changes.items() if v is not None}
        if "min_new_tokens" in given:  # It takes the other's place, even when it is 0.
            given.setdefault("min_length", 0)
        settings: Settings = _converted(vars(self) | given, Settings, "a setting is wrong")
        return settings

    def most_new_tokens(self, length: int, context: int) -> int:
        """After a prompt of this length. Where nothing limits them, more than there is room for."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.max_length is None or self.max_length >= context:
            return context
        require(
            length < self.max_length,
            f"the prompt has {length:,} tokens, which leaves no room in a max_length of "
            f"{self.max_length:,}: give max_new_tokens",
        )
        return self.max_length - length


@dataclass(frozen=True)
class Tokenizing:
    """`definition` is the text of a tokenizer.json. A template also sees the `special_tokens`.

    `control_tokens` are added tokens that the tokenizer itself names as a conversation's markers.
    `clean_up_spaces` is transformers' `clean_up_tokenization_spaces`.
    """

    definition: str
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    named_templates: dict[str, str] = field(default_factory=dict)
    control_tokens: tuple[str, ...] = ()
    clean_up_spaces: bool = False

    @property
    def templates(self) -> dict[str, str]:
        return (
            {"default": self.chat_template} if self.chat_template else {}
        ) | self.named_templates


@dataclass(frozen=True)
class RopeSwitch:
    """LongRoPE rotates a text of more than `length` tokens by other factors.

    Where a reply crosses that length, a model that `rereads` reads the whole text again.
    """

    length: int
    rereads: bool


@dataclass(frozen=True)
class Generation:
    """`opening` is what a decoder reads first. A null in it stands for one of the `languages`.

    `forced_first` follows a prompt of one token, and `forced_last` ends a text that is cut off.
    """

    context: int
    settings: Settings = field(default_factory=Settings)
    end_tokens: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    opening: tuple[int | None, ...] = ()
    languages: dict[str, int] = field(default_factory=dict)
    forced_first: int | None = None
    forced_last: int | None = None
    tokenizer: Tokenizing | None = None
    rope_switch: RopeSwitch | None = None
    speech: Speech | None = None

    @staticmethod
    def of(program: Program) -> Generation:
        problem = f"expected a Program, not {type(program).__name__}: wgtorch.load reads one"
        require(isinstance(program, Program), problem)
        require(
            generates(program),
            "this program does not generate: export the model with wgtorch.export_generator, or "
            "`wgtorch export --generate`",
        )
        facts: Generation = _converted(program.metadata[KEY], Generation, f"metadata.{KEY}")
        shapes = list(program.input_shapes.values())
        require(
            program.input_names[2:] in ([(TOTAL,)] if facts.rope_switch else [(), (SOURCE,)])
            and program.output_names == (LOGITS,)
            and [len(shape) for shape in shapes[:2]] == [2, 2]
            and {"length", START} <= program.sizes.keys()
            and 1 < facts.context <= program.sizes[START].max,
            f"metadata.{KEY} does not fit the program's inputs and outputs",
        )
        if facts.speech is None and len(facts.opening) > 1 and len(shapes[-1]) == 3:
            definition = facts.tokenizer.definition if facts.tokenizer else "{}"
            return replace(facts, speech=from_version_2(facts.opening, definition))
        return facts

    @property
    def is_newer(self) -> bool:
        """Whether a reader of version 2 would give other tokens or text."""
        text, longest = self.tokenizer, self.settings.max_length or self.context
        written = text and (text.named_templates or text.clean_up_spaces)
        spoken = self.speech and self.speech.is_newer(self.opening, self.languages)
        return bool(written or spoken or self.rope_switch or longest < self.context)

    def as_metadata(self) -> dict[str, Any]:
        document = msgspec.json.decode(msgspec.json.encode(self))
        return {KEY: document | ({"version": "3"} if self.is_newer else {})}


def generates(program: Program | Model) -> TypeGuard[Program]:
    """Version 1 left the key free for its users. It had neither sizes that vary nor state."""
    fits = isinstance(program, Program) and bool(program.sizes or program.state)
    return fits and program.input_names[:2] == (TOKENS, START) and KEY in program.metadata


def vocabulary_of(program: Program) -> int:
    return program.tensor(program.output_ids[0]).size


def starts_a_text(program: Program, inputs: Sequence[Any]) -> bool:
    """Such a run reads nothing that earlier ones left in the cache."""
    return generates(program) and len(inputs[1]) == 1


def with_sampler(program: Program) -> Program:
    """The program with one more input, a `Choice`, and the next token as its only output."""
    facts, count, builder = Generation.of(program), vocabulary_of(program), Builder()
    tokens = builder.input(TOKENS, program.input_shapes[TOKENS], "int64")
    past = builder.input(START, program.input_shapes[START]).shape[0] - 1
    scores = program.tensor(program.output_ids[0])
    logits = builder.input(LOGITS, scores.shape, scores.dtype)
    settings = builder.input(SETTINGS, (len(Choice._fields),))

    room, end = sum(program.sizes[name].max for name in (START, "length")), past + tokens.shape[1]
    history = builder.state("history", np.int64(0), (1, room))
    newer = builder.call("aten.slice_scatter.default", history, tokens, 1, past, end)
    builder.update(history, newer)
    known = builder.call("aten.slice_copy.Tensor", newer, 1, 0, end)
    bans = builder.constant(bans_of(facts, count))
    rules = facts.speech.rules(count, facts.end_tokens) if facts.speech else []
    token = builder.call(NEXT_TOKEN, logits, known, bans, settings, rules)
    return derived(_followed_by(program, builder.build({"token": token})), program, "sampler")


def bans_of(facts: Generation, count: int) -> Any:
    everyone = np.arange(count)
    return np.uint8(
        Ban.ALWAYS * np.isin(everyone, facts.suppressed)
        + Ban.AT_FIRST * np.isin(everyone, facts.suppressed_first)
        + Ban.UNTIL_LONG_ENOUGH * np.isin(everyone, facts.end_tokens)
        + Ban.AS_A_LANGUAGE * ~np.isin(everyone, list(facts.languages.values()))
    )


def _followed_by(first: Program, second: Program) -> Program:
    """The second program's inputs are the first's inputs and outputs of the same names, or new."""
    names, ids = first.input_names + first.output_names, first.input_ids + first.output_ids
    ports, moved = dict(zip(names, ids, strict=True)), dict[int, int]()
    wanted = dict(zip(second.input_ids, second.input_names, strict=True))
    values = list(first.values)
    for index, entry in enumerate(second.values):
        if (place := ports.get(wanted.get(index, ""))) is None:
            values.append(renumbered(entry, moved))
        moved[index] = len(values) - 1 if place is None else place
    new = {name: moved[index] for index, name in wanted.items() if name not in ports}
    calls = (replace(call, args=tuple(moved[i] for i in call.args)) for call in second.chain)
    state = (State(s.name, moved[s.read], moved[s.write], moved[s.initial]) for s in second.state)
    joined = replace(
        first,
        chain=(*first.chain, *calls),
        values=tuple(values),
        input_ids=(*first.input_ids, *new.values()),
        input_names=(*first.input_names, *new),
        output_ids=tuple(moved[index] for index in second.output_ids),
        output_names=second.output_names,
        structure=None,
        state=(*first.state, *state),
    )
    return plan_memory(joined)


def _converted(document: Any, kind: type, what: str) -> Any:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise WgtorchError(f"{what}: {error}") from None
