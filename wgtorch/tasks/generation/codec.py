"""A generator's texts and conversations as ids, and its ids as text. It needs no device."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.program.generation import Tokenizing
from wgtorch.tasks.generation.control_tokens import ControlTokens
from wgtorch.tasks.generation.detokenising import cleaned, stream
from wgtorch.tasks.generation.templates import render, template_inputs
from wgtorch.tasks.text import Tokenizer


class Codec:
    """A prompt far past `limit` tokens is refused before all of it is tokenised."""

    def __init__(self, facts: Tokenizing, limit: int) -> None:
        self._facts, self._limit, self._tokenizer = facts, limit, Tokenizer(facts)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        self._require_room(text)
        return self._tokenizer.encode(text, special=special)

    def encode_chat(self, messages: Any, variables: Mapping[str, Any]) -> list[int]:
        inputs, rendered = (
            template_inputs(messages, variables),
            functools.partial(render, self._facts),
        )
        self._require_room(rendered(inputs))
        return self._control_tokens.encode(inputs, rendered)

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        pieces = stream(self._tokenizer, tokens, after)
        return cleaned(pieces) if self._facts.clean_up_spaces else pieces

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._facts, self._tokenizer)

    def _require_room(self, text: str) -> None:
        require(
            not self._tokenizer.overflows(text, self._limit),
            f"the prompt has far more than {self._limit:,} tokens, which leaves no room",
        )
