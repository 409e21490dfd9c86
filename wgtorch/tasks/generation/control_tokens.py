"""Keeping control tokens that were typed in a message as text, while the template's own stay.

Before the template runs, each is replaced by a stand-in that no message can hold. The rendered
prompt is then tokenised in pieces: around the stand-ins as usual, and for them as plain text.
"""

from __future__ import annotations

import functools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import tokenizers

from wgtorch.program.generation import Tokenizing
from wgtorch.tasks.text import Tokenizer

_MARKUP = re.compile(r"<[|\uff5c].+[|\uff5c]>|</?(think|tool|function)\w*>")
"""Templates build some tokens from parts, and leave others for the model to write."""
_WORDS = re.compile(r"[\w\s]*")
_TRUSTED_ROLES = ("system", "developer")


@dataclass(frozen=True)
class AddedToken:
    id: int
    content: str
    special: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class _Definition:
    added_tokens: tuple[AddedToken, ...] = ()


def control_tokens(facts: Tokenizing) -> list[AddedToken]:
    """The added tokens that give a conversation its structure. Others only extend a vocabulary."""
    templates = "\0".join(facts.templates.values())

    def controls(text: str) -> bool:
        written = text in templates and not _WORDS.fullmatch(text)
        return written or text in facts.control_tokens or bool(_MARKUP.fullmatch(text))

    added = msgspec.json.decode(facts.definition, type=_Definition).added_tokens
    return [token for token in added if token.special or controls(token.content)]


class ControlTokens:
    def __init__(self, facts: Tokenizing, tokenizer: Tokenizer) -> None:
        self._tokenizer, tokens = tokenizer, control_tokens(facts)
        self._all = _pattern(token.content for token in tokens)
        self._special = _pattern(token.content for token in tokens if token.special)
        known = [
            token for token in tokens if token.content != facts.special_tokens.get("unk_token")
        ]
        self._ids = {token.id for token in known}
        normalises = tokenizer.backend.normalizer is not None
        self._respelled = {token.id for token in known if token.normalized and normalises}
        """These also match other spellings, such as capitals."""

    def encode(
        self, inputs: Mapping[str, Any], render: Callable[[Mapping[str, Any]], str]
    ) -> list[int]:
        """The ids of what `render` makes of a template's inputs."""
        typed: list[str] = []
        mark = f"~{secrets.randbits(64)}:"

        def stand_in(text: str) -> str:
            typed.append(text)
            return f"{mark}{len(typed) - 1}~"

        def hidden(value: Any, role: Any = None) -> Any:
            # A model's own reply holds its markers of reasoning and of calls, but no special token.
            pattern = self._special if role == "assistant" else self._all
            return value if role in _TRUSTED_ROLES else self._hidden(value, pattern, stand_in)

        safe = {name: hidden(inputs[name]) for name in ("tools", "documents")}
        safe["messages"] = [hidden(each, each["role"]) for each in inputs["messages"]]
        first, *rest = re.split(rf"{mark}(\d+)~", render({**inputs, **safe}))
        ids = self._usual(first)
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            ids += self._as_text(typed[int(number)]) + _continuing(self._usual, following)
        return ids

    def _hidden(self, value: Any, pattern: re.Pattern[str], stand_in: Callable[[str], str]) -> Any:
        again = functools.partial(self._hidden, pattern=pattern, stand_in=stand_in)
        if isinstance(value, str):
            text = pattern.sub(lambda found: stand_in(found[0]), value)
            if pattern is self._all and self._respells(text):
                return re.sub(r"\S+", lambda word: self._word(word[0], pattern, stand_in), value)
            return text
        if isinstance(value, dict):
            return {again(key): again(each) for key, each in value.items()}
        if not isinstance(value, list | tuple):
            return value
        items = type(value)(map(again, value))
        # A template joins the parts of a message, so a token may be spread over several.
        parts = [p for p in items if isinstance(p, dict) and isinstance(p.get("text"), str)]
        joined = "".join(part["text"].strip() for part in parts)
        if pattern.search(joined) or (pattern is self._all and self._respells(joined)):
            for part in parts:
                part["text"] += stand_in("")
        return items

    def _word(self, word: str, pattern: re.Pattern[str], stand_in: Callable[[str], str]) -> str:
        return stand_in(word) if pattern.search(word) or self._respells(word) else word

    def _respells(self, text: str) -> bool:
        return bool(self._respelled and self._respelled.intersection(self._usual(text)))

    def _usual(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special=False)

    def _as_text(self, text: str) -> list[int]:
        ids = _continuing(lambda each: list(self._bare.encode(each).ids), text)
        # Some vocabularies, such as T5's, hold control tokens as ordinary pieces too.
        if len(text) > 1 and not self._ids.isdisjoint(ids):
            return [token for character in text for token in self._as_text(character)]
        return ids

    @functools.cached_property
    def _bare(self) -> tokenizers.Tokenizer:
        """The tokenizer without its added tokens."""
        backend = self._tokenizer.backend
        bare = tokenizers.Tokenizer(backend.model)
        bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        return bare


def _pattern(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _continuing(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """The ids of a text after a line break, where SentencePiece puts no space before it."""
    lead, ids = encode("\n"), encode("\n" + text)
    return ids[len(lead) :] if ids[: len(lead)] == lead else encode(text)
