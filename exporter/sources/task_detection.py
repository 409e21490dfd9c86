"""Tasks of exported programs."""

import warnings
from dataclasses import replace
from typing import Any

from wgtorch.errors import WgtorchError
from wgtorch.program.model import Program
from wgtorch.tasks.task import KEY, Task


def speech_metadata(module: Any) -> dict[str, Any]:
    from wgtorch.exporter.sources.hugging_face import audio

    return audio.speech_metadata(module)


def without_unfit_task(program: Program) -> Program:
    """The inputs that a model was exported with may not be those that its task needs."""
    try:
        if task := Task.recorded(program.metadata):
            task.check(program)
    except WgtorchError as error:
        warnings.warn(f"no task is recorded, because {error}", stacklevel=3)
        return replace(program, metadata={k: v for k, v in program.metadata.items() if k != KEY})
    return program
