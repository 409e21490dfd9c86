"""A generator's texts and conversations as ids, and its ids as text. It needs no device."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wgtorch.errors import require
from wgtorch.program.generation import Tokenizing
from wgtorch.tasks.generation.control_tokens import ControlTokens
from wgtorch.tasks.generation.detokenising import Cleaner, Detokenizer
from wgtorch.tasks.generation.messages import ignores_tools, with_parts, with_tools_as_text
from wgtorch.tasks.generation.templates import render, template_inputs
from wgtorch.tasks.text import Tokenizer


class Codec:
    """A prompt far past `limit` tokens is refused before all of it is tokenised."""

    def __init__(self, facts: Tokenizing, limit: int) -> None:
        self.facts, self._limit, self.tokenizer = facts, limit, Tokenizer(facts)
        self._segmenter = facts.segmenter and Tokenizer(replace(facts, definition=facts.segmenter))
        added = self.tokenizer.backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {each.content: id for id, each in added.items()}
        self.special_tokens: dict[int, str] = {i: t.content for i, t in added.items() if t.special}

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        self._require_room(text)
        if not self._segmenter:
            return self.tokenizer.encode(text, special=special)
        id_of: Any = self.tokenizer.backend.token_to_id
        ids = map(id_of, self._segmenter.encoding(text, special=special).tokens)
        return [id_of(self.facts.special_tokens["unk_token"]) if i is None else i for i in ids]

    def encode_chat(
        self, messages: Any, variables: Mapping[str, Any], *, tells_of_tools: bool = False
    ) -> list[int]:
        """With `tells_of_tools`, the model learns of them even if its template has no place."""
        template = functools.partial(render, self.facts)
        inputs = with_parts(template_inputs(messages, variables), template)
        tells = tells_of_tools and ignores_tools(inputs, template)

        def rendered(inputs: Mapping[str, Any]) -> str:
            return template(with_tools_as_text(inputs) if tells else inputs)

        self._require_room(rendered(inputs))
        return self._control_tokens.encode(inputs, rendered)

    def detokenizer(self, after: Sequence[int] = ()) -> Detokenizer:
        return Detokenizer(self.tokenizer, after)

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        detokenizer, cleaner = self.detokenizer(after), Cleaner(self.facts.clean_up_spaces)
        yield from filter(None, (cleaner.push(detokenizer.push(token)) for token in tokens))
        yield from filter(None, [cleaner.push("", last=True)])

    def spelled(self, tokens: Sequence[int]) -> str:
        """With the special tokens, and the space that a text's first token would lose."""
        decode = functools.partial(self.tokenizer.backend.decode, skip_special_tokens=False)
        return str(decode([*tokens[:1], *tokens])[len(decode(tokens[:1])) :])

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self.facts, self.tokenizer)

    def _require_room(self, text: str) -> None:
        require(
            not (self._segmenter or self.tokenizer).overflows(text, self._limit),
            f"the prompt has far more than {self._limit:,} tokens, which leaves no room",
        )
