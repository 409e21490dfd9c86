"""Depth estimation: a distance for each pixel."""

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


@dataclass(frozen=True, kw_only=True)
class Depth(Task):
    answer = "depth"
    output = "[batch, 1, height, width]"
    heads = ("ForDepthEstimation",)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0 if len(outputs[0]) == 3 or (len(outputs[0]), *outputs[0][1:2]) == (4, 1) else None

    def run(self, session: Session, given: Any) -> NDArray[np.float32]:
        """Height x width, at the picture's own size and in the model's own units."""
        return self.run_all(session, [given])[0]

    def run_all(self, session: Session, items: Sequence[Any], **_: Any) -> list[NDArray[Any]]:
        settings = self.preparation(ImageSettings.from_metadata(session.program.metadata))
        return look(session, items, _enlarged, settings=settings, scores=False)

    def preparation(self, settings: ImageSettings) -> ImageSettings:
        return settings.whole()

    def draw(self, given: Any, answer: NDArray[Any]) -> Image.Image:
        """Grey, from black for the least to white for the most."""
        levels = answer - answer.min()
        levels /= levels.max() or 1
        levels *= 255
        return Image.fromarray(levels.astype(np.uint8))

    def as_json(self, answer: NDArray[Any]) -> Any:
        height, width = answer.shape
        least, most = float(answer.min()), float(answer.max())
        return {"width": width, "height": height, "min": least, "max": most}

    def rows(self, answer: NDArray[Any]) -> list[tuple[str, ...]]:
        line = "{width} x {height} pixels, from {min:.4g} (black) to {max:.4g} (white)"
        return [(line.format(**self.as_json(answer)),)]


def _enlarged(picture: Prepared, outputs: list[NDArray[Any]]) -> NDArray[np.float32]:
    small = outputs[0].reshape(outputs[0].shape[-2:])
    depth = np.empty(picture.size[::-1], np.float32)
    for x, y in tiles(small.shape[::-1], picture.size, "bicubic"):
        depth[y.made, x.made] = y.weights @ small[y.read, x.read] @ x.weights.T
    return depth
