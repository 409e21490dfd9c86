"""Object detection: boxes on a photograph."""

from __future__ import annotations

import colorsys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.images import load_image, upright
from wgtorch.tasks.inputs.lengths import example
from wgtorch.tasks.scores import Scores, chances, name_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape, Task

_MOST_BOXES = 100
_MOST_OVERLAP = 0.5
_BORDER = (114, 114, 114)
"""The grey that detectors are trained to find around a letterboxed picture."""

_Found = list[tuple[int, float, NDArray[Any]]]
"""Each box's class, score and corners."""


@dataclass(frozen=True)
class Box:
    """Its edges are in pixels of the upright photograph."""

    label: str
    score: float
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True, kw_only=True)
class Boxes(Task):
    answer = "boxes"
    output = (
        "[batch, 4 + classes, boxes], or with layout=queries [batch, boxes, classes] and then "
        "[batch, boxes, 4]"
    )
    heads = ("ForObjectDetection",)

    layout: Literal["rows", "queries"] = "rows"
    scores: Scores | None = None

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        match self.layout, outputs[0]:
            case "rows", (_, rows, _) if rows > 4:
                return rows - 4
            case "queries", (batch, boxes, classes) if outputs[1:] == ((batch, boxes, 4),):
                return classes - (self.scores in (None, "softmax"))
        return None

    def run(self, session: Session, given: Any, *, threshold: float = 0.5) -> list[Box]:
        """Those that score above the threshold, best first."""
        port, picture = session.input, upright(given)
        # Boxes are placed on the whole picture, so none of it is cropped away.
        settings: Any = vars(ImageSettings.from_metadata(session.program.metadata)) | {"crop": None}
        shown, shape, extent = picture, port.shape[1:], np.array(picture.size)
        if self.layout == "rows":
            shape = example(shape)
            height, width = shape[1:] if shape[0] in (1, 3, 4) else shape[:2]
            shown, offset, inner = _letterboxed(picture, (width, height), settings["interpolation"])
        pixels = load_image(shown, shape, {"image": settings}, port.dtype)
        outputs = session.run(pixels, count=1 + (self.layout == "queries"))
        if self.layout == "rows":
            rows = _from_rows(outputs[0], self, threshold)
            found = [(label, score, (corners - offset) / inner) for label, score, corners in rows]
        else:
            found = _from_queries(outputs[0], outputs[1], self, threshold)
        return [
            Box(name_of(session.labels, label), score, *(corners * extent).ravel().tolist())
            for label, score, corners in found
        ]

    def rows(self, answer: list[Box]) -> list[tuple[str, ...]]:
        form = ".4g" if self.scores == "none" else ".1%"
        place = "({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})"
        return [(format(b.score, form), b.label, place.format(**vars(b))) for b in answer]


def _letterboxed(
    picture: Image.Image, size: tuple[int, int], interpolation: str
) -> tuple[Image.Image, tuple[int, int], tuple[int, int]]:
    """The picture in the middle of a frame, and its place and size there."""
    scale = min(size[0] / picture.width, size[1] / picture.height)
    width, height = (max(int(side * scale + 0.5), 1) for side in picture.size)
    colours = load_image(
        picture, (3, height, width), {"image": {"interpolation": interpolation}}, "uint8"
    )
    frame, offset = (
        Image.new("RGB", size, _BORDER),
        ((size[0] - width) // 2, (size[1] - height) // 2),
    )
    frame.paste(Image.fromarray(colours.transpose(1, 2, 0)), offset)
    return frame, offset, (width, height)


def _from_queries(
    logits: NDArray[Any], boxes: NDArray[Any], task: Boxes, threshold: float
) -> _Found:
    """Under a softmax the last class is "nothing", and a query gives one box at most."""
    scores = chances(logits, task.scores or "softmax")
    if task.scores in (None, "softmax"):
        scores = scores[:, :-1]
        scores = np.where(np.arange(scores.shape[1]) == scores.argmax(1)[:, None], scores, -np.inf)
    corners = boxes[:, None, :2] + boxes[:, None, 2:] * [[-0.5], [0.5]]
    found = [(int(c), float(scores[q, c]), corners[q]) for q, c in np.argwhere(scores > threshold)]
    return sorted(found, key=lambda box: -box[1])[:_MOST_BOXES]


def _from_rows(rows: NDArray[Any], task: Boxes, threshold: float) -> _Found:
    """A box that repeats a better one of its class is dropped."""
    corners, scores = rows[:4].T.reshape(-1, 2, 2), chances(rows[4:].T, task.scores or "none")
    labels, best = scores.argmax(1), scores.max(1)
    left = np.flatnonzero((best > threshold) & (_area(corners[:, 0], corners[:, 1]) > 0))
    left = left[np.argsort(-best[left], kind="stable")]
    found: _Found = []
    while left.size and len(found) < _MOST_BOXES:
        box, others = corners[left[0]], corners[left]
        found.append((int(labels[left[0]]), float(best[left[0]]), box))
        shared = _area(np.maximum(others[:, 0], box[0]), np.minimum(others[:, 1], box[1]))
        overlap = shared / (_area(others[:, 0], others[:, 1]) + _area(*box) - shared)
        left = left[(overlap <= _MOST_OVERLAP) | (labels[left] != labels[left[0]])]
    return found


def _area(near: NDArray[Any], far: NDArray[Any]) -> Any:
    return (far - near).clip(0).prod(-1)


def draw_boxes(source: Any, boxes: Sequence[Box]) -> Image.Image:
    picture = upright(source)
    colours = load_image(picture, (3, picture.height, picture.width), dtype="uint8")
    image = Image.fromarray(colours.transpose(1, 2, 0))
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 400), 2)
    font = ImageFont.load_default(7 * line)
    for box in reversed(boxes):
        hue = zlib.crc32(box.label.encode(errors="replace")) / 2**32
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.55, 1))
        left, top = max(box.left, 0), max(box.top, 0)
        right, bottom = min(box.right, image.width - 1), min(box.bottom, image.height - 1)
        if left <= right and top <= bottom:
            pen.rectangle((left, top, right, bottom), outline=colour, width=line)
            caption = f"{' '.join(box.label.split())} {box.score:.0%}"
            length = pen.textlength(caption, font) + 4 * line
            left = max(min(left, image.width - length), 0)
            pen.rectangle((left, top, left + length, top + 10 * line), colour)
            pen.text((left + 2 * line, top + line), caption, "black", font)
    return image
