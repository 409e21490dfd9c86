"""What a MODEL string names: Python objects, the models of libraries, and files.

To add a library, write a module with `load(name, *, pretrained) -> LoadedModel`, and list it in
`_LIBRARIES`. `check/answers` then says how that library itself answers.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

import torch

from wgtorch.environment import utf8_name
from wgtorch.errors import WgtorchError, raise_if_bug, require
from wgtorch.exporter.fx.provenance import place_of_error
from wgtorch.exporter.sources import python_code
from wgtorch.exporter.sources.capture import load_exported
from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.exporter.sources.weights import load_weights
from wgtorch.extras import explain_missing
from wgtorch.interpreter import collecting_rarely

_LIBRARIES = {"timm": "timm_models", "hf": "hugging_face.loading"}
"""The module of this package for each prefix. It is imported on use, with its library."""
HUBS = tuple(f"{prefix}:" for prefix in _LIBRARIES)
FORMS = "file.py:name, package.module:name, timm:NAME, hf:NAME, or a .pt2 or .pte file"


def load_model(spec: str, weights: str | os.PathLike[str] | None = None) -> LoadedModel:
    """Load a MODEL in evaluation mode, with `weights` from a safetensors file if given."""
    if spec.endswith((".pt2", ".pte")):
        require(weights is None, f"{spec} holds its own weights: leave out --weights")
        require(Path(spec).is_file(), f"{spec}: no such file")
        if spec.endswith(".pte"):
            return LoadedModel(Path(spec))
        program = load_exported(Path(spec))
        args, kwargs = program.example_inputs or ((), {})
        return LoadedModel(program, real_examples=(*args, *kwargs.values()) or None)
    require(":" in spec, f"cannot tell what {spec!r} is. A MODEL is {FORMS}.")
    require(weights is None or Path(weights).is_file(), f"{weights}: no such file")
    try:
        if spec.startswith(HUBS):
            prefix, _, name = spec.partition(":")
            model: LoadedModel = _source(prefix).load(utf8_name(name), pretrained=weights is None)
        else:
            model = python_code.load(*spec.rsplit(":", 1))
    except WgtorchError:
        raise
    except Exception as error:
        if not isinstance(error, OSError | ValueError):  # As a missing or damaged file gives.
            raise_if_bug(error)
        quote = "" if spec.startswith(HUBS) else place_of_error(error).quote
        at = f"\n  at {quote}" if quote else ""
        raise WgtorchError(f"cannot load {spec}: {type(error).__name__}: {error}{at}") from error
    if weights is not None:
        require(isinstance(model.module, torch.nn.Module), f"--weights needs {spec} to be a module")
        load_weights(model.module if model.unpooled is None else model.unpooled, Path(weights))
        model = model.described_again() if model.described_again else model
    if isinstance(model.module, torch.nn.Module) and model.module.training:
        with contextlib.suppress(NotImplementedError):  # An exported graph's mode is fixed.
            model.module.eval()
    return model


@collecting_rarely()
def _source(prefix: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.{_LIBRARIES[prefix]}")
    except ModuleNotFoundError as error:
        raise explain_missing(error) or error from None
