"""Tokens to text, a piece at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from wgtorch.tasks.text import Tokenizer

_UNFINISHED = "\ufffd"
_MOST_HELD = 3
"""The tokens that an unfinished character can span."""


def stream(tokenizer: Tokenizer, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
    """Pieces of text, none of which ends inside a character. Special tokens are left out."""
    decode = functools.partial(tokenizer.backend.decode, skip_special_tokens=True)
    # A token's text can depend on those before it, so each piece is decoded after the last.
    # The library's DecodeStream does that too, but raises on a stray byte.
    shown, fresh = list(after), list[int]()
    while len(fresh) < _MOST_HELD and decode(shown).endswith(_UNFINISHED):
        fresh.insert(0, shown.pop())
    for token in tokens:
        fresh.append(token)
        piece = decode(shown + fresh)[len(decode(shown)) :]
        if piece and not piece.endswith(_UNFINISHED):
            shown, fresh = fresh, []
            yield piece
