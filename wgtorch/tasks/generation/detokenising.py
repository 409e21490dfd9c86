"""Tokens to text, a piece at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from wgtorch.tasks.text import Tokenizer

_UNFINISHED = "\ufffd"
_MOST_HELD = 3
"""The tokens that an unfinished character can span."""
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""What `clean_up_tokenization_spaces` takes the spaces from, in its order."""


class Detokenizer:
    """Gives each character as soon as it is whole, so a text that is cut off loses none.

    Special tokens are left out.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._decode = functools.partial(tokenizer.backend.decode, skip_special_tokens=True)
        # A token's text can depend on those before it, so each piece is decoded after the last.
        # The library's DecodeStream does that too, but raises on a stray byte.
        self._shown, self._fresh = list(after), list[int]()
        while len(self._fresh) < _MOST_HELD and self._decode(self._shown).endswith(_UNFINISHED):
            self._fresh.insert(0, self._shown.pop())
        self._sent = len(self._fresh_text().rstrip(_UNFINISHED)) if self._fresh else 0

    def push(self, token: int) -> str:
        self._fresh.append(token)
        text = self._fresh_text()
        piece = text.rstrip(_UNFINISHED)[self._sent :]
        self._sent += len(piece)
        if text and not text.endswith(_UNFINISHED):
            self._shown, self._fresh, self._sent = self._fresh, [], 0
        return piece

    def drop_unfinished(self) -> None:
        """The stray bytes of one part of a reply must not open the next."""
        self._fresh, self._sent = [], 0

    def _fresh_text(self) -> str:
        return str(self._decode(self._shown + self._fresh)[len(self._decode(self._shown)) :])


class Cleaner:
    """Takes out the spaces before punctuation and contractions, wherever the pieces divide."""

    def __init__(self, active: bool) -> None:
        self._held = dict.fromkeys(_SPACED if active else (), "")

    def push(self, text: str, *, last: bool = False) -> str:
        for old, held in self._held.items():
            *before, rest = (held + text).split(old)
            cut = len(rest) - (0 if last else unfinished(rest, [old]))
            text, self._held[old] = old.strip().join([*before, rest[:cut]]), rest[cut:]
        return text


def cleaned(text: str) -> str:
    return Cleaner(True).push(text, last=True)


class Stopper:
    """Gives a text up to the stop string that is complete first, and so holds back their starts."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.stopped = stops, "", False

    def push(self, text: str, *, last: bool = False) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        cut = len(text) - (0 if last else unfinished(text, self._stops))
        self._held = text[cut:]
        return text[:cut]


def unfinished(text: str, wholes: Iterable[str]) -> int:
    """The length of the longest end of a text that more text could make one of the wholes."""
    longest = 0
    for whole in wholes:
        at = text.find(whole[0], max(len(text) - len(whole) + 1, 0))
        while at >= 0 and not whole.startswith(text[at:]):
            at = text.find(whole[0], at + 1)
        longest = max(longest, len(text) - at if at >= 0 else 0)
    return longest
