"""Calls a Runner as one would call the module. Imported only by callers who bring torch."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from wgtorch.errors import WgtorchError, require
from wgtorch.program.model import Program
from wgtorch.program.origin import Origin
from wgtorch.program.structure import rebuild
from wgtorch.runtime.inputs import argument_name

_TENSOR = object()


def call(
    program: Program,
    names: Sequence[str],
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """`run` takes an array for each of the `names`, by keyword."""
    try:
        torch = importlib.import_module("torch")
    except ModuleNotFoundError:
        raise WgtorchError("calling a Runner needs torch; runner.run takes numpy arrays") from None

    def as_numpy(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    recorded = Origin.of(program).named([_TENSOR] * len(names))
    fixed = {name: dict(_leaves(argument)) for name, argument in recorded.items()}
    given: list[tuple[str, Any]] = []
    for position, argument in enumerate(args):
        was = [*fixed.values()][position] if position < len(fixed) else {}
        leaves = _tensors(argument, f"argument {position}", was)
        if leaves:
            problem = f"the program takes {', '.join(names) or 'nothing'}, and got more than that"
            require(len(given) < len(names), problem)
            # Tensors inside a container are named after it: batch.image, batch.mask.
            root = argument_name(names[len(given)], leaves)
            given += [(root + path, leaf) for path, leaf in leaves.items()]
    for name, argument in kwargs.items():
        leaves = _tensors(argument, f"argument '{name}'", fixed.get(name, {}))
        given += [(name + path, leaf) for path, leaf in leaves.items()]
    arrays = {name: as_numpy(leaf) for name, leaf in given}
    require(len(arrays) == len(given), "an input was given both by position and by name")
    outputs = run(**arrays)
    return rebuild(program.structure, [torch.from_numpy(output) for output in outputs])


def _tensors(argument: Any, place: str, exported: Mapping[str, Any]) -> dict[str, Any]:
    """An argument's tensors by path. Ignoring the rest would be wrong if it has changed."""
    tensors = {}
    for path, leaf in _leaves(argument):
        if hasattr(leaf, "shape"):
            tensors[path] = leaf
        elif leaf != (was := exported.get(path)):
            require(was is not _TENSOR, f"{place}{path} must be a tensor")
            then = f"fixed at {was!r}" if path in exported else "fixed"
            raise WgtorchError(
                f"{place}{path} is a {type(leaf).__name__}, {leaf!r:.40}. Whatever is not a tensor "
                f"was {then} when the module was exported, so leave it out."
            )
    return tensors


def _leaves(argument: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    children: Any = ()
    if hasattr(argument, "shape"):
        yield path, argument
    elif isinstance(argument, Mapping):
        children = argument.items()
    elif dataclasses.is_dataclass(argument):
        children = [(f.name, getattr(argument, f.name)) for f in dataclasses.fields(argument)]
    elif isinstance(argument, list | tuple):
        children = zip(getattr(argument, "_fields", range(len(argument))), argument, strict=True)
    else:
        yield path, argument
    for key, child in children:
        yield from _leaves(child, f"{path}.{key}")
