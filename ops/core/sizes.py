"""Lengths that vary from run to run, which operators handle much as they do whole numbers.

`==` asks whether two lengths are equal at every size, so a size never equals a number and is
always true: a shortcut for 0 or 1 is simply not taken. `<` and its kin answer only where the answer
is the same at every size, and otherwise raise. So does any use as a plain number. An operator
written with fixed shapes in mind is therefore either right for all sizes or refused.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core import polynomials
from wgtorch.ops.core.polynomials import Symbol, Terms, collect

MAX_TERMS = 256
_remembered = functools.lru_cache(maxsize=8192)
"""Every layer of a model works out the same sizes."""
_text = _remembered(polynomials.text)

Point = Mapping[str, int]
"""A value for each symbol, by its name."""

if TYPE_CHECKING:  # Operators are written for `int`, and checked as if a size were one.
    _Number = int
    Length = int
else:
    _Number = object

    class Length(abc.ABC):  # noqa: B024
        """An `int` or a `Size`, in data that is read back from JSON."""


class Size(_Number):
    """An expression of symbols that is not constant. Arithmetic gives an `int` where it can."""

    terms: Terms
    samples: tuple[int, ...]
    __array_ufunc__ = None

    @staticmethod
    def of(symbol: Symbol) -> int:
        return _make((((polynomials.symbol_factor(symbol),), 1),))

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        return polynomials.symbols(self.terms)

    def __repr__(self) -> str:
        return _text(self.terms)

    def __str__(self) -> str:
        """Quoted, so that in WGSL it can be found and replaced by a uniform."""
        return f"`{self!r}`"

    def __format__(self, spec: str) -> str:
        return str(self)

    def __hash__(self) -> int:
        return hash(self.samples)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size) or self.samples != other.samples:
            return False
        return self.terms == other.terms or self - other == 0

    def __add__(self, other: int) -> int:
        return _sum(self.terms, _terms(other))

    def __mul__(self, other: int) -> int:
        if type(other) is int and other == 1:
            return self
        return _product(self.terms, _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __ge__(self, other: int) -> bool:
        return _at_least(self, other)

    def __gt__(self, other: int) -> bool:
        return _at_least(self, other + 1)

    def __le__(self, other: int) -> bool:
        return _at_least(other, self)

    def __lt__(self, other: int) -> bool:
        return _at_least(other - 1, self)

    def _refuse(self, *others: object) -> NoReturn:
        raise WgtorchError(f"{self} varies, and a fixed number is needed here")

    if not TYPE_CHECKING:
        __index__ = __int__ = __float__ = __floor__ = __ceil__ = _refuse
        __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _refuse


if not TYPE_CHECKING:
    Length.register(int)
    Length.register(Size)


@dataclass(frozen=True)
class _Undecided:
    """The claim that `left >= right`, which is true at some sizes and false at others."""

    left: int
    right: int

    def __bool__(self) -> bool:
        margin, claim = self.left - self.right, f"{self.left} >= {self.right}"
        holds = example(margin) >= 0
        point = nearest(symbols_of(margin), lambda at: (value_at(margin, at) >= 0) != holds)
        if point is None:
            raise WgtorchError(f"cannot tell whether {claim} at every size")
        usually, there = ("holds", "not") if holds else ("fails", "holds")
        raise WgtorchError(
            f"{claim} {usually} at the example's size but {there} at {describe(point)}: "
            "narrow the range"
        )


def surely(claim: bool) -> bool:
    """Whether a comparison holds at every size."""
    return claim is True


def smallest(length: int) -> int:
    return polynomials.bounds(length.terms)[0] if isinstance(length, Size) else length


def largest(length: int) -> int:
    return polynomials.bounds(length.terms)[1] if isinstance(length, Size) else length


def example(length: int) -> int:
    """The value at the example's size: for choices that change only the speed."""
    return length.samples[0] if isinstance(length, Size) else length


def value_at(length: Any, point: Mapping[str, Any]) -> Any:
    """A size's value. Anything else stays as it is."""
    return polynomials.evaluate(length.terms, point) if isinstance(length, Size) else length


def substituted(size: Size, point: Point) -> int:
    """A size with some of its symbols, or all, replaced by numbers."""

    def total(terms: Terms) -> int:
        return sum(math.prod(map(value, product), start=scale) for product, scale in terms)

    def value(factor: polynomials.Factor) -> int:
        if factor.kind == "symbol":
            return point[factor.text] if factor.text in point else Size.of(*factor.symbols)
        left, right = map(total, factor.operands)
        if factor.kind == "//":
            return left // right
        return (minimum if factor.kind == "min" else maximum)(left, right)

    return total(size.terms)


def shape_at(shape: tuple[int, ...], point: Point) -> tuple[int, ...]:
    return tuple([value_at(length, point) for length in shape])


def varies(*lengths: object) -> bool:
    return Size in map(type, lengths)


def symbols_of(*lengths: object) -> list[Symbol]:
    """In order of appearance."""
    sizes = (length for length in lengths if isinstance(length, Size))
    each = (s for size in sizes for s in sorted(size.symbols, key=lambda symbol: symbol.name))
    return list(dict.fromkeys(each))


def minimum(a: int, b: int) -> int:
    return a if surely(a <= b) else b if surely(b <= a) else _operation("min", a, b)


def maximum(a: int, b: int) -> int:
    return a if surely(a >= b) else b if surely(b >= a) else _operation("max", a, b)


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def exact_quotient(a: int, b: int) -> int | None:
    """`a / b`, if `a` is a multiple of `b` by its very form."""
    if not varies(a, b):
        return None if a % b else a // b
    terms = polynomials.exact_quotient(_terms(a), _terms(b))
    return None if terms is None else _make(terms)


def nearest(
    varied: Sequence[Symbol], test: Callable[[Mapping[str, Any]], Any]
) -> dict[str, int] | None:
    """Sizes close to the example's that pass a test of arrays of sizes. None if none are found."""
    usual = {symbol.name: symbol.example for symbol in varied}
    least, most = {s.name: s.min for s in varied}, {s.name: s.max for s in varied}
    lines = [(rest, [symbol]) for rest in (usual, least, most) for symbol in varied]
    for rest, moved in [*lines[: len(varied)], (usual, varied), *lines[len(varied) :]]:
        if (grid := polynomials.grid(moved)) and (passes := np.asarray(test(rest | grid))).any():
            away = np.where(passes, sum(abs(grid[name] - usual[name]) for name in grid), np.inf)
            places = zip(grid.items(), np.unravel_index(away.argmin(), away.shape), strict=True)
            return rest | {name: int(values.flat[at]) for (name, values), at in places}
    return None


def describe(point: Point) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def _terms(length: Any) -> Terms:
    if isinstance(length, Size):
        return length.terms
    if length % 1 != 0:
        raise WgtorchError(f"a size that varies cannot be combined with {length!r} here")
    return (((), int(length)),) if length else ()


@_remembered
def _sum(left: Terms, right: Terms) -> int:
    return _make(collect(left + right))


@_remembered
def _product(left: Terms, right: Terms) -> int:
    return _make(polynomials.times(left, right))


def _make(terms: Terms) -> int:
    require(len(terms) <= MAX_TERMS, f"a size has more than {MAX_TERMS} terms")
    samples = polynomials.samples(terms)
    if len({*samples}) == 1 and polynomials.bounds(terms) == samples[:2]:
        return samples[0]
    size = Size()
    size.terms, size.samples = terms, samples
    return size


def _operation(kind: str, left: int, right: int) -> int:
    return _make((((polynomials.operation_factor(kind, _terms(left), _terms(right)),), 1),))


def _at_least(left: int, right: int) -> bool:
    margin = left - right
    if not isinstance(margin, Size):
        return margin >= 0
    if min(margin.samples) >= 0:
        if polynomials.rough_bounds(margin.terms)[0] >= 0 or smallest(margin) >= 0:
            return True
    elif max(margin.samples) < 0 and (
        polynomials.rough_bounds(margin.terms)[1] < 0 or largest(margin) < 0
    ):
        return False
    return cast(bool, _Undecided(left, right))


def _quotient(a: int, b: int) -> int:
    if not isinstance(b, Size):
        return _by_number(_terms(a), dict(_terms(b)).get((), 0))
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    require(b > 0, f"cannot divide by {b}")
    guess = example(a) // example(b)
    if surely(a >= guess * b) and surely(a < (guess + 1) * b):
        return guess
    return _operation("//", a, b)


@_remembered
def _by_number(dividend_terms: Terms, divisor: int) -> int:
    """Written so that the strides of many layers still give one quotient, and equal ones agree."""
    a = _make(dividend_terms)
    require(divisor != 0, f"cannot divide {a} by zero")
    if divisor < 0:
        return -a // -divisor
    constant = dict(_terms(a)).get((), 0)
    terms = [term for term in _terms(a) if term[0]]
    whole = _make(tuple((product, n // divisor) for product, n in terms if n % divisor == 0))
    whole += constant // divisor
    if not (rest := [term for term in terms if term[1] % divisor]):
        return whole
    common = math.gcd(divisor, *(n for _, n in rest))
    rest = [(product, n // common) for product, n in rest]
    offset, divisor = constant % divisor // common, divisor // common
    match rest:
        case [((factor,), 1)] if factor.kind == "//":
            inner, by = map(_make, factor.operands)
            return whole + (inner + offset * by) // (by * divisor)
    dividend = _make(tuple(rest)) + offset
    return whole + (
        _operation("//", dividend, divisor) if varies(dividend) else dividend // divisor
    )
