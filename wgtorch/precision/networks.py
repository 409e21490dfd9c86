"""Converts a Model: each program is calibrated on what the programs before it give it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from wgtorch.errors import require
from wgtorch.program.networks import Model
from wgtorch.reference.flow import Array
from wgtorch.reference.networks import inputs_by_program, model_inputs


def samples_by_program(model: Model, samples: Iterable[Any]) -> dict[str, list[list[Array]]]:
    listed = isinstance(samples, Iterable) and not isinstance(samples, str | Mapping)
    require(listed, f"calibration takes a list of samples, and not a {type(samples).__name__}")
    found = [inputs_by_program(model, model_inputs(model, sample)) for sample in samples]
    return {name: [each[name] for each in found] for name in model.programs}


def pins_by_program(model: Model, keep_float32: Iterable[str]) -> dict[str, list[str]]:
    """A path starts with its program's name. The name alone is the whole program.

    The model's metadata may list more, which its source knows to be too sensitive.
    """
    pins: dict[str, list[str]] = {name: [] for name in model.programs}
    own = model.metadata.get("keep_float32", ())
    require(isinstance(own, list | tuple), "metadata.keep_float32: expected a list of module paths")
    for pattern in [*([keep_float32] if isinstance(keep_float32, str) else keep_float32), *own]:
        name, _, path = str(pattern).partition(".")
        choices = ", ".join(model.programs)
        require(name in pins, f"keep_float32: {pattern!r} must start with one of {choices}")
        pins[name].append(path or "*")
    return pins
