"""Calls a Runner as one would call the module. Imported only by callers who bring torch."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wgtorch.errors import WgtorchError, require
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

    names = [port.name for port in runner.plan.inputs]
    given: list[tuple[str, Any]] = []
    for position, argument in enumerate(args):
        leaves = dict(_leaves(argument, f"argument {position}"))
        if leaves:
            problem = f"the program takes {', '.join(names) or 'nothing'}, and got more than that"
            require(len(given) < len(names), problem)
            # Tensors inside a container are named after it: batch.image, batch.mask.
            following = names[len(given)]
            path = max((path for path in leaves if following.endswith(path)), key=len, default="")
            given += [(following.removesuffix(path) + p, leaf) for p, leaf in leaves.items()]
    for name, argument in kwargs.items():
        given += [(name + path, leaf) for path, leaf in _leaves(argument, f"argument '{name}'")]
    arrays = {name: as_numpy(leaf) for name, leaf in given}
    require(len(arrays) == len(given), "an input was given both by position and by name")
    outputs = runner.run(**arrays)
    return rebuild(runner.program.structure, [torch.from_numpy(output) for output in outputs])


def _leaves(argument: Any, place: str, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors in an argument, each with its path inside it."""
    if hasattr(argument, "shape"):
        yield path, argument
        return
    children: Any = ()
    if isinstance(argument, Mapping):
        children = argument.items()
    elif dataclasses.is_dataclass(argument):
        children = [(f.name, getattr(argument, f.name)) for f in dataclasses.fields(argument)]
    elif isinstance(argument, list | tuple):
        children = zip(getattr(argument, "_fields", range(len(argument))), argument, strict=True)
    elif argument is not None:
        # Ignoring it would give a wrong answer whenever it differs from the exported value.
        raise WgtorchError(
            f"{place}{path} is a {type(argument).__name__}. Whatever is not a tensor was fixed "
            "when the module was exported, so leave it out."
        )
    for key, child in children:
        yield from _leaves(child, place, f"{path}.{key}")
