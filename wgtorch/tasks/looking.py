"""Pictures through a program, for every task that reads a whole picture at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.images import Prepared, prepare
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import each_named

MASK = "pixel_mask"
"""The input, if there is one, that tells the picture from its padding."""
_KEPT_BYTES = 2**28
"""Past this, pictures are read a second time, so that a long list needs no more memory."""

_T = TypeVar("_T")


def takes_a_picture(shapes: Mapping[str, Sequence[int]]) -> bool:
    """Given the inputs' shapes, by name."""
    ranks = [len(shape) for shape in shapes.values()]
    return ranks == [4] or (ranks == [4, 3] and list(shapes)[1] == MASK)


def look(
    session: Session,
    items: Sequence[Any],
    answer: Callable[[Prepared, list[NDArray[Any]]], _T],
    *,
    settings: ImageSettings | None = None,
    shape: Sequence[int] | None = None,
    count: int = 1,
    scores: bool = True,
) -> list[_T]:
    """The `answer` to each picture's first `count` outputs. Those of one size share batches.

    Every picture is read before any runs, so that a bad one is named before any work.
    """
    chosen = settings or ImageSettings.from_metadata(session.program.metadata)
    port, room = session.input, _KEPT_BYTES

    def read(item: Any) -> Prepared:
        return prepare(item, (shape or port.shape)[1:], chosen, port.dtype)

    def vet(item: Any) -> Prepared:
        nonlocal room
        picture = read(item)
        room -= picture.pixels.nbytes
        kept = room > 0 or hasattr(item, "read")  # A stream may not come twice.
        return picture if kept else picture._replace(pixels=picture.pixels[:0].copy())

    pictures = each_named(items, vet)
    order = sorted(range(len(items)), key=lambda at: [span.length for span in pictures[at].spans])

    def inputs() -> Iterator[list[NDArray[Any]]]:
        for at in order:
            picture = pictures[at] if pictures[at].pixels.size else read(items[at])
            yield [picture.pixels, *([picture.mask] if MASK in session.program.inputs else [])]

    results = zip(order, session.run_each(inputs(), count=count, scores=scores), strict=True)
    answers = {at: answer(pictures[at], outputs) for at, outputs in results}
    return [answers[at] for at in range(len(items))]
