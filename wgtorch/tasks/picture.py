"""Picture to picture, such as upscaling. A picture of any size goes through in tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.errors import require
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.images import prepare, upright
from wgtorch.tasks.inputs.lengths import example, holding, lengths_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Index, Shape, Task, each_named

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


def _within(pieces: Iterator[Cut], side: int) -> list[Cut]:
    return [cut._replace(end=min(cut.end, side)) for cut in pieces if cut.first < side]


def _mirrored(start: int, count: int, side: int) -> NDArray[Any]:
    """Pixels along one axis, which turn back at the picture's edge."""
    places = np.arange(start, start + count) % (2 * side)
    return np.minimum(places, 2 * side - 1 - places)


@dataclass(frozen=True, kw_only=True)
class Picture(Task):
    answer = "picture"
    output = "[batch, 1 or 3, height, width], a whole multiple of the input's"
    heads = ("ForImageSuperResolution",)

    margin: Index = 16
    window: Index = 0
    """For a model that attends within windows of this side. As its processor does, the picture is
    mirrored up to the next multiple, which also puts every tile on the grid of windows."""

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
        return self._redrawn(session, upright(given), progress)

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> list[Image.Image]:
        progress = options.get("progress", lambda done, total: None)
        pictures = each_named(items, upright)
        return each_named(pictures, lambda picture: self._redrawn(session, picture, progress))

    def _redrawn(
        self, session: Session, picture: Image.Image, progress: Callable[[int, int], None]
    ) -> Image.Image:
        port, result = session.input, next(iter(session.program.outputs.values()))
        scale, channels = example(result.shape)[2] // example(port.shape)[2], result.shape[1]
        width, height = picture.size
        problem = f"the result would be {scale * width} x {scale * height}, which is too large"
        require(scale**2 * width * height <= _MOST_PIXELS, problem)
        settings = ImageSettings.from_metadata(session.program.metadata)
        scaling = ImageSettings(settings.mean, settings.std, refused=settings.refused)
        lengths = lengths_of(port.shape)[:1:-1]
        padded = list(map(self._padded, picture.size, lengths))
        wide, tall = map(holding, lengths, padded)

        mean, std = (np.resize(numbers, channels) for numbers in (settings.mean, settings.std))
        drawn = np.empty((scale * height, scale * width, channels), np.uint8)
        rows, columns = cuts(padded[1], tall, self.margin), cuts(padded[0], wide, self.margin)
        tiles = list(itertools.product(_within(rows, height), _within(columns, width)))
        for done, (down, across) in enumerate(tiles):
            progress(done, len(tiles))
            ys, xs = _mirrored(down.start, tall, height), _mirrored(across.start, wide, width)
            part = picture.crop((xs.min(), ys.min(), xs.max() + 1, ys.max() + 1))
            shape = port.shape[1], part.height, part.width
            pixels = prepare(part, shape, scaling, port.dtype).pixels
            tile = pixels[:, ys[:, None] - ys.min(), xs - xs.min()]
            (made,) = session.run(tile, scores=False)
            own = (
                slice(scale * (c.first - c.start), scale * (c.end - c.start))
                for c in (down, across)
            )
            place = (slice(scale * c.first, scale * c.end) for c in (down, across))
            drawn[*place] = np.rint((made.transpose(1, 2, 0)[*own] * std + mean).clip(0, 1) * 255)
        image = Image.fromarray(drawn if channels == 3 else drawn[..., 0])
        if picture.mode == "RGBA":
            alpha = picture.getchannel("A")
            if alpha.getextrema() != (255, 255):
                image.putalpha(alpha.resize(image.size, Image.Resampling.BILINEAR))
        return image

    def _padded(self, side: int, lengths: range) -> int:
        """A picture that fits one tile is not split in two for the sake of its padding."""
        padded = (side // self.window + 1) * self.window if self.window else side
        return min(padded, lengths[-1]) if side <= lengths[-1] else padded

    def draw(self, given: Any, answer: Image.Image) -> Image.Image:
        return answer

    def as_json(self, answer: Image.Image) -> Any:
        return {"width": answer.width, "height": answer.height}

    def rows(self, answer: Image.Image) -> list[tuple[str, ...]]:
        return [(f"{answer.width} x {answer.height} pixels",)]
