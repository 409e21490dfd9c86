"""A picture of any size through a model that makes a picture. demo/tiles.js does the same."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.errors import require
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.task import Task, example, holding, lengths_of
from wgtorch.tasks.images import load_image, upright

_MOST_PIXELS = 2**28


class Cut(NamedTuple):
    """Along one axis, a tile begins at `start` and supplies the result from `first` to `end`."""

    start: int
    first: int
    end: int


def cuts(side: int, tile: int, margin: int) -> Iterator[Cut]:
    """The last tile moves inwards, so that the model meets no padding past the picture."""
    margin, first = min(margin, tile // 4), 0
    while first < side:
        start = max(min(first - margin, side - tile), 0)
        end = side if start + tile >= side else start + tile - margin
        yield Cut(start, first, end)
        first = end


def redrawn(
    program: Program,
    task: Task,
    source: Any,
    run: Callable[[NDArray[Any]], NDArray[Any]],
    progress: Callable[[int, int], None],
) -> Image.Image:
    """The result is taken to be scaled as the input is. Transparency is carried over."""
    port, result = program.tensor(program.input_ids[0]), program.tensor(program.output_ids[0])
    scale, channels = example(result.shape)[2] // example(port.shape)[2], result.shape[1]
    picture = upright(source)
    width, height = picture.size
    problem = f"the result would be {scale * width} x {scale * height}, which is too large"
    require(scale**2 * width * height <= _MOST_PIXELS, problem)
    settings = ImageSettings.from_metadata(program.metadata)
    whole = {"image": {"mean": settings.mean, "std": settings.std}}
    pixels = load_image(picture, (port.shape[1], height, width), whole, port.dtype)
    tall, wide = map(holding, lengths_of(port.shape)[2:], (height, width))
    spare = (0, 0), (0, max(tall - height, 0)), (0, max(wide - width, 0))
    pixels = np.pad(pixels, spare, "symmetric")

    mean, std = (np.resize(numbers, channels) for numbers in (settings.mean, settings.std))
    drawn = np.empty((scale * height, scale * width, channels), np.uint8)
    tiles = list(itertools.product(cuts(height, tall, task.margin), cuts(width, wide, task.margin)))
    for done, (down, across) in enumerate(tiles):
        progress(done, len(tiles))
        made = run(pixels[:, down.start : down.start + tall, across.start : across.start + wide])
        own = (
            slice(scale * (c.first - c.start), scale * (c.end - c.start)) for c in (down, across)
        )
        place = (slice(scale * c.first, scale * c.end) for c in (down, across))
        drawn[*place] = np.rint((made.transpose(1, 2, 0)[*own] * std + mean).clip(0, 1) * 255)
    image = Image.fromarray(drawn if channels == 3 else drawn[..., 0])
    if picture.has_transparency_data:
        alpha = picture.convert("RGBA").getchannel("A")
        if alpha.getextrema() != (255, 255):
            image.putalpha(alpha.resize(image.size, Image.Resampling.BILINEAR))
    return image
