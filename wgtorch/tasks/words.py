"""When Whisper heard each token, by dynamic time warping, and which tokens make a word."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

UNSPACED = ("zh", "yue", "ja", "th", "lo", "my")
"""Languages that are written without spaces. Each token that ends a character ends a word."""
_PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"
_OPENING, _CLOSING = "\"'“¡¿([{-", "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001
_MOST_BYTES = 4
"""Of a character, and so the most tokens that it spans."""


class Word(NamedTuple):
    """With the places of its first and last tokens."""

    text: str
    first: int
    last: int


def token_ends(scores: Sequence[NDArray[Any]], frames: int, smoothing: int) -> list[int]:
    """The encoder's frame at which each token of a window ends, as in transformers.

    `scores` has heads x frames from the step that chose each token. The next step reads that token
    and looks for what follows it, so the last token has no end but the one before's.
    """
    if len(scores) < 2 or not scores[0][:, :frames].size:
        return [0] * len(scores)
    likeness = np.mean([_likeness(head, frames, smoothing) for head in np.stack(scores[1:], 1)], 0)
    ends = _warped(-likeness)
    return [*ends, ends[-1]]


def _likeness(scores: NDArray[Any], frames: int, smoothing: int) -> NDArray[Any]:
    """One head's weights, standardised over the tokens, with a median filter along the frames."""
    weights = np.exp(scores - scores.max(-1, keepdims=True), dtype=np.float64)
    weights = (weights / weights.sum(-1, keepdims=True))[:, :frames]
    spread, reach = weights.std(0), smoothing // 2
    weights = (weights - weights.mean(0)) / np.where(spread > 0, spread, 1)
    if weights.shape[1] <= reach:
        return weights  # type: ignore[no-any-return]
    mirrored = np.pad(weights, ((0, 0), (reach, reach)), "reflect")
    return np.sort(np.lib.stride_tricks.sliding_window_view(mirrored, smoothing, -1))[..., reach]


def _warped(costs: NDArray[Any]) -> list[int]:
    """The column at which the cheapest path from corner to corner enters each row."""
    totals = np.full(np.add(costs.shape, 1), np.inf)
    totals[0, 0] = 0
    for row, along in enumerate(costs.cumsum(1)):
        # A path enters the row at some column and then moves along it: a running minimum.
        entering = np.minimum(totals[row, :-1], totals[row, 1:]) + costs[row]
        totals[row + 1, 1:] = along + np.minimum.accumulate(entering - along)
    (row, column), entries = costs.shape, [0] * len(costs)
    while row and column:
        entries[row - 1] = column - 1
        (both, up), (left, _) = totals[row - 1 : row + 1, column - 1 : column + 1].tolist()
        climbs = min(both, up) < left
        row, column = row - climbs, column - (not climbs or both <= up)
    return entries


def words_of(
    tokens: Sequence[int], decode: Callable[[Sequence[int]], str], *, spaced: bool
) -> list[Word]:
    """Their texts add up to the whole. Punctuation joins the word that it opens or closes."""

    def goes_on(word: str, following: str) -> bool:
        return spaced and not following.startswith(" ") and following.strip() not in _PUNCTUATION

    def opens(word: str, following: str) -> bool:
        return word.startswith(" ") and word.strip() in _OPENING

    def closes(word: str, following: str) -> bool:
        return not word.endswith(" ") and following in _CLOSING

    words = list(_whole_characters(tokens, decode))
    for joins in (goes_on, opens, closes):
        parts, words = words, words[:1]
        for before, part in itertools.pairwise(parts):
            if joins(before.text, part.text):
                words[-1] = Word(words[-1].text + part.text, words[-1].first, part.last)
            else:
                words.append(part)
    return words


def _whole_characters(
    tokens: Sequence[int], decode: Callable[[Sequence[int]], str]
) -> Iterator[Word]:
    first = 0
    for last in range(len(tokens)):
        text = decode(tokens[first : last + 1])
        if "\ufffd" not in text or decode(tokens[first : last + _MOST_BYTES]).startswith(text):
            yield from [Word(text, first, last)] if text else []
            first = last + 1
