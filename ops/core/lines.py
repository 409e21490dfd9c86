"""A tensor seen as lines along one axis, for the kernels that index, scan or sort along it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from wgtorch.ops.core.layout import Shape
from wgtorch.ops.core.value import Value


@dataclass(frozen=True)
class Lines:
    """Folds tensors to (outer, length, inner), keeping the memory order of the first."""

    shape: Shape
    axis: int
    order: Shape

    @staticmethod
    def of(x: Value, dim: int) -> Lines:
        return Lines(x.shape, x.axis(dim), x.order)

    def fold(self, x: Value) -> Value:
        """A tensor that differs from the first only in the length of its lines."""
        return fold(x.permute(self.order), self._position, self._position + 1)

    def unfold(self, folded: Value, *, keepdim: bool = True) -> Value:
        """Undo `fold`. Without `keepdim`, lines of one element lose their axis."""
        shape = [folded.shape[1] if a == self.axis else self.shape[a] for a in self.order]
        x = folded.reshape(shape).unpermute(self.order)
        return x if keepdim else x.reshape(x.shape[: self.axis] + x.shape[self.axis + 1 :])

    @property
    def _position(self) -> int:
        return self.order.index(self.axis) if self.order else 0


def fold(x: Value, start: int, end: int) -> Value:
    """`x` in three dimensions: its axes before `start`, from there to `end`, and the rest."""
    groups: Sequence[Shape] = (x.shape[:start], x.shape[start:end], x.shape[end:])
    return x.reshape([math.prod(group) for group in groups])


def line_length(x: Value, dim: int, *others: object) -> int:
    """The `terms` of an operator that adds up along the dimension that follows its tensor."""
    return x.shape[dim] if x.shape else 1


def along_dim(x: Value, dim: int | None, *others: object) -> Sequence[int]:
    """The `along` of an operator that chooses along the dimension that follows its tensor."""
    return range(len(x.shape)) if dim is None or not x.shape else [dim]
