"""Segment Anything: the mask of what some points or a box pick out of a picture."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.errors import require
from wgtorch.program.messages import brief
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.images import Prepared, prepare, strips_of, upright
from wgtorch.tasks.looking import takes_a_picture
from wgtorch.tasks.outline import enlarged, enlarging, places_in
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Count, Shape, Task

PROMPT = ("points", "labels", "box", "tokens")
"""The decoder's own inputs. It embeds every point and the box, and reads the listed `tokens`."""
_INSIDE, _OUTSIDE, _NOT_A_POINT = 1, 0, -1


@dataclass(frozen=True, kw_only=True)
class ClickMask(Task):
    answer = "click_mask"
    output = "[1, masks, height, width], and a second of [1, masks] for their scores"
    programs = {"encoder": "image", "decoder": None}  # noqa: RUF012

    box_tokens: Count = 2
    """How many a box becomes. They follow those of the points."""
    through_frame: bool = False
    """Whether a mask is first enlarged to the encoder's input, to cut off the padding."""

    def check(self, program: Program | Model) -> None:
        encoder, decoder = self.require_programs(program).values()
        require(takes_a_picture(encoder.input_shapes), "the encoder takes no picture")
        takes = list(program.inputs)[1:] == [f"decoder.{name}" for name in PROMPT]
        require(takes, f"the decoder must take {', '.join(PROMPT)} and the encoder's outputs")
        ranks = [len(port.shape) for port in decoder.outputs.values()]
        require(ranks == [4, 2], f"the decoder needs an output of {self.output}")

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0

    def completed(self, given: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if any(options.get(name) is not None for name in ("points", "box")):
            return options
        width, height = upright(given).size
        return {**options, "points": [(width / 2, height / 2)]}

    def run(
        self,
        session: Session,
        given: Any,
        *,
        points: Any = (),
        negative_points: Any = (),
        box: Any = None,
    ) -> NDArray[np.bool_]:
        """Height x width, at the picture's own size: the mask that the model scores highest."""
        inside, outside = _places(points, "points"), _places(negative_points, "negative_points")
        corners = None if box is None else _corners(box)
        require(len(inside) or box is not None, "say what to mask: give points=[(x, y)] or a box")
        slots = session.program.inputs["decoder.labels"].shape[-1]
        count = len(clicks := np.concatenate([inside, outside]))
        require(count < slots, f"this model takes {slots - 1} points, not {count}")

        def start(picture: Prepared) -> list[Any]:
            places, labels = np.zeros((slots, 2), np.float32), np.full(slots, _NOT_A_POINT)
            places[:count] = _in_frame(clicks, picture)
            labels[:count] = [_INSIDE] * len(inside) + [_OUTSIDE] * len(outside)
            # Where there is no box, the model was trained with one more point that is none.
            rest = [count] if corners is None else range(slots, slots + self.box_tokens)
            edges = np.zeros(4, np.float32) if corners is None else _in_frame(corners, picture)
            prompt = (each[None, None] for each in (places, labels, edges.ravel()))
            return session.submit("decoder", *prompt, np.array([*range(count), *rest]))

        # The decoder works on the latest picture while the host finds out whether this is it.
        latest = session.kept(_latest_picture)
        picture: Any = latest.get("picture")
        results = picture and start(picture)
        source, contents = _with_contents(given)
        pairs = itertools.zip_longest(contents(), latest.get("contents", ()))
        if not (encoded := all(itertools.starmap(operator.eq, pairs))):
            settings = ImageSettings.from_metadata(session.program.metadata)
            picture = prepare(source, session.input.shape, settings)
        beyond = "is outside the picture, which is {} x {}".format(*picture.size)
        for x, y in clicks[((clicks < 0) | (clicks > picture.size)).any(1)]:
            require(False, f"the point ({x:g}, {y:g}) {beyond}")
        if corners is not None:  # A detector's box may reach past an edge.
            require(((corners[0] < picture.size) & (corners[1] > 0)).all(), f"the box {beyond}")
        known = latest.copy()
        latest.clear()  # A run that fails may have left another picture's embeddings.
        if not encoded:
            session.submit("encoder", picture.pixels)
            results = start(picture)
            known = {"picture": picture, "contents": [*map(copy.copy, contents())]}
            known["grid"] = self._grid(picture, results[0].shape)
        enlarger = session.kept(self._enlarger, session)
        mask = enlarged(functools.partial(enlarger.submit, *results), *known["grid"])
        latest |= known
        return mask

    def _grid(self, picture: Prepared, masks: Shape) -> list[NDArray[np.float32]]:
        parts = [(span.filled, span.length) for span in picture.spans]
        if not self.through_frame:
            parts = [(slice(0, side), side) for side in masks[:1:-1]]
        return [places_in(own, *part) for own, part in zip(picture.size, parts, strict=True)]

    def beside(self, whole: Program | Model) -> Mapping[str, Program]:
        encoder, decoder = self.require_programs(whole).values()
        masks, pixels = (next(iter(ports.values())) for ports in (decoder.outputs, encoder.inputs))
        return {
            "enlarging": enlarging(masks.shape, pixels.shape[2:] if self.through_frame else None)
        }

    def _enlarger(self, session: Session) -> Any:
        return session.beside(self.beside(session.program)["enlarging"])

    def draw(self, given: Any, answer: NDArray[Any]) -> Image.Image:
        return Image.fromarray(answer).convert("L")

    def as_json(self, answer: NDArray[Any]) -> Any:
        xs, ys = (np.flatnonzero(answer.any(axis)).tolist() for axis in (0, 1))
        box = [xs[0], ys[0], xs[-1] + 1, ys[-1] + 1] if xs else None
        height, width = answer.shape
        return {"width": width, "height": height, "share": float(answer.mean()), "box": box}

    def rows(self, answer: NDArray[Any]) -> list[tuple[str, ...]]:
        facts = self.as_json(answer)
        within = ", from ({}, {}) to ({}, {})".format(*facts["box"]) if facts["box"] else ""
        return [(f"{facts['share']:.1%}", f"of the picture{within}")]


def _latest_picture() -> dict[str, Any]:
    """The one whose embeddings are on the GPU."""
    return {}


def _with_contents(given: Any) -> tuple[Any, Callable[[], Iterable[Any]]]:
    """A picture that can be read again, and what it holds in pieces. It may have changed."""
    if isinstance(given, str | os.PathLike) and os.path.isfile(given):
        with contextlib.suppress(OSError):  # Reading it as a picture gives the message.
            data = Path(given).read_bytes()
            return given, lambda: [data]
    picture = upright(given, "RGB")
    source = given if isinstance(given, Image.Image) else picture
    pieces = strips_of if picture.mode == "RGB" else lambda deep: [deep.tobytes()]
    return source, lambda: itertools.chain([(picture.mode, picture.size)], pieces(picture))


def _numbers(given: Any) -> NDArray[np.float64] | None:
    try:
        array = np.asarray(given)
    except ValueError:  # Its rows have different lengths.
        return None
    return array.astype(float) if array.dtype.kind in "iuf" and (abs(array) < 1e9).all() else None


def _places(given: Any, name: str) -> NDArray[np.float64]:
    array = _numbers(given)
    fits = array is not None and (array.shape == (0,) or array.shape[1:] == (2,))
    require(fits, f"{name} must be a list of (x, y), in pixels, not {brief(given)}")
    return np.reshape(array, (-1, 2))  # type: ignore[arg-type]


def _corners(box: Any) -> NDArray[np.float64]:
    array = _numbers(box)
    fits = array is not None and array.shape == (4,) and (array[:2] < array[2:]).all()
    require(fits, f"box must be (left, top, right, bottom), in pixels, not {brief(box)}")
    return np.reshape(array, (2, 2))  # type: ignore[arg-type]


def _in_frame(places: NDArray[Any], picture: Prepared) -> NDArray[np.float32]:
    _, resized, offsets = np.transpose(picture.spans)
    return np.asarray(places * (resized / picture.size) - offsets, np.float32)
