"""From declared axes to shapes: gives each size a name and a range, asking the model if need be."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.fx import Graph

from wgtorch.errors import require
from wgtorch.exporter.fx.refusals import ExportError, sizes_suspected
from wgtorch.exporter.shapes.declaring import Axis, Declared, size_name
from wgtorch.exporter.shapes.expressions import size_of
from wgtorch.exporter.shapes.symbols import Guard, Shapes, Symbols
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.size_text import check_symbol
from wgtorch.ops.core.sizes import Size, value_at, varies
from wgtorch.ops.core.target import Target

FURTHEST = 2**20
"""The largest length that is tried in the search for a model's own limit."""
DEFAULT_GROWTH, DEFAULT_LEAST = 4, 32
"""A size with no max, of its own or the model's, may reach the larger of these."""

SHARE = "Give axes that vary together one size, as in n = Dim('n') with 2 * n or n + 1."

Place = tuple[str, int]


@dataclass(frozen=True)
class _Size:
    """A size under way. `places` are its axes, each with its scale and offset."""

    name: str
    declared: Axis
    example: int
    places: Mapping[Place, tuple[int, int]]
    min: int = 1
    max: int = FURTHEST


def settle(
    declared: Declared,
    examples: Mapping[str, torch.Tensor],
    trace: Callable[[Symbols], Graph],
) -> Shapes:
    """The inputs' shapes. `trace` is called if a name or a bound is missing."""
    sizes = _gather(declared, examples)
    if all(size.declared.is_settled for size in sizes):
        return _shapes(sizes, examples)
    graph, symbols = Symbols(_shapes(sizes, examples), trusted=False).traced(trace)
    # That a length differs from some number does not end its range.
    guards = [
        guard
        for guard in symbols.guards()
        if not guard.excludes_one and type(guard.expression).__name__ != "Unequality"
    ]
    search = _Search(symbols, guards, sizes)
    found = search.find_ranges()
    sizes = search.fit_memory(found, graph)
    for size, wider in zip(sizes, found, strict=True):
        if remark := search.remark(size, wider):
            warnings.warn(f"size '{size.name}' {remark}", stacklevel=7)
    return search.with_derived(_shapes(sizes, examples))


@sizes_suspected()
def _gather(declared: Declared, examples: Mapping[str, torch.Tensor]) -> list[_Size]:
    sizes: dict[str, _Size] = {}
    for (name, position), axis in declared.items():
        require(name in examples, f"dynamic_shapes names '{name}', which is not a tensor input")
        length, called = examples[name].shape[position], axis.name or size_name(name, position)
        where = f"axis {position} of the example for '{name}' is {length}"
        value, rest = divmod(length - axis.offset, axis.scale)
        require(not rest, f"{where}, which is not {axis.scale} * {called} + {axis.offset}")
        least = max(axis.min or 1, -(-(1 - axis.offset) // axis.scale))
        most = max(axis.max or FURTHEST, value * (axis.fitted or axis.max is None))
        require(least <= value <= most, f"{where}, but '{called}' goes from {least} to {most}")
        first = sizes.get(called) or _Size(called, axis, value, {}, least, most)
        require(first.example == value, f"{where}, but another makes '{called}' {first.example}")
        same = (first.declared.min, first.declared.max) == (axis.min, axis.max)
        require(same, f"two Dims are named '{called}', and their ranges differ")
        places = {**first.places, (name, position): (axis.scale, axis.offset)}
        sizes[called] = replace(first, places=places, min=max(first.min, least))
    return list(sizes.values())


def _shapes(sizes: list[_Size], examples: Mapping[str, torch.Tensor]) -> Shapes:
    shapes = {name: list(tensor.shape) for name, tensor in examples.items()}
    for size in (size for size in sizes if size.min < size.max):
        check_symbol(symbol := Symbol(size.name, size.min, size.max, size.example))
        for (name, axis), (scale, offset) in size.places.items():
            shapes[name][axis] = Size.of(symbol) * scale + offset
    return {name: tuple(shape) for name, shape in shapes.items()}


class _Search:
    """Moves sizes away from where they were traced, for as long as every guard holds."""

    def __init__(self, symbols: Symbols, guards: list[Guard], sizes: list[_Size]) -> None:
        self._symbols, self._guards = symbols, guards
        self._sizes = [size for size in sizes if size.min < size.max]
        self._traced = symbols.point
        self._derived = {size.name: rule for size in self._sizes if (rule := self._rule(size))}
        self._followers: dict[str, list[str]] = {size.name: [] for size in self._sizes}
        self._steps: dict[str, tuple[int, int]] = {}

    def find_ranges(self) -> list[_Size]:
        pending = [size for size in self._sizes if size.name not in self._derived]
        found = []
        while pending:
            size = pending.pop(0)
            if size.declared.name is None and not self._can_move(size.name):
                size = self._joined(size, pending)
            found.append(size if size.declared.is_settled else self._ranged(size))
        return found

    def fit_memory(self, sizes: list[_Size], graph: Graph) -> list[_Size]:
        """Halve the maxima that nobody chose, batches first, until a browser binds each tensor."""
        shapes = (self._symbols.shape(node.meta.get("val")) for node in graph.nodes)
        counts = {count for shape in shapes if shape and varies(count := math.prod(shape))}
        while True:
            point = self._point({size.name: self._unstepped(size) for size in sizes})
            free = [
                size
                for size in sizes
                if (size.declared.fitted or size.declared.max is None)
                and size.max > max(size.example, size.min + (not size.declared.is_default))
            ]
            most = 4 * max((value_at(count, point) for count in counts), default=0)
            if most <= Target.binding_bytes or not free:
                return sizes
            # A size stops varying only when nothing else can give way.
            free = [size for size in free if size.max > size.min + 1] or free
            chosen = max(free, key=lambda size: (_is_batch(size), size.max / size.example))
            least = max(chosen.example, min(chosen.min + 1, chosen.max - 1))
            lower = replace(chosen, max=max(chosen.max // 2, least))
            sizes = [lower if size is chosen else size for size in sizes]

    def remark(self, size: _Size, wider: _Size) -> str:
        """What the user is to know of a range that export chose. `wider` ignores memory."""
        span = f"takes {size.min} to {size.max}" if size.min < size.max else f"is {size.min}"
        if size.declared.max is None and size.min < size.max:
            return f"has no max, so it {span}. Give its Dim a max, or use --size, to choose."
        if size.max < wider.max:
            room = f"{Target.binding_bytes >> 20} MiB that a browser binds"
            return f"{span}, so that each tensor fits the {room}. Use --size or a Dim to choose."
        if size.declared.min == 0:  # So is torch's default.
            return f"{span}, since no size of a program can be 0. Give its Dim a min from 1 up."
        if size.declared.is_default and size.min == size.max:
            return f"is fixed at {size.min}{_because(self._symbols, self._fixing(size))}"
        return ""

    def with_derived(self, shapes: Shapes) -> Shapes:
        """An axis that torch found to be a function of others becomes that function."""
        bound = {
            length.node._expr: shapes[name][axis]
            for (name, axis), length in self._symbols.axes.items()
            if isinstance(length, torch.SymInt)
        }
        changed = {name: list(shape) for name, shape in shapes.items()}
        for size in self._sizes:
            for name, axis in size.places if size.name in self._derived else ():
                changed[name][axis] = size_of(self._derived[size.name], bound)
        return {name: tuple(shape) for name, shape in changed.items()}

    def _rule(self, size: _Size) -> Any:
        length = self._symbols.axes[next(iter(size.places))]
        if size.declared.name or not isinstance(length, torch.SymInt):
            return None
        rule = length.node.expr
        return rule if rule.free_symbols and not rule.is_Symbol else None

    def _point(self, moved: Mapping[str, Any]) -> dict[str, Any]:
        point: dict[str, Any] = dict(self._traced)
        for name, value in moved.items():
            point |= dict.fromkeys([name, *self._followers[name]], value)
        for name, rule in self._derived.items():
            point[name] = value_at(size_of(rule, self._symbols.bound), point)
        return point

    def _valid(self, name: str, most: int = FURTHEST) -> Any:
        """Whether the guards hold at each value from 0 up."""
        point = self._point({name: np.arange(most + 1)})
        valid = np.arange(most + 1) > 0
        for guard in self._guards:
            valid &= self._symbols.holds(guard, point)
        return valid

    def _can_move(self, name: str) -> bool:
        return bool(self._valid(name, 2 * self._traced[name] + 64).sum() > 1)

    def _joined(self, size: _Size, pending: list[_Size]) -> _Size:
        """Unnamed axes that can only move together are one size. The fewest that do are joined."""
        alike = [s for s in pending if s.example == size.example and s.declared.name is None]
        followers = self._followers[size.name] = [other.name for other in alike]
        if not self._can_move(size.name):
            followers.clear()
        for other in (other for other in alike if other.name in followers):
            followers.remove(other.name)
            if not self._can_move(size.name):
                followers.append(other.name)
                pending.remove(other)
                low, high = max(size.min, other.min), min(size.max, other.max)
                declared = size.declared if size.declared.max else other.declared
                size = _Size(
                    size.name, declared, size.example, {**size.places, **other.places}, low, high
                )
        return size

    def _ranged(self, size: _Size) -> _Size:
        declared, start = size.declared, self._traced[size.name]
        valid = self._valid(size.name, max(min(size.max, FURTHEST), start))
        valid[: size.min] = False
        gaps = np.abs(np.flatnonzero(valid) - start)
        if not gaps.any():
            if declared.optional:
                return replace(size, min=size.example, max=size.example)
            raise fixed_size(size.name, self._symbols, self._fixing(size))
        step = int(gaps[gaps > 0].min())
        low = start - step * (_run(valid[start::-step]) - 1)
        high = min(start + step * (_run(valid[start::step]) - 1), max(size.max, size.example))
        if declared.max is None and high + step >= len(valid):
            high = min(high, max(DEFAULT_GROWTH * start, DEFAULT_LEAST))
        if not declared.fitted:  # A bound that the user chose is kept, or refused later.
            low, high = size.min if declared.min else low, declared.max or high
        low = min(low, size.example)
        if step == 1 or (declared.name and not declared.fitted) or (start - size.example) % step:
            return replace(size, min=low, max=high)
        offset = (start - 1) % step + 1 - step
        self._steps[size.name] = step, offset
        places = {at: (a * step, a * offset + b) for at, (a, b) in size.places.items()}
        counts = ((n - offset) // step for n in (size.example, low + step - 1, high))
        return _Size(size.name, declared, next(counts), places, *counts)

    def _unstepped(self, size: _Size) -> int:
        step, offset = self._steps.get(size.name, (1, 0))
        return size.max * step + offset

    def _fixing(self, size: _Size) -> Guard | None:
        point = self._point({size.name: self._traced[size.name] + 1})
        broken = [guard for guard in self._guards if not self._symbols.holds(guard, point)]
        return broken[0] if broken else None


def fixed_size(name: str, symbols: Symbols, guard: Guard | None) -> ExportError:
    if guard and guard.ties_lengths:
        return ExportError(
            f"size '{name}' cannot vary alone{_because(symbols, guard)}", SHARE, None
        )
    return ExportError(
        f"the model fixes size '{name}'{_because(symbols, guard)}",
        "int(), len(), range(), math.sqrt(), loops and recurrent layers freeze a length, and so "
        "does a weight that must match it. Use x.shape[i] as it is, or leave this axis fixed.",
        [name],
    )


def _because(symbols: Symbols, guard: Guard | None) -> str:
    at = f"\n  at {guard.place.quote}" if guard and guard.place.quote else ""
    return f": it needs {symbols.describe(guard)}{at}" if guard else ""


def _run(flags: Any) -> int:
    """How many are true before the first that is not."""
    return int(np.append(flags, False).argmin())


def _is_batch(size: _Size) -> bool:
    return all(axis == 0 for _, axis in size.places)
