"""Text to tokens, as a model's own tokenizer does it."""

from __future__ import annotations

import tokenizers

from wgtorch.errors import WgtorchError
from wgtorch.program.generation import Tokenizing

_CUT = 256
"""More tokens than cutting a text inside a word can add."""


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
        length = 16 * (limit + _CUT)
        while length < len(text):
            if len(self.encoding(text[:length], special=False)) > limit + _CUT:
                return True
            length *= 4
        return False

    def encoding(self, text: str, *, special: bool = True) -> tokenizers.Encoding:
        """The ids, and each one's word and place in the text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise WgtorchError(f"the text is not valid Unicode: {error}") from None
        return self.backend.encode(text, add_special_tokens=special)
