"""`file.py:name` and `package.module:name`: a module, or a function that builds one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from wgtorch.errors import WgtorchError, call_foreign, require
from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.importing import import_code


def load(where: str, name: str) -> LoadedModel:
    found: Any = import_code(where)
    for part in name.split("."):
        require(hasattr(found, part), f"{where} has nothing called {name!r}")
        found = getattr(found, part)
    if callable(found) and not isinstance(found, torch.nn.Module | ExportedProgram):
        _require_no_arguments(found, name)
        found = call_foreign(found)
    model = LoadedModel(found)
    if isinstance(found, tuple) and len(found) == 2:
        found, inputs = found
        if isinstance(inputs, Mapping):
            model = LoadedModel(found, kwargs=inputs, real_examples=inputs)
        else:
            args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
            model = LoadedModel(found, args, real_examples=args)
    require(
        callable(found) or type(found).__module__.startswith("executorch."),
        f"{where}:{name} gives a {type(found).__name__}. Name a module, or a function that "
        "returns a module or (module, example inputs).",
    )
    return model


def _require_no_arguments(factory: Callable[..., Any], name: str) -> None:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise WgtorchError(
            f"{name} cannot be called without arguments ({error}). "
            "Name a module, or a function of no arguments that builds one."
        ) from None
