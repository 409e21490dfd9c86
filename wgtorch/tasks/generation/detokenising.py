"""Tokens to text, a piece at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from wgtorch.tasks.text import Tokenizer

_UNFINISHED = "\ufffd"
_MOST_HELD = 3
"""The tokens that an unfinished character can span."""
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""What `clean_up_tokenization_spaces` takes the spaces from, in its order."""


def stream(tokenizer: Tokenizer, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
    """Each character as soon as it is whole, so a text that is cut off loses none.

    Special tokens are left out.
    """
    decode = functools.partial(tokenizer.backend.decode, skip_special_tokens=True)
    # A token's text can depend on those before it, so each piece is decoded after the last.
    # The library's DecodeStream does that too, but raises on a stray byte.
    shown, fresh = list(after), list[int]()
    while len(fresh) < _MOST_HELD and decode(shown).endswith(_UNFINISHED):
        fresh.insert(0, shown.pop())

    def fresh_text() -> str:
        return str(decode(shown + fresh)[len(decode(shown)) :])

    sent = len(fresh_text().rstrip(_UNFINISHED)) if fresh else 0
    for token in tokens:
        fresh.append(token)
        text = fresh_text()
        whole = text.rstrip(_UNFINISHED)
        if piece := whole[sent:]:
            sent = len(whole)
            yield piece
        if text and text == whole:
            shown, fresh, sent = fresh, [], 0


def cleaned(pieces: Iterator[str]) -> Iterator[str]:
    """Without the spaces before punctuation and contractions, wherever the pieces divide."""
    for spaced in _SPACED:
        pieces = _replaced(pieces, spaced, spaced.strip())
    return pieces


def _replaced(pieces: Iterator[str], old: str, new: str) -> Iterator[str]:
    held = ""
    for piece in pieces:
        *before, rest = (held + piece).split(old)
        held = next(old[:n] for n in reversed(range(len(old))) if rest.endswith(old[:n]))
        if ready := new.join([*before, rest.removesuffix(held)]):
            yield ready
    if held:
        yield held
