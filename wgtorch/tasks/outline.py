"""The best of SAM's masks at a picture's own size: a program, and a picture's way through it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.program.builder import Builder
from wgtorch.program.model import Program
from wgtorch.tasks.session import NOT_FINITE

TILE = 2048
BITS = 16
"""Pixels to a number, so that little is read back."""
_BILINEAR, _BORDER = 0, 1


def enlarging(masks: Sequence[int], frame: Sequence[int] | None) -> Program:
    """It samples the best mask, first resized to any `frame`, at `ys` and `xs` from -1 to 1.

    Each number has a bit for each of its pixels. All are -1 if a mask or a score is not finite.
    It has no index and no integer sum, so there is no fault to read back with them.
    """
    builder = Builder()
    call = builder.call
    rows = Size.of(Symbol("rows", 1, TILE, TILE // 2))
    words = Size.of(Symbol("words", 1, TILE // BITS, TILE // BITS // 2))
    given = builder.input("masks", masks), builder.input("scores", masks[:2])
    ys, xs = builder.input("ys", [rows, 1]), builder.input("xs", [words, BITS])

    numbers = builder.constant(np.arange(masks[1], dtype=np.int32).reshape(-1, 1, 1))
    chosen = call("aten.eq.Tensor", numbers, call("aten.argmax.default", given[1], 1))
    best = call("aten.sum.dim_IntList", call("aten.mul.Tensor", given[0], chosen), [1], True)
    if frame:
        best = call("aten.upsample_bilinear2d.vec", best, list(frame), False, None)
    places = call("aten.view_copy.default", xs, [1, words * BITS]), ys
    spread = [call("aten.expand_copy.default", each, [1, rows, words * BITS]) for each in places]
    grid = call("aten.stack.default", spread, 3)
    logits = call("aten.grid_sampler_2d.default", best, grid, _BILINEAR, _BORDER, True)
    inside = call("aten.gt.Scalar", call("aten.view_copy.default", logits, [rows, words, BITS]), 0)
    worth = builder.constant(np.exp2(np.arange(BITS)).astype(np.float32))
    packed = call("aten.sum.dim_IntList", call("aten.mul.Tensor", inside, worth), [2])

    total = call("aten.add.Tensor", *(call("aten.sum.default", each, None) for each in given))
    spoilt = (call(f"aten.{test}.default", total) for test in ("isnan", "isinf"))
    failure = call("aten.logical_or.default", *spoilt)
    return builder.build({"bits": call("aten.masked_fill.Scalar", packed, failure, -1)})


def places_in(own: int, kept: slice, length: int) -> NDArray[np.float32]:
    """Where each of `own` pixels lies in the `kept` part of a side, as `interpolate` has it."""
    count = kept.stop - kept.start
    centres = ((np.arange(own) + 0.5) * (count / own) - 0.5).clip(0, count - 1) + kept.start
    return np.asarray(centres * (2 / max(length - 1, 1)) - 1, np.float32)


def enlarged(run: Callable[..., Any], xs: NDArray[Any], ys: NDArray[Any]) -> NDArray[np.bool_]:
    """`run` is the program's, given its masks and scores."""
    words, step = np.resize(xs, (-(-len(xs) // BITS), BITS)), TILE // BITS
    packed = np.empty((len(ys), len(words)), "<u2")
    for top, left in itertools.product(range(0, len(ys), TILE), range(0, len(words), step)):
        tile = np.asarray(run(ys[top : top + TILE, None], words[left : left + step])[0])
        require(tile[0, 0] >= 0, NOT_FINITE)
        packed[top : top + TILE, left : left + step] = tile
    return np.unpackbits(packed.view(np.uint8), 1, len(xs), "little").view(bool)
