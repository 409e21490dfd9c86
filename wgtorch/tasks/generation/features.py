"""Tokens that stand for rows of a picture's features, and the part that they take in a step."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tile:
    """`key` is its picture's digest and its own number. `features` has `count` rows.

    Under M-RoPE, its tokens lie in a grid that has so many `columns`.
    """

    key: tuple[bytes, int]
    features: Any
    count: int
    both_ways: bool
    columns: int = 0


class PictureToken(int):
    """It equals only the same row of the same picture, so a reused prefix has the same pictures."""

    tile: Tile
    row: int

    def __new__(cls, token: int, tile: Tile, row: int) -> PictureToken:
        self = super().__new__(cls, token)
        self.tile, self.row = tile, row
        return self

    def __eq__(self, other: object) -> bool:
        alike = isinstance(other, PictureToken) and other.row == self.row
        return alike and other.tile.key == self.tile.key  # type: ignore[attr-defined]

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class Prompt(list[int]):
    """A conversation's ids, with the pictures that are yet to be encoded."""

    def __init__(self, ids: Iterable[int], pictures: Sequence[Any]) -> None:
        super().__init__(ids)
        self.pictures = pictures


def readable(tokens: Sequence[int], past: int, count: int) -> int:
    """As many of `count` as a step may read. A tile that attends both ways is never cut."""
    following = tokens[past + count] if past + count < len(tokens) else None
    cuts = isinstance(following, PictureToken) and following.tile.both_ways
    return max(count - following.row, 0) if cuts else count  # type: ignore[union-attr]


def pictured(tokens: Sequence[int], places: NDArray[Any]) -> NDArray[np.int32]:
    """Which of a step's tokens have features. It also lets a tile see itself, in `places`."""
    flags = np.zeros(len(places), np.int32)
    for tile, _, at, count in runs(tokens):
        flags[at : at + count] = 1
        if tile.both_ways:
            places[at : at + count, 2] = places[at + count - 1, 2]
    return flags


def shifts_of(prompt: Sequence[int]) -> NDArray[np.int32]:
    """M-RoPE's positions less the tokens' own, with one row more for all that follows the prompt.

    A picture takes up only as many positions as its longer side has tokens.
    """
    shifts = np.zeros((len(prompt) + 1, 3), np.int32)
    for tile, _, at, count in runs(prompt):
        own = np.arange(count)
        shifts[at : at + count] += (np.stack([0 * own, *divmod(own, tile.columns)]) - own).T
        shifts[at + count :] += max(count // tile.columns, tile.columns) - count
    return shifts


def runs(tokens: Sequence[int]) -> Iterator[tuple[Tile, int, int, int]]:
    """For adjacent rows of one tile: the tile, the first row, its place, and how many there are."""
    keys = [
        (token.tile, at - token.row) if isinstance(token, PictureToken) else None
        for at, token in enumerate(tokens)
    ]
    at = 0
    for run, group in itertools.groupby(keys):
        count = len([*group])
        if run:
            yield run[0], at - run[1], at, count
        at += count
