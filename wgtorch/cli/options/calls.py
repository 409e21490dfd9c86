"""The flags that say what is asked about a picture or a text, which `run` and `verify` share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated, Any

from wgtorch.cli.options.panels import Panel
from wgtorch.errors import WgtorchError, require

_LISTS = (".txt", ".csv", ".tsv", ".json")
_option = Panel("What to look for")

CandidatesOption = Annotated[
    list[str] | None, _option("For CLIP or an NLI model to choose from.", "LABEL...", "--labels")
]
TemplateOption = Annotated[
    str | None, _option("The sentence that each label is put in, at its {}.", "TEXT", "--template")
]
MultiLabelOption = Annotated[
    bool, _option("An NLI model scores each label by itself.", None, "--multi-label")
]
PointsOption = Annotated[
    list[str] | None, _option("For SAM: pixels of what to mask.", "X,Y...", "--point")
]
NegativePointsOption = Annotated[
    list[str] | None, _option("For SAM: pixels to leave out.", "X,Y...", "--negative-point")
]
BoxOption = Annotated[
    str | None, _option("For SAM: around what to mask.", "LEFT,TOP,RIGHT,BOTTOM", "--box")
]


def labels_of(words: Sequence[str] | None) -> list[str] | None:
    """Without the carriage returns that `$(cat labels.txt)` keeps, which a model would read."""
    for word in words or ():
        require(  # That is what `export` and `bundle` take after this flag.
            not (word.lower().endswith(_LISTS) and os.path.isfile(word)),
            f'{word} is a file, but here --labels takes the labels themselves: "a cat" "a dog"',
        )
    return [word.strip() for word in words] if words else None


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
