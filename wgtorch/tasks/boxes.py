"""Object detection: boxes on a photograph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.errors import require
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.drawing import draw_boxes
from wgtorch.tasks.inputs.images import Prepared
from wgtorch.tasks.inputs.lengths import example
from wgtorch.tasks.looking import look
from wgtorch.tasks.scores import Scores, chances, name_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Count, Shape, Task

_MOST_OVERLAP = 0.5
_BORDER = 114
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
    most: Count = 100

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        match self.layout, outputs[0]:
            case "rows", (_, rows, _) if rows > 4:
                return rows - 4
            case "queries", (batch, boxes, classes) if outputs[1:] == ((batch, boxes, 4),):
                return classes - (self.scores in (None, "softmax"))
        return None

    def run(self, session: Session, given: Any, *, threshold: float = 0.5) -> list[Box]:
        """Those that score above the threshold, best first."""
        return self.run_all(session, [given], threshold=threshold)[0]

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> list[list[Box]]:
        threshold = options.get("threshold", 0.5)
        hint = f": for {threshold:g}%, give {threshold / 100:g}" if 1 < threshold <= 100 else ""
        require(
            threshold <= (math.inf if self.scores == "none" else 1),
            f"the threshold is a score from 0 to 1, not {threshold:g}{hint}",
        )

        def boxes(picture: Prepared, outputs: list[NDArray[Any]]) -> list[Box]:
            if self.layout == "queries":
                found = _from_queries(outputs[0], outputs[1], self, threshold)
            else:
                _, resized, offset = np.transpose(picture.spans)
                rows = _from_rows(outputs[0], self, threshold)
                found = [(c, score, (corners + offset) / resized) for c, score, corners in rows]
            return [
                Box(name_of(session.labels, c), score, *(corners * picture.size).ravel().tolist())
                for c, score, corners in found
            ]

        settings = self.preparation(ImageSettings.from_metadata(session.program.metadata))
        shape = example(session.input.shape) if self.layout == "rows" else None
        count = 1 + (self.layout == "queries")
        return look(session, items, boxes, settings=settings, shape=shape, count=count)

    def preparation(self, settings: ImageSettings) -> ImageSettings:
        if self.layout == "queries" or settings.fit:
            return settings.whole()
        letterbox: Any = {"fit": "contain", "rounding": "half-up", "align": "floor"}
        return replace(settings, crop=None, edges=None, fill=(_BORDER / 255,), **letterbox)

    def draw(self, given: Any, answer: list[Box]) -> Image.Image:
        return draw_boxes(given, answer)

    def rows(self, answer: list[Box]) -> list[tuple[str, ...]]:
        form = ".4g" if self.scores == "none" else ".1%"
        place = "({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})"
        return [(format(b.score, form), b.label, place.format(**vars(b))) for b in answer]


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
    return sorted(found, key=lambda box: -box[1])[: task.most]


def _from_rows(rows: NDArray[Any], task: Boxes, threshold: float) -> _Found:
    """A box that repeats a better one of its class is dropped."""
    corners, scores = rows[:4].T.reshape(-1, 2, 2), chances(rows[4:].T, task.scores or "none")
    labels, best = scores.argmax(1), scores.max(1)
    left = np.flatnonzero((best > threshold) & (_area(corners[:, 0], corners[:, 1]) > 0))
    left = left[np.argsort(-best[left], kind="stable")]
    found: _Found = []
    while left.size and len(found) < task.most:
        box, others = corners[left[0]], corners[left]
        found.append((int(labels[left[0]]), float(best[left[0]]), box))
        shared = _area(np.maximum(others[:, 0], box[0]), np.minimum(others[:, 1], box[1]))
        overlap = shared / (_area(others[:, 0], others[:, 1]) + _area(*box) - shared)
        left = left[(overlap <= _MOST_OVERLAP) | (labels[left] != labels[left[0]])]
    return found


def _area(near: NDArray[Any], far: NDArray[Any]) -> Any:
    return (far - near).clip(0).prod(-1)
