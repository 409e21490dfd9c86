"""The flags of `run` for a model that makes a picture or speech from a text."""

from __future__ import annotations

from typing import Annotated

from wgtorch.cli.options.panels import Panel

_option = Panel("Pictures and speech")

SeedOption = Annotated[
    int | None, _option("Repeats a result. The default is a new one.", "N", "--seed")
]
StepsOption = Annotated[
    int | None, _option("Of diffusion. The default is the pipeline's.", "N", "--steps")
]
GuidanceOption = Annotated[
    float | None, _option("How closely to follow the text. 0 for Turbo.", "X", "--guidance")
]
NegativePromptOption = Annotated[
    str | None, _option("What the picture should not show.", "TEXT", "--negative-prompt")
]
SpeakerOption = Annotated[int | None, _option("Which of a voice's, from 0.", "N", "--speaker")]
SpeedOption = Annotated[float | None, _option("Of speech. 1 is usual.", "X", "--speed")]
