"""Text to tokens, as a model's own tokenizer does it."""

from __future__ import annotations

import tokenizers

from wgtorch.errors import WgtorchError
from wgtorch.program.generation import Tokenizing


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

    def encoding(self, text: str, *, special: bool = True) -> tokenizers.Encoding:
        """The ids, and each one's word and place in the text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise WgtorchError(f"the text is not valid Unicode: {error}") from None
        return self.backend.encode(text, add_special_tokens=special)
