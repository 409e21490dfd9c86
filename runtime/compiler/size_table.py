"""What a host does when the sizes change: a short list of sums, and where their results go."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from wgtorch.ops.core.polynomials import Factor, Symbol, Terms
from wgtorch.ops.core.sizes import Size
from wgtorch.runtime.compiler.memory import ALIGNMENT
from wgtorch.runtime.compiler.plan import Dispatch

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}

Row = int | tuple[str, int, int]
"""A number, or an operation on two earlier rows."""


class SizeTable:
    """The symbols' values are the first rows, and `rows` follow them."""

    def __init__(self, symbols: Iterable[Symbol]) -> None:
        self._symbols = {symbol.name: n for n, symbol in enumerate(symbols)}
        self.rows: list[Row] = []
        self._found: dict[Row, int] = {}
        self._numbers: list[int] = []
        self._steps: list[tuple[int, Callable[[int, int], int], int, int]] = []

    def row(self, length: int) -> int:
        """The row that holds a number or a size. It is added if it is new."""
        return self._sum(length.terms) if isinstance(length, Size) else self._add(length)

    def evaluate(self, sizes: Iterable[int]) -> list[int]:
        values = [*sizes, *self._numbers]
        for place, operation, left, right in self._steps:
            values[place] = operation(values[left], values[right])
        return values

    def _add(self, row: Row) -> int:
        if row not in self._found:
            self._found[row] = place = len(self._symbols) + len(self.rows)
            self.rows.append(row)
            self._numbers.append(0 if isinstance(row, tuple) else row)
            if isinstance(row, tuple):
                self._steps.append((place, _OPERATIONS[row[0]], row[1], row[2]))
        return self._found[row]

    def _chain(self, kind: str, rows: Sequence[int]) -> int:
        return functools.reduce(lambda left, right: self._add((kind, left, right)), rows)

    def _sum(self, terms: Terms) -> int:
        products = [
            self._chain(
                "*", [*map(self._factor, product), *[self._add(n)] * (n != 1 or not product)]
            )
            for product, n in terms or [((), 0)]
        ]
        return self._chain("+", products)

    def _factor(self, factor: Factor) -> int:
        if factor.kind == "symbol":
            return self._symbols[factor.text]
        return self._chain(factor.kind, [self._sum(operand) for operand in factor.operands])


def lay_out_uniforms(dispatches: Iterable[Dispatch]) -> tuple[dict[tuple[int, ...], int], int]:
    """The byte offset of each distinct `Dispatch.sizes` in one buffer, and that buffer's size."""
    offsets: dict[tuple[int, ...], int] = {}
    end = 0
    for sizes in (dispatch.sizes for dispatch in dispatches):
        if sizes and sizes not in offsets:
            offsets[sizes] = end
            end += -(-4 * len(sizes) // ALIGNMENT) * ALIGNMENT
    return offsets, end
