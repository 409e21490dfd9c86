"""The flags that say what is asked about a picture or a text, which `run` and `verify` share."""

from __future__ import annotations

from typing import Annotated, Any

import typer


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
