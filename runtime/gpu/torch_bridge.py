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


class _Placeholder:
    def __repr__(self) -> str:
        return "<tensor>"


_TENSOR = _Placeholder()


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

    origin = Origin.of(program)
    exported = origin.named([_TENSOR] * len(names)) | origin.fixed_values()
    parameters = origin.parameters or [*exported]

    def tensors_of(argument: Any, name: str | None, place: str) -> dict[str, Any]:
        """An argument's tensors by path. Ignoring the rest would be wrong if it has changed."""
        if name in exported:
            _check_unchanged(argument, exported[name], place)
        elif name is None or origin.spellings.get(name) != repr(argument):
            _check_unrecorded(argument, place, has_value=name in origin.parameters)
        return _tensors(argument)

    given: list[tuple[str, Any]] = []
    for position, argument in enumerate(args):
        root = parameters[position] if position < len(parameters) else None
        if paths := _tensors(argument):
            problem = f"the program takes {', '.join(names) or 'nothing'}, and got more than that"
            require(len(given) < len(names), problem)
            # Tensors inside a container are named after it: batch.image, batch.mask.
            root = argument_name(names[len(given)], paths)
        leaves = tensors_of(argument, root, f"argument {position}")
        given += [(f"{root}{path}", leaf) for path, leaf in leaves.items()]
    for name, argument in kwargs.items():
        leaves = tensors_of(argument, name, f"argument '{name}'")
        given += [(name + path, leaf) for path, leaf in leaves.items()]
    arrays = {name: as_numpy(leaf) for name, leaf in given}
    require(len(arrays) == len(given), "an input was given both by position and by name")
    outputs = run(**arrays)
    return rebuild(program.structure, [torch.from_numpy(output) for output in outputs])


def _check_unchanged(argument: Any, was: Any, place: str) -> None:
    if hasattr(argument, "shape"):
        return  # If it is no input, the run refuses it by its name.
    require(was is not _TENSOR, f"{place} must be a tensor")
    now, then = _children(argument), _children(was)
    if now is None or then is None:
        if now is not None or then is not None or argument != was:
            raise _changed(place, argument, was)
        return
    # Like the call itself, a dict of inputs may leave out what was fixed.
    partial = isinstance(argument, Mapping) and _tensors(argument)
    for key, child in now.items():
        if key in then:
            _check_unchanged(child, then[key], f"{place}.{key}")
        elif not _tensors(child):
            raise _changed(place, argument, was)
    if not partial and then.keys() - now.keys():
        raise _changed(place, argument, was)


def _check_unrecorded(argument: Any, place: str, *, has_value: bool) -> None:
    """None is taken to mean "not given", unless the module is known to have had another value."""
    if not _tensors(argument) and has_value:
        raise _changed(place, argument)
    for path, leaf in _leaves(argument):
        if leaf is not None and not hasattr(leaf, "shape"):
            raise _changed(place + path, leaf)


def _changed(place: str, argument: Any, *was: Any) -> WgtorchError:
    then = f"fixed at {was[0]!r:.80}" if was else "fixed"
    return WgtorchError(
        f"{place} is a {type(argument).__name__}, {argument!r:.40}. Whatever is not a tensor was "
        f"{then} when the module was exported, so leave it out."
    )


def _tensors(argument: Any) -> dict[str, Any]:
    return {path: leaf for path, leaf in _leaves(argument) if hasattr(leaf, "shape")}


def _leaves(argument: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if (children := _children(argument)) is None:
        yield path, argument
    for key, child in (children or {}).items():
        yield from _leaves(child, f"{path}.{key}")


def _children(argument: Any) -> dict[Any, Any] | None:
    if hasattr(argument, "shape"):
        return None
    if isinstance(argument, Mapping):
        return dict(argument)
    if dataclasses.is_dataclass(argument):
        return {f.name: getattr(argument, f.name) for f in dataclasses.fields(argument)}
    if isinstance(argument, list | tuple):
        return dict(zip(getattr(argument, "_fields", range(len(argument))), argument, strict=True))
    return None
