"""A conversation about pictures with no device: what each program of its model is given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from wgtorch.program.steps import FEATURES, PICTURED, PLACES, SHIFTS, Row, step_inputs
from wgtorch.tasks.generation.features import Tile, pictured, readable, runs, shifts_of
from wgtorch.tasks.generation.pictures import PictureCodec, as_tiles, digest_of, with_features

QUESTION = "What is in this picture?"


def asking(pictures: Sequence[Any], text: str = QUESTION) -> dict[str, Any]:
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def rehearsed_prompt(
    codec: PictureCodec, message: Any, encode: Callable[[Image.Image], Sequence[NDArray[Any]]]
) -> list[int]:
    """`encode` gives the features of each tile of a picture."""
    vision = codec.vision

    def tiles(picture: Image.Image) -> list[Tile]:
        return as_tiles(picture, digest_of(picture), vision, encode(picture))

    return with_features(codec.encode_chat([message], {}), vision, tiles)


def steps_of(
    prompt: Sequence[int], names: Sequence[str], chunk: int, context: int, width: int
) -> Iterator[dict[str, NDArray[Any]]]:
    """The inputs of the steps that read it, in chunks, with the last token alone as in decode."""
    ends, last = [0], len(prompt) - 1
    while (past := ends[-1]) < last:
        ends.append(past + (readable(prompt, past, min(chunk, last - past)) or chunk))
    for step, (past, end) in enumerate(itertools.pairwise([*ends, len(prompt)])):
        tokens, rows = prompt[past:end], [Row.in_turn(step, past, end - past)]
        arrays = step_inputs(names, [*map(int, tokens)], rows, context, width=width)
        given = dict(zip(names, arrays, strict=True))
        for tile, row, at, count in runs(tokens):
            given[FEATURES][at : at + count] = tile.features[row : row + count]
        given[PICTURED][:] = pictured(tokens, given[PLACES])
        if SHIFTS in given:
            given[SHIFTS][:] = shifts_of(prompt)[past:end]
        yield given
