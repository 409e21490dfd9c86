"""Finding a program's sizes from the shapes of its inputs, and fixing a program at some sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isqrt
from numbers import Integral
from typing import Any, Protocol

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Point, Size, substituted, symbols_of, value_at
from wgtorch.program.contents import AnyProgram, Entry, List, Scalar, Tensor
from wgtorch.program.memory import plan_memory


class Sized(Protocol):
    @property
    def sizes(self) -> Mapping[str, Symbol]: ...


@dataclass(frozen=True)
class Measure:
    """An axis of an input whose length, `scale * symbol + offset`, gives the symbol's value."""

    symbol: Symbol
    input: int
    axis: int
    scale: int
    offset: int

    @property
    def span(self) -> str:
        low, high = (self.scale * n + self.offset for n in (self.symbol.min, self.symbol.max))
        return f"from {low} to {high}" + f" in steps of {self.scale}" * (self.scale > 1)


class Sizing:
    """Checks the shapes of inputs against those that a program declares."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self._names, self._shapes = list(shapes), list(shapes.values())
        axes = [
            (position, axis, length)
            for position, shape in enumerate(self._shapes)
            for axis, length in enumerate(shape)
        ]
        found = [measure for place in axes if (measure := _measure(*place))]
        first = {measure.symbol: measure for measure in reversed(found)}
        symbols = symbols_of(*(length for _, _, length in axes))
        for symbol in symbols:
            problem = f"size '{symbol.name}' must be the length of some input's axis"
            require(symbol in first, f"{problem}, or a whole multiple of it plus a number")
        self.measures = [first[symbol] for symbol in symbols]
        used = {(measure.input, measure.axis) for measure in self.measures}
        self._others = [place for place in axes if place[:2] not in used]

    def solve(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Each size's value, for inputs of these shapes."""
        for name, declared, shape in zip(self._names, self._shapes, shapes, strict=True):
            if len(shape) != len(declared):
                raise WgtorchError(f"input '{name}' must be {list(declared)}, not {list(shape)}")
        point = {}
        for measure in self.measures:
            length, symbol = shapes[measure.input][measure.axis], measure.symbol
            value, rest = divmod(length - measure.offset, measure.scale)
            if rest or not symbol.min <= value <= symbol.max:
                wanted = f"{self._shapes[measure.input][measure.axis]!r}, {measure.span}"
                raise self._refusal(measure.input, measure.axis, shapes, wanted)
            point[symbol.name] = value
        for position, axis, length in self._others:
            if shapes[position][axis] != value_at(length, point):
                raise self._refusal(position, axis, shapes, self._explain(length, point))
        return point

    def _explain(self, length: int, point: Point) -> str:
        if not isinstance(length, Size):
            return str(length)
        reasons = (
            f"axis {m.axis} of '{self._names[m.input]}' makes {m.symbol.name} "
            f"{point[m.symbol.name]} (of {m.symbol.min} to {m.symbol.max})"
            for m in self.measures
            if m.symbol in length.symbols
        )
        return f"{length!r}, which is {value_at(length, point)} because {' and '.join(reasons)}"

    def _refusal(
        self, position: int, axis: int, shapes: Sequence[Sequence[int]], wanted: str
    ) -> WgtorchError:
        got = f"input '{self._names[position]}' has shape {list(shapes[position])}"
        return WgtorchError(f"{got}, but axis {axis} must be {wanted}")


def _measure(position: int, axis: int, length: int) -> Measure | None:
    match length.terms if isinstance(length, Size) else ():
        case (((factor,), scale), *rest) if factor.kind == "symbol" and scale > 0:
            if not any(product for product, _ in rest):
                (symbol,) = factor.symbols
                return Measure(symbol, position, axis, scale, sum(n for _, n in rest))
    return None


def example_sizes(program: Sized) -> dict[str, int]:
    return {name: symbol.example for name, symbol in program.sizes.items()}


def odd_sizes(symbols: Iterable[Symbol]) -> dict[str, int]:
    """For each size a prime near the example's, and none twice, as far as the ranges allow."""
    point: dict[str, int] = {}
    for symbol in symbols:
        above = range(symbol.example + 1, min(symbol.example + 200, symbol.max) + 1)
        below = range(symbol.example - 1, max(symbol.example - 200, symbol.min) - 1, -1)
        primes = (
            n for n in (*above, *below) if n > 2 and all(n % d for d in range(2, isqrt(n) + 1))
        )
        fresh = (n for n in primes if n not in point.values())
        point[symbol.name] = next(fresh, (above or below)[0])
    return point


def chosen_sizes(program: Sized, given: Mapping[str, object]) -> dict[str, int]:
    """The example's sizes, with some replaced by a user's."""
    point = example_sizes(program)
    for name, value in given.items():
        known = f"its sizes are {', '.join(point)}" if point else "its shapes are fixed"
        require(name in point, f"the program has no size {name!r}: {known}")
        symbol = program.sizes[name]
        if not isinstance(value, Integral) or not symbol.min <= int(value) <= symbol.max:
            span = f"a whole number from {symbol.min} to {symbol.max}"
            raise WgtorchError(f"size '{name}' must be {span}, not {value!r}")
        point[name] = int(value)
    return point


def specialised(program: AnyProgram, point: Point) -> AnyProgram:
    """The program with these sizes fixed. Calls and values keep their places."""
    at = functools.cache(lambda size: substituted(size, point))

    def number(item: Any) -> Any:
        return at(item) if isinstance(item, Size) else item

    def fixed(entry: Entry) -> Entry:
        match entry:
            case Tensor(shape):
                return replace(entry, shape=tuple(map(number, shape)))
            case Scalar(value):
                return Scalar(number(value))
            case List(items):
                return List(tuple(map(number, items)))
        return entry

    if not program.sizes:
        return program
    return plan_memory(replace(program, values=tuple(map(fixed, program.values))))
