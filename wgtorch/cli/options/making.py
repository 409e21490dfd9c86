"""The flags of `run` for a model that makes a picture or speech from a text."""

from __future__ import annotations

from typing import Annotated, Any

import typer


def _option(name: str, help: str, metavar: str) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Pictures and speech")


SeedOption = Annotated[
    int | None, _option("--seed", "Repeats a result. The default is a new one.", "N")
]
StepsOption = Annotated[
    int | None, _option("--steps", "Of diffusion. The default is the pipeline's.", "N")
]
GuidanceOption = Annotated[
    float | None, _option("--guidance", "How closely to follow the text. 0 for Turbo.", "X")
]
NegativePromptOption = Annotated[
    str | None, _option("--negative-prompt", "What the picture should not show.", "TEXT")
]
SpeakerOption = Annotated[int | None, _option("--speaker", "Which of a voice's, from 0.", "N")]
SpeedOption = Annotated[float | None, _option("--speed", "Of speech. 1 is usual.", "X")]
