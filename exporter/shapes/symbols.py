"""Ties the symbols of a trace to our sizes, and collects what the trace assumed of them.

Every varying axis is traced as `Dim.AUTO`. torch's own check of a range refuses whatever it cannot
prove, such as that a feature map is never one pixel wide. Here each assumption is tried at the
sizes themselves.
"""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch.export import Dim, ShapesCollection

from wgtorch.errors import WgtorchError
from wgtorch.exporter.fx.internals import assume
from wgtorch.exporter.fx.patches import watch_guards
from wgtorch.exporter.fx.provenance import Place, is_own
from wgtorch.exporter.fx.refusals import TraceError
from wgtorch.exporter.shapes.expressions import numbers, size_of
from wgtorch.ops.core.sizes import (
    Point,
    largest,
    nearest,
    smallest,
    symbols_of,
    value_at,
    varies,
)
from wgtorch.program.sizing import Sizing

Shapes = Mapping[str, tuple[int, ...]]
"""Each input's shape, by name. Some lengths are sizes."""

_T = TypeVar("_T")
_ASKING = ("symbolic_shapes", "sym_node", "recording", "symbols", "patches")
_TORCH_ROOT = ("torch", "__init__.py")
_LAYERS = Path(torch.nn.modules.__file__).parent


@dataclass(frozen=True)
class Guard:
    """Something true at the traced sizes, on which the graph may rest.

    `is_branch` if the model's own code asked, and not an operator of torch's.
    """

    expression: Any
    place: Place = field(default_factory=Place)
    is_branch: bool = False

    @property
    def fixes_a_length(self) -> bool:
        sides = self.expression.args if type(self.expression).__name__ == "Equality" else ()
        return any(side.is_Symbol for side in sides) and any(side.is_Number for side in sides)

    @property
    def ties_lengths(self) -> bool:
        sides = self.expression.args if type(self.expression).__name__ == "Equality" else ()
        return bool(sides) and all(side.free_symbols for side in sides)

    @property
    def excludes_one(self) -> bool:
        """Whether it only says that a length is not 1, which is mostly asked for speed's sake."""
        kinds = ("Unequality", "StrictGreaterThan", "StrictLessThan")
        # A model that asks whether n % 16 is 1 has a second path at sizes all over the range.
        recurs = self.is_branch and "Mod(" in str(self.expression)
        return type(self.expression).__name__ in kinds and 1 in self.expression.args and not recurs


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or repeated along each axis, so that its values stay as valid as can be."""
    for axis, length in enumerate(shape):
        if length != tensor.shape[axis]:
            places = torch.arange(length, device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, places)
    return tensor


class Symbols:
    """For one trace. `bound` says which size each of torch's symbols stands for.

    With `trusted`, torch is told the ranges, and which axes are equal.
    """

    def __init__(self, shapes: Shapes, *, trusted: bool = True) -> None:
        self.shapes, self._trusted = shapes, trusted
        self.bound: dict[Any, int] = {}
        self.axes: dict[tuple[str, int], Any] = {}
        """torch's length for each varying axis."""
        self._noted: dict[Any, Guard] = {}
        self._environment: Any = None
        lengths = (length for shape in shapes.values() for length in shape)
        self.sizes = symbols_of(*lengths)
        self.point = {symbol.name: max(symbol.example, 2) for symbol in self.sizes}
        """The sizes to trace at. torch would take a length of 1 for a constant."""

    def _further(self) -> Symbols | None:
        """For another trace, if a length such as n - 1 happened to be 1, and torch fixed n."""
        # What the model itself asks, or a call such as len(), would fix it at any size.
        asked = [guard for guard in self.guards() if guard.is_branch or guard.fixes_a_length]
        free = self.bound.keys() - {s for guard in asked for s in guard.expression.free_symbols}
        fixed = (self.bound[s] for s in free if self._environment.replace(s).is_number)
        other = Symbols(self.shapes, trusted=self._trusted)
        other.point = self.point | {s.name: self.point[s.name] + 1 for s in symbols_of(*fixed)}
        return None if other.point == self.point else other

    def traced(self, trace: Callable[[Symbols], _T]) -> tuple[_T, Symbols]:
        """A trace with its symbols, at larger sizes if the example's are too small to vary."""
        result, symbols = trace(self), self
        with contextlib.suppress(TraceError):  # The model does need that length to be 1.
            for _ in range(3):
                if further := symbols._further():
                    result, symbols = trace(further), further
        return result, symbols

    def inputs_at(self, examples: Iterable[torch.Tensor], point: Point) -> list[torch.Tensor]:
        pairs = zip(examples, self.shapes.values(), strict=True)
        return [resized(tensor, [value_at(n, point) for n in shape]) for tensor, shape in pairs]

    def prepare(self, examples: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        """Inputs to trace with, and their `dynamic_shapes`."""
        inputs, collection = self.inputs_at(examples, self.point), ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor, shape in zip(inputs, self.shapes.values(), strict=True):
            collection[tensor] = {axis: Dim.AUTO for axis, n in enumerate(shape) if varies(n)}
        return inputs, collection

    def bind(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take the traced inputs."""
        for (name, shape), tensor in zip(self.shapes.items(), tensors, strict=True):
            for axis, (ours, theirs) in enumerate(zip(shape, tensor.shape, strict=True)):
                if varies(ours):
                    self.axes[name, axis] = theirs
                    if isinstance(theirs, torch.SymInt) and theirs.node._expr.is_Symbol:
                        self.bound.setdefault(theirs.node._expr, ours)
                        self._environment = theirs.node.shape_env

    def begin(self, tensors: Sequence[torch.Tensor]) -> None:
        """Call this inside the trace, before the model runs."""
        self.bind(tensors)
        if self._trusted:
            self._tell_ranges()
        watch_guards(
            self._environment, lambda e: self._noted.setdefault(e, Guard(e, _place(), _is_branch()))
        )

    def length(self, traced: Any) -> int | None:
        """A traced length as a number or a size. None if it depends on the data."""
        if not isinstance(traced, torch.SymInt):
            return int(traced)
        expression = traced.node.expr
        known = self.bound and expression.free_symbols <= self.bound.keys()
        return size_of(expression, self.bound) if known else None

    def shape(self, traced: Any) -> tuple[int, ...] | None:
        """A traced tensor's shape, where it is known."""
        if not isinstance(traced, torch.Tensor):
            return None
        try:
            lengths = [self.length(length) for length in traced.shape]
        except WgtorchError:
            return None
        known = tuple(length for length in lengths if length is not None)
        return known if len(known) == len(lengths) else None

    def guards(self) -> list[Guard]:
        """Those about our sizes, so far."""
        if (environment := self._environment) is None:
            return []
        asserts = (each for kept in environment.deferred_runtime_asserts.values() for each in kept)
        stated = dict.fromkeys(each.expr for each in (*environment.guards, *asserts))
        ours = (each for each in stated if each.free_symbols and each.free_symbols <= {*self.bound})
        return [self._noted.get(each) or Guard(each) for each in ours]

    def holds(self, guard: Guard, point: Mapping[str, Any]) -> Any:
        values = {s: value_at(self.bound[s], point) for s in guard.expression.free_symbols}
        return np.asarray(numbers(guard.expression, values))

    def broken(self, guards: Iterable[Guard]) -> Iterator[tuple[Guard, dict[str, int]]]:
        """Each guard that fails somewhere, with the failing sizes nearest to the example's."""
        for guard in guards:
            varied = symbols_of(*(self.bound[each] for each in guard.expression.free_symbols))
            if point := nearest(varied, lambda at, guard=guard: ~self.holds(guard, at)):  # type: ignore[misc]
                yield guard, point

    def describe(self, guard: Guard) -> str:
        """The guard in the user's names."""
        text = str(guard.expression)
        for symbol in sorted(guard.expression.free_symbols, key=lambda each: -len(str(each))):
            size = repr(self.bound[symbol])
            text = text.replace(str(symbol), size if size.isidentifier() else f"({size})")
        return text

    def _tell_ranges(self) -> None:
        first: dict[int, Any] = {}
        for (name, axis), theirs in self.axes.items():
            ours = self.shapes[name][axis]
            if first.setdefault(ours, theirs) is not theirs:
                assume(theirs == first[ours])
            assume(theirs >= smallest(ours))
            # In a tight range, a guard such as n > 1 would leave one value, which torch then fixes.
            assume(theirs <= max(largest(ours), smallest(ours) + 4, value_at(ours, self.point)))
        names = list(self.shapes)
        for measure in Sizing(self.shapes).measures:
            if measure.scale > 1:
                theirs = self.axes[names[measure.input], measure.axis]
                assume((theirs - measure.offset) % measure.scale == 0)


def _place() -> Place:
    """The innermost line of the model, or else of torch's layers. None is outside the trace."""
    frames = traceback.extract_stack()[::-1]
    inside = list(itertools.takewhile(lambda frame: not _is_tracer(Path(frame.filename)), frames))
    users = (frame for frame in inside if not is_own(Path(frame.filename)))
    layers = (frame for frame in inside if _LAYERS in Path(frame.filename).parents)
    frame = next(itertools.chain(users, layers), None)
    return Place("", frame.filename, frame.lineno or 0, frame.line or "") if frame else Place()


def _is_tracer(file: Path) -> bool:
    return file.parent == Path(torch.export.__file__).parent


def _is_branch() -> bool:
    for frame, _ in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if not (is_own(file) and (file.stem in _ASKING or file.parts[-2:] == _TORCH_ROOT)):
            return not is_own(file)
    return False
