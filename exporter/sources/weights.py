"""`--weights`: a safetensors file in place of a module's own weights."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch

from wgtorch.environment import utf8_name
from wgtorch.errors import WgtorchError, require


def load_weights(module: torch.nn.Module, path: Path) -> None:
    try:
        state = safetensors.torch.load_file(utf8_name(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise WgtorchError(
            f"{path} is not a readable safetensors file: {error}\n"
            "--weights takes a .safetensors file. A pickled checkpoint (.pth, .pt, .bin, .ckpt) "
            "can run code, so it is not opened. Convert a state dict that you trust with\n"
            f"  safetensors.torch.save_file(torch.load({str(path)!r}), 'weights.safetensors')"
        ) from error
    try:
        outcome = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise WgtorchError(f"{path} does not fit the model: {error}") from error
    # A file holds a tied weight under just one of its names.
    own = module.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in state if name in own}
    missing = [name for name in outcome.missing_keys if id(own[name]) not in loaded]
    problems = [
        f"{len(names)} {kind} ({some_of(names)})"
        for kind, names in (("missing", missing), ("unexpected", outcome.unexpected_keys))
        if names
    ]
    require(not problems, f"{path} does not fit the model: {' and '.join(problems)}")


def some_of(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:4]) + ", ..." * (len(listed) > 4)
