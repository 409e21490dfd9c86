"""What a size is made of: a polynomial whose factors are symbols, quotients, minima and maxima."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

GRID_POINTS = 2**22
"""The most combinations of sizes that are tried one by one to settle a question."""
SAMPLES = 6


@dataclass(frozen=True)
class Symbol:
    """A named length that may be anything from `min` to `max`. It was `example` at export."""

    name: str
    min: int
    max: int
    example: int


@dataclass(frozen=True, eq=False)
class Factor:
    """A symbol, or `//`, `min` or `max` of two polynomials.

    `samples` are its values at the example, the smallest sizes, the largest, and a few others.
    """

    kind: str
    operands: tuple[Terms, ...]
    text: str
    symbols: frozenset[Symbol]
    samples: tuple[int, ...] = field(repr=False)

    def __hash__(self) -> int:
        return hash(self.samples)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factor) and (self.text, self.symbols) == (
            other.text,
            other.symbols,
        )


Product = tuple[Factor, ...]
Terms = tuple[tuple[Product, int], ...]
"""Products with their coefficients, the highest degree first. The constant has no factors."""

_OPERATIONS: dict[str, Any] = {"//": np.floor_divide, "min": np.minimum, "max": np.maximum}
_ON_INTEGERS: dict[str, Any] = {"//": int.__floordiv__, "min": min, "max": max}


def symbol_factor(symbol: Symbol) -> Factor:
    seeds = (zlib.crc32(f"{n}{symbol.name}".encode()) for n in range(SAMPLES - 3))
    others = (symbol.min + seed % (symbol.max - symbol.min + 1) for seed in seeds)
    samples = (symbol.example, symbol.min, symbol.max, *others)
    return Factor("symbol", (), symbol.name, frozenset([symbol]), samples)


def operation_factor(kind: str, left: Terms, right: Terms) -> Factor:
    if kind == "//":
        written = "//".join(t if t.isalnum() else f"({t})" for t in (text(left), text(right)))
    else:
        written = f"{kind}({', '.join(sorted((text(left), text(right))))})"
    values = tuple(map(_ON_INTEGERS[kind], samples(left), samples(right)))
    return Factor(kind, (left, right), written, symbols(left) | symbols(right), values)


def collect(terms: Iterable[tuple[Product, int]]) -> Terms:
    """A sum in its one canonical form."""
    totals: dict[Product, int] = {}
    for product, coefficient in terms:
        totals[product] = totals.get(product, 0) + coefficient
    kept = (term for term in totals.items() if term[1])
    return tuple(sorted(kept, key=lambda term: (-len(term[0]), [f.text for f in term[0]])))


def times(left: Terms, right: Terms) -> Terms:
    pairs = itertools.product(left, right)
    return collect((tuple(sorted(a + b, key=lambda f: f.text)), m * n) for (a, m), (b, n) in pairs)


def exact_quotient(dividend: Terms, divisor: Terms) -> Terms | None:
    """Long division, if it leaves nothing."""
    (lead, scale), quotient = divisor[0], []
    while dividend:
        product, coefficient = dividend[0]
        rest = Counter(product)
        rest.subtract(lead)
        if coefficient % scale or min(rest.values(), default=0) < 0:
            return None
        quotient.append(term := (tuple(rest.elements()), coefficient // scale))
        dividend = collect(dividend + times(((term[0], -term[1]),), divisor))
    return collect(quotient)


def text(terms: Terms) -> str:
    """In Python's syntax."""
    written = ""
    for product, coefficient in sorted(terms, key=lambda term: term[1] < 0):
        bare = len(product) == 1 and (coefficient == 1 or (coefficient == -1 and bool(written)))
        parts = [f"({f.text})" if f.kind == "//" and not bare else f.text for f in product]
        if abs(coefficient) != 1 or not parts:
            parts.insert(0, str(abs(coefficient)))
        signs = (" + ", " - ") if written else ("", "-")
        written += signs[coefficient < 0] + "*".join(parts)
    return written or "0"


def symbols(terms: Terms) -> frozenset[Symbol]:
    return frozenset().union(*(factor.symbols for product, _ in terms for factor in product))


def samples(terms: Terms) -> tuple[int, ...]:
    totals = [0] * SAMPLES
    for product, coefficient in terms:
        values = [coefficient] * SAMPLES
        for factor in product:
            values = [a * b for a, b in zip(values, factor.samples, strict=True)]
        totals = [a + b for a, b in zip(totals, values, strict=True)]
    return tuple(totals)


def evaluate(terms: Terms, point: Mapping[str, Any]) -> Any:
    """The value where each symbol is a number, or an array of them."""

    def value(factor: Factor) -> Any:
        if factor.kind == "symbol":
            return point[factor.text]
        left, right = (evaluate(operand, point) for operand in factor.operands)
        plain = type(left) is type(right) is int
        return (_ON_INTEGERS if plain else _OPERATIONS)[factor.kind](left, right)

    return sum(math.prod(map(value, product), start=scale) for product, scale in terms)


@functools.lru_cache(maxsize=8192)
def bounds(terms: Terms) -> tuple[int, int]:
    """The least and greatest value. With too many sizes to try, they may lie further out."""
    low, high = rough_bounds(terms)
    if (low, high) != (min(seen := samples(terms)), max(seen)) and max(-low, high) < 2**62:
        linear = {symbol for symbol in symbols(terms) if _is_linear(terms, symbol)}
        if point := grid(symbols(terms), ends=linear):
            values = evaluate(terms, point)
            return int(values.min()), int(values.max())
    return low, high


def grid(
    varied: Iterable[Symbol], ends: Iterable[Symbol] = ()
) -> dict[str, NDArray[np.int64]] | None:
    """Every combination of sizes, as arrays that broadcast, unless there are too many."""
    steps = dict.fromkeys(sorted(varied, key=lambda symbol: symbol.name), 1)
    steps |= {symbol: symbol.max - symbol.min for symbol in ends}
    axes = {symbol.name: range(symbol.min, symbol.max + 1, n) for symbol, n in steps.items()}
    if len(axes) < len(steps) or math.prod(map(len, axes.values())) > GRID_POINTS:
        return None
    arrays = np.ix_(*(np.arange(r.start, r.stop, r.step, dtype=np.int64) for r in axes.values()))
    return dict(zip(axes, arrays, strict=True))


@functools.lru_cache(maxsize=8192)
def rough_bounds(terms: Terms) -> tuple[int, int]:
    """Measured from its own least value no factor is negative, and most terms then cancel."""
    spans = {factor: _span(factor) for product, _ in terms for factor in product}
    shifted: list[tuple[Product, int]] = []
    for product, coefficient in terms:
        parts = (collect([((factor,), 1), ((), spans[factor][0])]) for factor in product)
        shifted += functools.reduce(times, parts, collect([((), coefficient)]))
    low = high = 0
    for product, coefficient in collect(shifted):
        reach = coefficient * math.prod(spans[f][1] - spans[f][0] for f in product)
        low += min(reach, 0) if product else reach
        high += max(reach, 0) if product else reach
    return low, high


def _span(factor: Factor) -> tuple[int, int]:
    if factor.kind == "symbol":
        return factor.samples[1], factor.samples[2]
    left, right = map(rough_bounds, factor.operands)
    if factor.kind == "//":
        right = max(right[0], 1), right[1]  # A divisor is known to be positive.
    corners = [_ON_INTEGERS[factor.kind](a, b) for a in left for b in right]
    return min(corners), max(corners)


def _is_linear(terms: Terms, symbol: Symbol) -> bool:
    """If so, the extremes lie at the ends of the symbol's range."""
    uses = ([factor.kind for factor in product if symbol in factor.symbols] for product, _ in terms)
    return all(kinds in ([], ["symbol"]) for kinds in uses)
