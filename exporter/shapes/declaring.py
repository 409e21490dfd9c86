"""Which axes vary, read from `dynamic_shapes` or from a program that torch exported with it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.dynamic_shapes import AdditionalInputs

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.internals import DimHint
from wgtorch.exporter.fx.pytrees import children_of, user_inputs


@dataclass(frozen=True)
class Axis:
    """An axis of length `scale * size + offset`. Axes that name one size share it.

    A bound that is None or 0 is for export to find. With `fitted`, the bounds are only the
    furthest that it may go. An `optional` axis stays fixed if the model needs that.
    """

    name: str | None = None
    min: int | None = None
    max: int | None = None
    scale: int = 1
    offset: int = 0
    fitted: bool = False
    optional: bool = False

    @property
    def is_settled(self) -> bool:
        return all((self.name, self.min, self.max)) and not self.fitted

    @property
    def is_default(self) -> bool:
        """Whether it varies although the user did not ask for that."""
        return self.fitted and self.optional


class Declared(dict[tuple[str, int], Axis]):
    """By the input's name and the axis."""

    def with_ranges(self, ranges: Mapping[str, tuple[int, int]]) -> Declared:
        names = ", ".join(dict.fromkeys(axis.name for axis in self.values() if axis.name))
        advice = f"the sizes are {names}" if names else "name it in --input, as in 1xlength"
        for name in ranges:
            known = any(axis.name == name for axis in self.values())
            require(known, f"there is no size {name!r} to give a range: {advice}")

        def ranged(axis: Axis) -> Axis:
            if axis.name is None or axis.name not in ranges:
                return axis
            low, high = ranges[axis.name]
            return replace(axis, min=low, max=high, fitted=False, optional=False)

        return Declared({place: ranged(axis) for place, axis in self.items()})

    def without_defaults(self) -> Declared:
        return Declared({place: axis for place, axis in self.items() if not axis.is_default})


class Settled(dict[str, tuple[int, ...]]):
    """The input shapes of an exported program, to trace its model in the same way again."""


def size_name(input_name: str, axis: int) -> str:
    return re.sub(r"\W", "_", f"{input_name}_{axis}", flags=re.ASCII)


def declare(
    specification: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Declared:
    """`torch.export`'s own argument, which mirrors the arguments by position or by name."""
    if isinstance(specification, Declared):
        return specification
    if isinstance(specification, ShapesCollection | AdditionalInputs):
        specification = specification.dynamic_shapes(function, args, kwargs)  # type: ignore[no-untyped-call]
    signature = inspect.signature(getattr(function, "forward", function))
    arguments = dict(signature.bind(*args, **kwargs).arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is inspect.Parameter.VAR_KEYWORD and name in arguments:
            arguments |= arguments.pop(name)
            if isinstance(specification, Mapping):
                inner = specification.get(name) or {}
                specification = {k: v for k, v in specification.items() if k != name} | inner
    return Declared(_walk(arguments, specification, ()))


def declared_by(program: ExportedProgram) -> Declared:
    """torch keeps no names, so each size is called after the first axis that has it."""
    declared, names = Declared(), dict[Any, str]()
    for name, tensor in user_inputs(program).items():
        for axis, length in enumerate(tensor.shape):
            if isinstance(length, torch.SymInt) and (expression := length.node.expr).free_symbols:
                symbol, *others = expression.free_symbols
                scale, offset = expression.diff(symbol), expression.subs(symbol, 0)
                if others or not scale.is_Integer:
                    declared[name, axis] = Axis()
                    continue
                span = program.range_constraints.get(symbol)
                high = _bound(span.upper) if span else None
                # Without a max, a min of 2 is only what torch assumes while it traces.
                low = int(span.lower) if span and (high or span.lower > 2) else None
                size = names.setdefault(symbol, size_name(name, axis))
                declared[name, axis] = Axis(size, low, high, int(scale), int(offset))
    return declared


def _walk(
    value: Any, specification: Any, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, int], Axis]]:
    if specification is None:
        return
    name = ".".join(path)
    place = f"dynamic_shapes for '{name}'" if path else "dynamic_shapes"
    if hasattr(value, "shape"):
        yield from (((name, n), axis) for n, axis in _axes(value.shape, specification, place))
        return
    children = dict(children_of(value) or ())
    require(children, f"{place} must be None: only the axes of tensors can vary")
    if isinstance(specification, list | tuple):
        counts = f"{len(specification)} entries for {len(children)} arguments or items"
        require(len(specification) == len(children), f"{place} has {counts}")
        specification = dict(zip(children, specification, strict=True))
    require(isinstance(specification, Mapping), f"{place} must be a dict or a tuple")
    for key, inner in specification.items():
        known = ", ".join(map(repr, children))
        require(key in children, f"{place} has the key {key!r}, which is not one of {known}")
        yield from _walk(children[key], inner, (*path, str(key)))


def _axes(shape: Sequence[int], specification: Any, place: str) -> Iterator[tuple[int, Axis]]:
    if isinstance(specification, list | tuple):
        counts = f"{len(specification)} entries for a tensor of {len(shape)} axes"
        require(len(specification) == len(shape), f"{place} has {counts}")
        specification = dict(enumerate(specification))
    require(isinstance(specification, Mapping), f"{place} must be like {{1: Dim('length')}}")
    for axis, dim in specification.items():
        valid = type(axis) is int and -len(shape) <= axis < len(shape)
        require(valid, f"{place}: a tensor of shape {list(shape)} has no axis {axis!r}")
        if isinstance(fixed := getattr(dim, "value", dim), int):
            require(fixed == shape[axis], f"{place}: axis {axis} is {shape[axis]}, not {fixed}")
        elif dim is not None and (varying := _axis(dim, place)):
            yield axis % len(shape), varying


def _axis(dim: Any, place: str) -> Axis | None:
    if isinstance(dim, DimHint):
        if dim.type.name == "STATIC":
            return None
        return Axis(None, dim.min, dim.max, optional=dim.type.name == "AUTO")
    if not isinstance(dim, Dim):
        raise WgtorchError(f"{place}: expected a torch.export.Dim, not {dim!r}")
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)
    scale, offset = int(derive(1) - derive(0)), int(derive(0))
    return Axis(root.__name__, int(root.min), _bound(root.max), scale, offset)


def _bound(number: Any) -> int | None:
    return int(number) if number < 2**31 else None
