"""A matrix that several kernels make, a rectangle each. Pointwise work follows it into them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from wgtorch.ops.core.value import Value

Rectangle = tuple[range, range]
"""Rows and columns."""


def cut(matrix: Value, rectangle: Rectangle) -> Value:
    rows, columns = rectangle
    return matrix.narrow(0, rows.start, len(rows)).narrow(1, columns.start, len(columns))


@dataclass(frozen=True)
class Pieces:
    """Any block whose serial number is below `begun` was made before all of the kernels."""

    values: Mapping[Rectangle, Value]
    begun: int

    def of(self, operand: Value, origin: object) -> Mapping[Rectangle, Value] | None:
        """An operand in the same pieces, if each kernel would have its piece at hand."""
        if isinstance(origin, Pieces) and origin.begun == self.begun:
            return origin.values
        if operand.is_constant or operand.block.serial < self.begun:
            return {rectangle: cut(operand, rectangle) for rectangle in self.values}
        return None
