"""Semantic segmentation: a class for each pixel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.images import Prepared
from wgtorch.tasks.inputs.resampling import tiles
from wgtorch.tasks.looking import look
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape, Task

_RULED_OUT = -1e30
"""For minus infinity, which a weight of 0 would turn into NaN."""


@dataclass(frozen=True, kw_only=True)
class Mask(Task):
    answer = "mask"
    output = "[batch, classes, height, width]"
    heads = ("ForSemanticSegmentation",)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0 if len(outputs[0]) in (3, 4) else None

    def run(self, session: Session, given: Any) -> NDArray[Any]:
        """Height x width, at the picture's own size: the number of each pixel's class."""
        return self.run_all(session, [given])[0]

    def run_all(self, session: Session, items: Sequence[Any], **_: Any) -> list[NDArray[Any]]:
        settings = self.preparation(ImageSettings.from_metadata(session.program.metadata))
        return look(session, items, _classes, settings=settings)

    def preparation(self, settings: ImageSettings) -> ImageSettings:
        return settings.whole()

    def draw(self, given: Any, answer: NDArray[Any]) -> Image.Image:
        """A palette gives each class a colour, so the pixels are still the classes' numbers."""
        if answer.max() > 255:
            return Image.fromarray(answer.astype(np.uint16))
        image = Image.fromarray(answer.astype(np.uint8))
        hues = 0.6 + 0.4 * np.cos(2.4 * np.arange(1, 256)[:, None] + [0, 2.1, 4.2])
        image.putpalette(bytes(3) + np.rint(255 * hues).astype(np.uint8).tobytes())
        return image

    def as_json(self, answer: NDArray[Any], labels: Sequence[str] = ()) -> Any:
        length = int(answer.max()) + 1
        counts = np.sum([np.bincount(row, minlength=length) for row in answer], axis=0)
        found = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        # A lone label is that of a lone channel, whose other class is the background.
        names = dict(enumerate(labels, len(labels) == 1))
        classes = [
            {"index": at, "label": names.get(at, f"class {at}"), "share": counts[at] / answer.size}
            for at in found
        ]
        return {"width": answer.shape[1], "height": answer.shape[0], "classes": classes}

    def rows(self, answer: NDArray[Any], labels: Sequence[str] = ()) -> list[tuple[str, ...]]:
        classes = self.as_json(answer, labels)["classes"]
        return [(f"{each['share']:.1%}", each["label"]) for each in classes]


def _classes(picture: Prepared, outputs: list[NDArray[Any]]) -> NDArray[Any]:
    scores = outputs[0].reshape(-1, *outputs[0].shape[-2:]).clip(_RULED_OUT)
    if len(scores) == 1:  # One channel holds a probability, or else a logit.
        even = 0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0
        scores = np.concatenate([np.full_like(scores, even), scores])
    mask = np.empty(picture.size[::-1], np.int32)
    for x, y in tiles(scores.shape[:0:-1], picture.size, "bilinear"):
        near = scores[:, y.read, x.read]
        # Few classes can win anywhere in a tile, and only those are enlarged.
        rivals = np.flatnonzero(near.max((1, 2)) >= near.min((1, 2)).max())
        mask[y.made, x.made] = rivals[(y.weights @ near[rivals] @ x.weights.T).argmax(0)]
    return mask
