"""JSON schemas and regular expressions as masks over the vocabulary, which llguidance computes.

A mask has a bit for each token, set if the token may come next.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.tasks.generation.codec import Codec
from wgtorch.tasks.generation.markers import CHANNEL, END, MESSAGE, REASONING, START, Format
from wgtorch.tasks.generation.schemas import enforceable

Mask = NDArray[np.uint32]
Masks = Generator[Mask, int, None]
"""It gives the first mask, and the next for each token that it is sent."""

_JSON: Any = {
    # A small model that may write any amount of space tends to write nothing else.
    **{"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    **{"lenient": False, "coerce_one_of": False},
}
_ANY_TOKENS = '%llguidance {"no_forcing": true}'
"""Otherwise fixed text is tokenised, and a tokenizer that normalises it would change it."""
_SPACE = "\u2581"
"""SentencePiece's."""
_OF_PIECES = [
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
]


@dataclass(frozen=True)
class _Thought:
    """Free reasoning, between tokens that are forced. An `optional` one may be left unopened."""

    opening: Sequence[int] = ()
    closer: int | None = None
    following: Sequence[int] = ()
    optional: bool = False


class Grammars:
    def __init__(self, codec: Codec, vocabulary: int, ends: Sequence[int]) -> None:
        require(ends, "this model has no end token, which a schema or a regular expression needs")
        self._codec, backend = codec, codec.tokenizer.backend
        self._count = max(vocabulary, backend.get_vocab_size())
        self._words = -(-vocabulary // 32)
        self._ends = self._only(ends)
        self._written = ~(self._ends | self._only(codec.special_tokens))
        definition = json.loads(codec.facts.definition)
        if (definition.get("decoder") or {}).get("type") == "Metaspace":
            definition["decoder"] = {"type": "Sequence", "decoders": _OF_PIECES}
        try:
            self._tokenizer = llguidance.LLTokenizer(json.dumps(definition), self._count, ends[0])
        except ValueError as error:
            raise WgtorchError(f"this model's tokenizer cannot follow a grammar: {error}") from None
        space = backend.token_to_id(_SPACE)
        self._loses_a_space = space is not None and backend.decode([space]) == ""

    def masks(self, schema: Any, regex: str | None, format: Format, continues: bool) -> Masks:
        """A reply that `continues` a text has no space of its own before it."""
        thought = self._thought(format)
        lead = '" " ' if self._loses_a_space and not (continues or thought) else ""
        if regex is None:
            what, body = "schema", f"%json {_with_options(schema)}"
        else:
            what, body = "regular expression", f"/{llguidance.regex_to_lark(regex)}/"
        lark = f"{_ANY_TOKENS}\nstart: {lead}body\nbody: {body}"
        matcher = LLMatcher(self._tokenizer, lark, log_level=0)
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        require(not problems, f"the {what} cannot be enforced: {_brief(' '.join(problems))}")
        return self._masks(matcher, thought)

    def _masks(self, matcher: LLMatcher, thought: _Thought | None) -> Masks:
        if thought and thought.optional:
            token = yield self._allowed(matcher) | self._only(thought.opening[:1])
            if token != thought.opening[0]:
                matcher.consume_token(token)
                thought = None
        if thought:
            for token in thought.opening[thought.optional :]:
                yield self._only([token])
            while thought.closer is not None and (yield ~self._ends) != thought.closer:
                pass
            for token in thought.following:
                yield self._only([token])
        while True:
            matcher.consume_token((yield self._allowed(matcher)))

    def _allowed(self, matcher: LLMatcher) -> Mask:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32, self._words) & self._written
        if matcher.is_error():
            raise WgtorchError(f"the grammar cannot be enforced: {_brief(matcher.get_error())}")
        if matcher.is_accepting():
            return mask | self._ends
        require(
            mask.any(), "the grammar cannot be enforced: the model has no token that can follow"
        )
        return mask

    def _thought(self, format: Format) -> _Thought | None:
        added = self._codec.added_tokens

        def ids(text: str) -> list[int]:
            return self._codec.encode(text, special=False)

        if format.in_header:
            answer = ids(f"{START}assistant{CHANNEL}final{MESSAGE}")
            return _Thought(ids(f"{CHANNEL}analysis{MESSAGE}"), added[END], answer)
        if format.opened:
            closer = REASONING[format.opened]
            return _Thought(closer=added[closer]) if closer in added else _Thought(ids(closer))
        templates = "".join(self._codec.facts.templates.values()) if format.chat else ""
        for opener, closer in REASONING.items():
            if closer in added and closer in templates and closer not in format.prompt:
                return _Thought(ids(opener), added[closer], optional=True)
        return None

    def _only(self, tokens: Iterable[int]) -> Mask:
        flags = np.zeros(32 * self._words, np.bool_)
        flags[[token for token in tokens if token < len(flags)]] = True
        return np.packbits(flags, bitorder="little").view(np.uint32)


def _with_options(schema: Any) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(enforceable(schema), overrides=_JSON)
    except (ValueError, OverflowError) as error:
        raise WgtorchError(f"the schema cannot be enforced: {error}") from None
    return json.dumps(json.loads(grammar)["grammars"][0]["json_schema"])


def _brief(problem: str) -> str:
    """Without llguidance's copy of the grammar and of its own state."""
    return re.split(r"<state>|\n +\d+ \|", re.sub(r"^at \d+\(\d+\): ", "", problem))[0][:400]
