"""Programs that generate: what their metadata says, and the sampler that is added to run them.

steps.py describes their inputs and output.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeGuard

import msgspec
import numpy as np

from wgtorch.errors import require
from wgtorch.ops.cache import WRITE_CACHE
from wgtorch.ops.sampling import MOST_BIASES, NEXT_TOKEN, TOP_LOGPROBS, Ban, Choice
from wgtorch.program.builder import Builder
from wgtorch.program.capacity import with_room
from wgtorch.program.contents import State, renumbered
from wgtorch.program.last_tokens import picked_early
from wgtorch.program.loading import derived
from wgtorch.program.memory import plan_memory
from wgtorch.program.metadata import converted
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import specialised
from wgtorch.program.speech import Speech, from_version_2
from wgtorch.program.steps import (
    ALIGNMENT,
    FEATURES,
    KEY,
    LENGTH,
    LOGITS,
    PICTURED,
    PLACES,
    ROWS,
    SHIFTS,
    SOURCE,
    START,
    TOKENS,
    TOTAL,
    is_packed,
)

SETTINGS, TOKEN, HISTORY = "settings", "token", "history"
BIASES, MASK, LOGPROBS = "biases", "mask", "logprobs"
"""The sampler's own inputs, outputs and state."""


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
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    def __post_init__(self) -> None:
        require(self.num_beams >= 1, f"num_beams must be 1 or more, not {self.num_beams}")
        require(math.isfinite(self.length_penalty), "length_penalty must be a finite number")
        for name, number in vars(self).items():
            if name in ("length_penalty", "early_stopping"):
                continue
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
        return converted(vars(self) | given, Settings, "a setting is wrong")

    def usual_temperature(self, num_beams: int | None) -> float:
        """For a request that follows the model's own, unless it asks for a search."""
        return 0.0 if (num_beams or 1) > 1 else self.temperature

    def long_enough(self, length: int) -> int:
        """The length from which a text may end, after a prompt of this one."""
        return length + self.min_new_tokens if self.min_new_tokens else self.min_length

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
    `clean_up_spaces` is transformers' `clean_up_tokenization_spaces`. A `segmenter` is a second
    tokenizer.json, which splits a text into pieces to look up in the first. `languages` are those
    that a model translates between, each with its token.
    """

    definition: str
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    named_templates: dict[str, str] = field(default_factory=dict)
    control_tokens: tuple[str, ...] = ()
    clean_up_spaces: bool = False
    segmenter: str | None = None
    stop_strings: tuple[str, ...] = ()
    languages: dict[str, int] = field(default_factory=dict)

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
    `context` is the default, for which the stored state has room, and a packed step may be loaded
    with up to `limit`. A beam search `renormalises` its scores after the bans, or does not.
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
    limit: int | None = None
    renormalises: bool = False

    @staticmethod
    def of(program: Program) -> Generation:
        problem = f"expected a Program, not {type(program).__name__}: wgtorch.load reads one"
        require(isinstance(program, Program), problem)
        require(
            generates(program),
            "this program does not generate: export the model with wgtorch.export_generator, or "
            "`wgtorch export --generate`",
        )
        facts = converted(program.metadata[KEY], Generation, f"metadata.{KEY}")
        shapes = list(program.input_shapes.values())
        packed, start = is_packed(program), program.sizes.get(START)
        seeing = [(FEATURES, PICTURED), (FEATURES, PICTURED, SHIFTS)] if packed else []
        rest: list[tuple[str, ...]] = [(TOTAL,)] if facts.rope_switch else [(), (SOURCE,), *seeing]
        require(
            program.input_names[2:] in [(ROWS,) * packed + names for names in rest]
            and program.output_names in ((LOGITS,), (LOGITS, ALIGNMENT))
            and [len(shape) for shape in shapes[:2]] == [2, 2]
            and LENGTH in program.sizes
            and 1 < facts.context <= ((facts.limit if packed else start and start.max) or 0),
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
        read = text and (text.segmenter or text.stop_strings)
        stepped = self.limit or self.rope_switch or self.settings.num_beams > 1
        return bool(written or read or self.speech or stepped or longest < self.context)

    def as_metadata(self) -> dict[str, Any]:
        document = msgspec.json.decode(msgspec.json.encode(self))
        return {KEY: document | ({"version": "3"} if self.is_newer else {})}


def generates(program: Program | Model) -> TypeGuard[Program]:
    """Version 1 left the key free for its users. It had neither sizes that vary nor state."""
    fits = isinstance(program, Program) and bool(program.sizes or program.state)
    first = ((TOKENS, PLACES), (TOKENS, START))
    return fits and program.input_names[:2] in first and KEY in program.metadata


def limit_of(program: Program) -> int:
    """The longest context that it can be loaded with."""
    return Generation.of(program).limit or program.sizes[START].max


def vocabulary_of(program: Program) -> int:
    return program.tensor(program.output_ids[0]).shape[-1]


def starts_a_text(program: Program, inputs: Sequence[Any]) -> bool:
    """Such a run reads nothing that earlier ones left in the cache."""
    if not generates(program):
        return False
    return bool(inputs[1][0, 1] == 0 if is_packed(program) else len(inputs[1]) == 1)


def with_sampler(program: Program, context: int | None = None, slots: int | None = None) -> Program:
    """The program with a `Choice` for each row as an input, and the next tokens as an output.

    It has room for `slots` sequences. Without that, it has one, and is ready to be given more.
    """
    facts, count, builder = Generation.of(program), vocabulary_of(program), Builder()
    context = context or facts.context
    step = specialised(program, {ROWS: 1}) if slots == 1 and ROWS in program.sizes else program
    # A bundle's checks follow every value of the stored step, so there it stays as it is.
    step = picked_early(step) if slots else step
    tokens = builder.input(TOKENS, step.input_shapes[TOKENS], "int64")
    scores = step.tensor(step.output_ids[0])
    (_, length), (rows, _) = tokens.shape, scores.shape
    places = builder.input(PLACES, (length, 4), "int64")
    table = builder.input(ROWS, (rows, 5), "int64")
    logits = builder.input(LOGITS, scores.shape, scores.dtype)
    settings = builder.input(SETTINGS, (rows, len(Choice._fields)))
    biases = builder.input(BIASES, (rows, 2 * MOST_BIASES))
    mask = builder.input(MASK, (rows, -(-count // 32)), "int32")

    history = builder.state(HISTORY, np.int64(0), (context, 1, 1))
    column = builder.call("aten.view_copy.default", tokens, [length, 1, 1])
    (newer,) = builder.call(WRITE_CACHE, places, 0, history, column)
    builder.update(history, newer)
    if rows == 1:
        ends = builder.call("aten.slice_copy.Tensor", places, 0, length - 1, length)
    else:
        lasts = builder.call("aten.select_copy.int", table, 1, 4)
        ends = builder.call("aten.index_select.default", places, 0, lasts)
    bans = builder.constant(bans_of(facts, count))
    rules = facts.speech.rules(count, facts.end_tokens) if facts.speech else []
    token = builder.call(NEXT_TOKEN, logits, newer, bans, settings, rules, ends, biases, mask)
    outputs = {TOKEN: token, LOGPROBS: builder.call(TOP_LOGPROBS, logits, token, settings)}
    joined = with_room(_followed_by(step, builder.build(outputs)), context, slots or 1)
    return derived(joined, program, f"sampler {context} {slots}")


def bans_of(facts: Generation, count: int) -> Any:
    everyone = np.arange(count)
    return np.uint8(
        Ban.ALWAYS * np.isin(everyone, facts.suppressed)
        + Ban.AT_FIRST * np.isin(everyone, facts.suppressed_first)
        + Ban.UNTIL_LONG_ENOUGH * np.isin(everyone, facts.end_tokens)
        + Ban.AS_A_LANGUAGE * ~np.isin(everyone, list(facts.languages.values()))
    )


def _followed_by(first: Program, second: Program) -> Program:
    """The second program's inputs are the first's inputs and outputs of the same names, or new.

    Its outputs come before the first's.
    """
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
        output_ids=(*(moved[index] for index in second.output_ids), *first.output_ids),
        output_names=(*second.output_names, *first.output_names),
        structure=None,
        state=(*first.state, *state),
    )
    return plan_memory(joined)
