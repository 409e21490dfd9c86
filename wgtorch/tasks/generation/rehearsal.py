"""A conversation about pictures with no device: what each program of its model is given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.program.steps import FEATURES, PICTURED, PLACES, ROWS, TOKENS, Row, step_inputs
from wgtorch.tasks.generation.features import Tile, pictured, readable, runs
from wgtorch.tasks.generation.pictures import PictureCodec, digest_of, with_features

QUESTION = "What is in this picture?"


def asking(pictures: Sequence[Any], text: str = QUESTION) -> dict[str, Any]:
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def rehearsed_prompt(
    codec: PictureCodec, message: Any, encode: Callable[[Image.Image], Sequence[NDArray[Any]]]
) -> list[int]:
    """`encode` gives the features of each tile of a picture."""
    vision = codec.vision

    def tiles(picture: Image.Image) -> Iterator[Tile]:
        for number, features in enumerate(encode(picture)):
            yield Tile((digest_of(picture), number), features, vision.count, vision.both_ways)

    return with_features(codec.encode_chat([message], {}), vision, tiles)


def steps_of(
    prompt: Sequence[int], chunk: int, context: int, width: int
) -> Iterator[dict[str, NDArray[Any]]]:
    """The inputs of the steps that read it, in chunks, with the last token alone as in decode."""
    ends, last = [0], len(prompt) - 1
    while (past := ends[-1]) < last:
        ends.append(past + (readable(prompt, past, min(chunk, last - past)) or chunk))
    for past, end in itertools.pairwise([*ends, len(prompt)]):
        names, tokens = (TOKENS, PLACES, ROWS), prompt[past:end]
        arrays = step_inputs(names, [*map(int, tokens)], [Row.alone(past, end - past)], context)
        given = dict(zip(names, arrays, strict=True))
        given[FEATURES] = np.zeros((len(tokens), width), np.float32)
        for tile, row, at, count in runs(tokens):
            given[FEATURES][at : at + count] = tile.features[row : row + count]
        yield given | {PICTURED: pictured(tokens, given[PLACES]).astype(np.int64)}
