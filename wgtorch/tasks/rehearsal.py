"""A Model's task carried out with no device, to check it or to see what its programs get."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.program.networks import Model
from wgtorch.tasks.session import Session, standing_in
from wgtorch.tasks.task import Task

Run = Callable[[str, list[NDArray[Any]]], Sequence[NDArray[Any]]]
"""From a program's name and inputs to its outputs."""


def session_on(model: Model, run: Run, evaluate: Callable[..., Any]) -> Session:
    def call(name: str, *inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
        return run(name, list(inputs))

    programs = {name: standing_in(functools.partial(call, name)) for name in model.programs}
    return Session(model, SimpleNamespace(programs=programs), evaluate)


def rehearsed_inputs(
    model: Model, task: Task, evaluate: Callable[..., Any], given: Any, options: Mapping[str, Any]
) -> list[NDArray[Any]]:
    """The model's inputs, as the task fills them for each program's first run."""
    first: dict[str, NDArray[Any]] = {}

    def note(name: str, inputs: list[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        for port, array in zip(model.programs[name].inputs, inputs, strict=True):
            first.setdefault(f"{name}.{port}", array)
        return evaluate(model.programs[name], inputs)  # type: ignore[no-any-return]

    task.check(model)
    task.run(session_on(model, note, evaluate), given, **task.taken(task.completed(given, options)))
    return [first[port] for port in model.inputs]


def made_up_item(task: Task, seed: int) -> Any:
    return task.made_up_text() if task.reads == "text" else made_up_picture(seed)


def made_up_picture(seed: int) -> Image.Image:
    """Broad patches under noise: noise alone averages out in a network's first layers."""
    random = np.random.default_rng(seed)
    patches = random.integers(0, 208, (6, 8, 3), np.uint8).repeat(80, 0).repeat(80, 1)
    return Image.fromarray(patches + random.integers(0, 48, patches.shape, np.uint8))
