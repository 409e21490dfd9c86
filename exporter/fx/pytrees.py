"""Between a module's nested arguments and results, and a program's flat, named tensors."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from wgtorch.errors import WgtorchError
from wgtorch.exporter.fx.snapshots import reachable
from wgtorch.program.origin import Origin

Path = tuple[str, ...]


def name_inputs(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """Every tensor among the arguments, named after its parameter: `x`, `batch.image`, `xs.0`."""
    found: list[tuple[Path, torch.Tensor]] = []

    def note(path: Path, tensor: torch.Tensor) -> torch.Tensor:
        found.append((path, tensor))
        return tensor

    names = _positional_names(function, args, kwargs)
    for name, value in (*zip(names, args, strict=True), *kwargs.items()):
        _map_tensors(value, note, (name,))
    return dict(zip(_distinct(".".join(p) for p, _ in found), (t for _, t in found), strict=True))


def user_inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The traced tensor of each input of an exported program."""
    names = program.graph_signature.user_inputs
    nodes = (node for node in program.graph.find_nodes(op="placeholder") if node.name in names)
    values = ((node.name, node.meta.get("val")) for node in nodes)
    return {name: value for name, value in values if isinstance(value, torch.Tensor)}


def substitute(tree: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """A copy of `tree` that holds the given tensors in place of its own."""
    return _map_tensors(tree, lambda _path, _tensor: next(tensors), ())


def with_tensors(tree: Any, floats: torch.dtype = torch.float32) -> Any:
    """A copy of `tree` with tensors for its arrays, and `floats` in place of numpy's float32."""

    def convert(value: Any) -> torch.Tensor:
        cast = isinstance(value, np.ndarray) and value.dtype.name == "float32"
        return _as_tensor(value).to(floats) if cast else _as_tensor(value)

    return _map_leaves(tree, lambda _path, value: convert(value), ())


def origin_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Origin:
    """A record of the call, less what JSON has no form for. Tensors in a row need none."""
    given = dict(zip(_positional_names(function, args, kwargs), args, strict=True))
    in_a_row = not kwargs and all(isinstance(argument, torch.Tensor) for argument in args)
    arguments = None if in_a_row else _structure({**given, **kwargs})
    declared = {}
    with contextlib.suppress(ValueError):  # Builtins have no signature.
        declared = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    optional = {
        name: default
        for name, default in declared.items()
        if name not in given and (name in kwargs or default is not inspect.Parameter.empty)
    }
    values = {**given, **optional, **kwargs}
    fixed = {name: value for name, value in values.items() if _structure(value, tensors=False)}
    plain = all(isinstance(value, torch.Tensor) for value in values.values())
    return Origin(
        arguments=arguments,
        positional=len(args) if arguments else 0,
        parameters=() if plain else [*values],
        fixed=_structure(fixed) if fixed else None,
        spellings={
            name: repr(value)
            for name, value in values.items()
            if name not in fixed and isinstance(value, float | enum.Enum | torch.dtype)
        },
    )


def _structure(value: Any, *, tensors: bool = True) -> Any:
    """None if JSON has no form for the value, or if it holds tensors that it must not."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Its warning is about results.
            found, structure = flatten_result(value)
    except WgtorchError:
        return None
    return structure if tensors or not found else None


def flatten_result(result: Any, leaf: type = torch.Tensor) -> tuple[dict[str, Any], Any]:
    """A result's tensors by name, and the `Program.structure` that puts them together again."""
    found: list[tuple[Path, Any]] = []

    def describe(value: Any, path: Path) -> Any:
        place = "result" + "".join(f"[{part}]" for part in path)
        if isinstance(value, torch.Tensor) and value.is_complex():
            pairs = torch.view_as_real(value.resolve_conj())
            return {"kind": "complex", "item": describe(pairs, path)}
        if isinstance(value, leaf):
            found.append((path, value))
            return len(found) - 1
        if _is_plain(value):
            return {"kind": "constant", "value": value}
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise WgtorchError(
                f"the module's {place} is a Python number that depends on the input. "
                "Return it as a tensor: leave out .item(), or use torch.full((), n) for a length."
            )
        if _is_transformers_cache(value):
            warnings.warn(
                f"the module's {place} is a key-value cache, which is exported as None. "
                "Pass use_cache=False to say so.",
                stacklevel=2,
            )
            return {"kind": "constant", "value": None}
        children = children_of(value)
        if children is None or not all(_is_plain(key) for key, _ in children):
            raise WgtorchError(
                f"the module's {place} is a {type(value).__name__}. Return tensors, numbers and "
                "strings, alone or in tuples, lists, dicts and dataclasses."
            )
        items = [[key, describe(child, (*path, str(key)))] for key, child in children]
        kind = type(value)
        if _is_record(value):
            name = f"{kind.__module__}.{kind.__qualname__}"
            return {"kind": "record", "type": name, "items": items}
        if isinstance(value, Mapping):
            return {"kind": "dict", "items": items}
        sequence = "list" if isinstance(value, list) else "tuple"
        return {"kind": sequence, "items": [item for _, item in items]}

    structure = describe(result, ())
    paths = (path if path and not path[0].isdigit() else ("output", *path) for path, _ in found)
    names = _distinct(".".join(path) for path in paths)
    return dict(zip(names, (value for _, value in found), strict=True)), structure


def _positional_names(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Builtins have none.
        return [f"input.{position}" for position in range(len(args))]
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        expected = ", ".join(signature.parameters)
        raise WgtorchError(f"the example inputs do not fit forward({expected}): {error}") from None
    names: list[str] = []
    for name, value in bound.arguments.items():
        variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}.{position}" for position in range(len(value))] if variadic else [name]
    return names[: len(args)]


def _map_tensors(
    value: Any, function: Callable[[Path, torch.Tensor], torch.Tensor], path: Path
) -> Any:
    return _map_leaves(value, lambda at, leaf: function(at, _as_tensor(leaf)), path)


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    except TypeError:
        raise WgtorchError(f"an input is an array of {value.dtype}, which torch lacks") from None


def _data_in(value: Any) -> Iterable[Any]:
    """A module or another callable is code, and its weights are rightly constants."""
    if callable(value):
        return list(getattr(value, "__dict__", {}).values())
    return reachable(value, {id(item) for item in reachable(value) if callable(item)})


def _map_leaves(value: Any, function: Callable[[Path, Any], torch.Tensor], path: Path) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        return function(path, value)
    if _is_plain(value) or isinstance(value, torch.Size):
        return value
    children = children_of(value)
    if children is None:
        # Tensors hidden in an object would become constants, and the program would ignore them.
        if any(isinstance(item, torch.Tensor) for item in _data_in(value)):
            raise WgtorchError(
                f"input '{'.'.join(path)}' is a {type(value).__name__} that holds tensors, which "
                "would be frozen into the program. Pass them alone or in tuples, lists, dicts or "
                "dataclasses, and build the object inside the module."
            )
        return value
    mapped = {key: _map_leaves(child, function, (*path, str(key))) for key, child in children}
    if isinstance(value, Mapping):
        mapping: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        for key, child in mapped.items():
            mapping[key] = child
        return mapping
    if dataclasses.is_dataclass(value):
        record = copy.copy(value)
        for key, child in mapped.items():
            object.__setattr__(record, key, child)
        return record
    return type(value)(**mapped) if _is_record(value) else type(value)(mapped.values())


def children_of(value: Any) -> list[tuple[Any, Any]] | None:
    # A transformers ModelOutput is both a mapping and a dataclass; the mapping skips unset fields.
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or hasattr(value, "_fields")


def _is_plain(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, bool | int | str)


def _is_transformers_cache(value: Any) -> bool:
    bases = ((base.__module__, base.__name__) for base in type(value).__mro__)
    return ("transformers.cache_utils", "Cache") in bases


def _distinct(names: Iterable[str]) -> list[str]:
    chosen: dict[str, None] = {}
    for name in names:
        while name in chosen:
            name += "_"
        chosen[name] = None
    return list(chosen)
