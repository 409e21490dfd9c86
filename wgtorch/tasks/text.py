"""Text to tokens, as a model's own tokenizer does it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tokenizers

from wgtorch.errors import WgtorchError, require
from wgtorch.program.generation import Tokenizing

_CUT = 256
"""More tokens than cutting a text inside a word can add."""
_TOGETHER = 512
"""Texts that are tokenised at once, on all cores."""


class Tokenizer:
    def __init__(self, facts: Tokenizing) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_str(facts.definition)
        except Exception as error:  # The library has no class of its own for them.
            raise WgtorchError(f"the program's tokenizer cannot be read: {error}") from None
        self.pad_token: int = (self.backend.padding or {}).get("pad_id", 0)
        self.backend.no_truncation()
        self.backend.no_padding()

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        return list(self.encoding(text, special=special).ids)

    def overflows(self, text: str, limit: int) -> bool:
        """Whether a beginning of the text is already far past `limit` tokens.

        It tokenises little more than that beginning. False leaves the exact count to the caller.
        """
        return len(self.enough(text, limit)) < len(text)

    def enough(self, text: str, limit: int, cut: str = "right") -> str:
        """The text, or a part of it that keeps the same `limit` tokens when cut at that end."""
        length = 16 * (limit + _CUT)
        while length < len(text):
            part = text[:length] if cut == "right" else text[-length:]
            if len(self.encoding(part, special=False)) > limit + _CUT:
                return part
            length *= 4
        return _valid(text)

    def encoding(self, text: str, *, special: bool = True) -> tokenizers.Encoding:
        """The ids, and each one's word and place in the text."""
        return self.backend.encode(_valid(text), add_special_tokens=special)

    def pair(self, first: str, second: str) -> tokenizers.Encoding:
        """Whole, and with its special tokens. `sequence_ids` says which text a token is from."""
        return self.backend.encode(_valid(first), _valid(second))

    def encodings(self, items: Sequence[tuple[str, ...]]) -> Iterator[tokenizers.Encoding]:
        """Of each text or pair of texts, without their places."""
        for start in range(0, len(items), _TOGETHER):
            some = [each if each[1:] else each[0] for each in items[start : start + _TOGETHER]]
            yield from self.backend.encode_batch_fast(some)

    def truncated(self, texts: tuple[str, ...], limit: int, side: str) -> tokenizers.Encoding:
        """A text or a pair in `limit` tokens, the special ones among them."""
        room = limit - self.backend.num_special_tokens_to_add(len(texts) == 2)
        require(room > 0, f"this model's {limit} tokens leave no room for a text")
        parts = [self.encoding(texts[0], special=False)]
        parts += [self.backend.encode("", text, add_special_tokens=False) for text in texts[1:]]
        # The library keeps all that it cuts off, and for a pair in every combination. So each text
        # is first brought near the limit, with the longer still the longer: it keeps the odd token.
        shortest = min(map(len, parts))
        for part in parts:
            kept = limit + (len(part) > shortest)
            part.truncate(kept + 1, direction=side)
            part.truncate(kept, direction=side)  # This drops what the first cut off.
        self.backend.enable_truncation(limit, direction=side)
        try:
            return self.backend.post_process(parts[0], parts[1] if parts[1:] else None)
        finally:
            self.backend.no_truncation()

    def length_as_prompt(self, prompt: str) -> int:
        """Its tokens, but not the special one that would end it if no text followed."""
        ids, added = self.encode(prompt), self.backend.get_added_tokens_decoder()
        return len(ids) - sum(last in added and added[last].special for last in ids[-1:])


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WgtorchError(f"the text is not valid Unicode: {error}") from None
    return text
