"""The flags that say what is asked about a picture or a text, which `run` and `verify` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from wgtorch.errors import WgtorchError, require


def _option(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="What to look for")


CandidatesOption = Annotated[
    list[str] | None, _option("--labels", "For CLIP or an NLI model to choose from.", "LABEL...")
]
TemplateOption = Annotated[
    str | None, _option("--template", "The sentence that each label is put in, at its {}.", "TEXT")
]
MultiLabelOption = Annotated[
    bool, _option("--multi-label", "An NLI model scores each label by itself.")
]
PointsOption = Annotated[
    list[str] | None, _option("--point", "For SAM: pixels of what to mask.", "X,Y...")
]
NegativePointsOption = Annotated[
    list[str] | None, _option("--negative-point", "For SAM: pixels to leave out.", "X,Y...")
]
BoxOption = Annotated[
    str | None, _option("--box", "For SAM: round what to mask.", "LEFT,TOP,RIGHT,BOTTOM")
]


def clicks(
    points: Sequence[str] | None, negative_points: Sequence[str] | None, box: str | None
) -> dict[str, Any]:
    """As a `Pipeline` takes them."""
    return {
        "points": points and [_numbers(each, "--point", "X,Y") for each in points],
        "negative_points": negative_points
        and [_numbers(each, "--negative-point", "X,Y") for each in negative_points],
        "box": None if box is None else _numbers(box, "--box", "LEFT,TOP,RIGHT,BOTTOM"),
    }


def _numbers(text: str, flag: str, form: str) -> list[float]:
    problem = f"{flag} takes {form}, in pixels, not {text!r}"
    require(text.count(",") == form.count(","), problem)
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise WgtorchError(problem) from None
