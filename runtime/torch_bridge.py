"""Calls a Runner as one would call the module. Imported only by callers who bring torch."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wgtorch.errors import WgtorchError
from wgtorch.program.structure import rebuild

if TYPE_CHECKING:
    from wgtorch.runtime.runner import Runner


def call(runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        torch = importlib.import_module("torch")
    except ModuleNotFoundError:
        raise WgtorchError("calling a Runner needs torch; runner.run takes numpy arrays") from None

    def as_numpy(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    leaves = [as_numpy(leaf) for leaf in torch.utils._pytree.tree_leaves(args)]
    outputs = runner.run(*leaves, **{name: as_numpy(value) for name, value in kwargs.items()})
    return rebuild(runner.program.structure, [torch.from_numpy(output) for output in outputs])
