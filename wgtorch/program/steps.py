"""The inputs of a generator's step.

`tokens` is [1, length], and the output is the logits after the last token of each row. A row is a
run of tokens from one sequence: a piece of a prompt, or the one token that decode reads.

A packed step takes several rows side by side. `places` says where each token belongs (see
ops/cache.py), and `rows` is [rows, 5]: the slots of recurrent state that a row starts from and
leaves its own in, its count of tokens, and the first and last of them.

Where a model's attention is not our operator, a step takes one row, and its position is a size:
the first axis of `start`, which is empty, counted from 1. Version 2 has only such steps.

An encoder reads `source`, the last input, and all the rows of a step attend to that one.

A model with a RoPE switch also takes `total`, the length of the text that is being read.

A model that chats about pictures also takes `features`, [length, width], and `pictured`, [length].
A token whose flag is not 0 is read as its row of features. With M-RoPE it takes `shifts` too,
[length, 3]: what is added to a token's position along time, down and across. They stay the same
from one step of decode to the next.

Whisper's step may also give `alignment`, [1, heads, frames]: its last token's scores in the
cross-attention heads that follow the speech, before their softmax.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wgtorch.program.contents import Contents

TOKENS, PLACES, ROWS, START, SOURCE, TOTAL = "tokens", "places", "rows", "start", "source", "total"
LOGITS, ALIGNMENT, LENGTH, KEY = "logits", "alignment", "length", "generation"
FEATURES, PICTURED, SHIFTS = "features", "pictured", "shifts"
SQUARES, GRID, WINDOWS = "squares", "grid", "windows"
"""The inputs of a vision program that takes a picture of any shape: see vision.py."""


class Row(NamedTuple):
    """`count` tokens that follow `past` others in a slot. A `source` of -1 is a fresh state."""

    slot: int
    past: int
    count: int  # type: ignore[assignment]
    source: int
    target: int

    @staticmethod
    def alone(past: int, count: int) -> Row:
        """Of the only text there is, which is read once from start to end."""
        return Row(0, past, count, 0 if past else -1, 0)

    @staticmethod
    def in_turn(step: int, past: int, count: int) -> Row:
        """The same, but as in a generator, no step leaves its state where it found one."""
        return Row(0, past, count, (step - 1) % 2 if past else -1, step % 2)


def is_packed(program: Contents) -> bool:
    return KEY in program.metadata and program.input_names[:2] == (TOKENS, PLACES)


def reads_squares(program: Contents) -> bool:
    return program.input_names[:2] == (SQUARES, GRID)


def encodes_pictures(program: Contents) -> bool:
    return len(program.input_shapes.get(SOURCE, ())) == 4


def tables(rows: Sequence[Row], context: int) -> dict[str, NDArray[Any]]:
    """`places` and `rows`."""
    places, table = list[tuple[int, ...]](), []
    for slot, past, count, source, target in rows:
        table.append((source, target, count, len(places), len(places) + count - 1))
        places += [(slot, at, at + 1, context) for at in range(past, past + count)]
    return {PLACES: np.array(places, np.int32), ROWS: np.array(table, np.int32)}


def step_inputs(
    names: Sequence[str],
    tokens: Any,
    rows: Sequence[Row],
    context: int,
    total: int = 0,
    source: Any = None,
    width: int = 0,
) -> list[NDArray[Any]]:
    """The inputs of these names, as a program declares them. Features are `width` zeros."""
    arrays = {name: table.astype(np.int64) for name, table in tables(rows, context).items()}
    arrays[TOKENS] = np.asarray(tokens).reshape(1, -1)
    arrays[FEATURES] = np.zeros((arrays[TOKENS].size, width), np.float32)
    arrays[PICTURED] = np.zeros(arrays[TOKENS].size, np.int64)
    arrays[SHIFTS] = np.zeros((arrays[TOKENS].size, 3), np.int64)
    arrays[START] = np.empty((rows[0].past + 1, 0), np.float32)
    arrays[TOTAL] = np.array([max(total, *(row.past + row.count for row in rows))])
    return [source if name == SOURCE else arrays[name] for name in names]


def width_of(program: Contents) -> int:
    """Of its features, if it takes any."""
    return program.input_shapes.get(FEATURES, (0,))[-1]


def made_up_inputs(
    program: Contents, arrays: Sequence[NDArray[Any]], context: int, past: int = 0
) -> list[NDArray[Any]]:
    """Inputs of the same shapes, with tables that make sense: the rows are pieces of one text."""
    given = dict(zip(program.input_names, arrays, strict=True))
    if ROWS in given:
        length, count = given[TOKENS].size, len(given[ROWS])
        firsts = [min(number, length - 1) for number in range(count)]
        table = [(-1, -1, 1, at, at) for at in firsts[:-1]]
        table.append((-1, 0, length - firsts[-1], firsts[-1], length - 1))
        made = tables([Row.alone(past, length)], context) | {ROWS: np.array(table)}
        given |= {name: made[name].astype(given[name].dtype) for name in made.keys() & given.keys()}
    return list(given.values())
