"""Picture to picture, such as upscaling. A picture of any size goes through in tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wgtorch.errors import require
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.images import load_image, upright
from wgtorch.tasks.inputs.lengths import example, holding, lengths_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Index, Shape, Task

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


@dataclass(frozen=True, kw_only=True)
class Picture(Task):
    answer = "picture"
    output = "[batch, 1 or 3, height, width], a whole multiple of the input's"
    heads = ("ForImageSuperResolution",)

    margin: Index = 16

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        match given, outputs[0]:
            case (_, 1 | 3, tall, wide), (_, 1 | 3, height, width):
                scale = height // max(tall, 1)
                return 0 if (height, width) == (scale * tall, scale * wide) else None
        return None

    def run(
        self,
        session: Session,
        given: Any,
        *,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Image.Image:
        """The result is taken to be scaled as the input is. Transparency is carried over."""
        port, result = session.input, next(iter(session.program.outputs.values()))
        scale, channels = example(result.shape)[2] // example(port.shape)[2], result.shape[1]
        picture = upright(given)
        width, height = picture.size
        problem = f"the result would be {scale * width} x {scale * height}, which is too large"
        require(scale**2 * width * height <= _MOST_PIXELS, problem)
        settings = ImageSettings.from_metadata(session.program.metadata)
        whole = {"image": {"mean": settings.mean, "std": settings.std}}
        pixels = load_image(picture, (port.shape[1], height, width), whole, port.dtype)
        tall, wide = map(holding, lengths_of(port.shape)[2:], (height, width))
        spare = (0, 0), (0, max(tall - height, 0)), (0, max(wide - width, 0))
        pixels = np.pad(pixels, spare, "symmetric")

        mean, std = (np.resize(numbers, channels) for numbers in (settings.mean, settings.std))
        drawn = np.empty((scale * height, scale * width, channels), np.uint8)
        tiles = list(
            itertools.product(cuts(height, tall, self.margin), cuts(width, wide, self.margin))
        )
        for done, (down, across) in enumerate(tiles):
            progress(done, len(tiles))
            tile = pixels[:, down.start : down.start + tall, across.start : across.start + wide]
            (made,) = session.run(tile, scores=False)
            own = (
                slice(scale * (c.first - c.start), scale * (c.end - c.start))
                for c in (down, across)
            )
            place = (slice(scale * c.first, scale * c.end) for c in (down, across))
            drawn[*place] = np.rint((made.transpose(1, 2, 0)[*own] * std + mean).clip(0, 1) * 255)
        image = Image.fromarray(drawn if channels == 3 else drawn[..., 0])
        if picture.has_transparency_data:
            alpha = picture.convert("RGBA").getchannel("A")
            if alpha.getextrema() != (255, 255):
                image.putalpha(alpha.resize(image.size, Image.Resampling.BILINEAR))
        return image

    def as_json(self, answer: Image.Image) -> Any:
        return {"width": answer.width, "height": answer.height}

    def rows(self, answer: Image.Image) -> list[tuple[str, ...]]:
        return [(f"{answer.width} x {answer.height} pixels",)]
