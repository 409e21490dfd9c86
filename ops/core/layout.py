"""Index arithmetic for views: where each element of a view lies in a flat buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.sizes import (
    Length,
    Point,
    exact_quotient,
    largest,
    shape_at,
    smallest,
    surely,
    value_at,
    varies,
)

Shape = tuple[Length, ...]


@dataclass(frozen=True, slots=True)
class Strided:
    """Maps coordinates to `offset + sum(coordinate * stride)`, in elements."""

    shape: Shape
    strides: Shape
    offset: Length = 0

    @staticmethod
    def dense(shape: Sequence[int]) -> Strided:
        return _dense(tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest in memory. Axes of length one count as slowest."""
        pace = [
            _magnitude(stride) if length not in (0, 1) and stride else math.inf
            for length, stride in zip(self.shape, self.strides, strict=True)
        ]
        return tuple(sorted(range(len(pace)), key=lambda axis: -pace[axis]))

    @property
    def is_dense(self) -> bool:
        return self.offset == 0 and self.collapsed().strides in ((), (1,))

    @property
    def varies(self) -> bool:
        return varies(self.offset, *self.shape, *self.strides)

    def at(self, point: Point) -> Strided:
        shape, strides = shape_at(self.shape, point), shape_at(self.strides, point)
        return Strided(shape, strides, value_at(self.offset, point))

    def permute(self, order: Sequence[int]) -> Strided:
        shape = tuple(self.shape[axis] for axis in order)
        return Strided(shape, tuple(self.strides[axis] for axis in order), self.offset)

    def collapsed(self) -> Strided:
        """The same addresses in the same order, with as few axes as possible."""
        shape: list[int] = []
        strides: list[int] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length == 1:
                continue
            if shape and strides[-1] == stride * length:
                shape[-1] *= length
                strides[-1] = stride
            else:
                shape.append(length)
                strides.append(stride)
        return Strided(tuple(shape), tuple(strides), self.offset)


def _magnitude(stride: int) -> int:
    return max(largest(stride), -smallest(stride))


@functools.lru_cache(maxsize=4096)
def _dense(shape: Shape) -> Strided:
    return Strided(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


Layout = tuple[Strided, ...]
"""Levels, outermost first. Each gives a row-major position in the next; the last, an address.

Most views need one level. A reshape that no strides can express adds another, which costs
divisions in the shader but still copies nothing.
"""


@functools.lru_cache(maxsize=4096)
def compose(outer: Layout, inner: Layout) -> Layout:
    """The layout that applies `outer` and then `inner`, with levels merged where they can be."""
    levels: list[Strided] = []
    for level in reversed(outer + inner):
        while levels and (merged := _merge(level, levels[-1])) is not None:
            levels.pop()
            level = merged
        levels.append(level)
    return tuple(reversed(levels))


def _merge(outer: Strided, inner: Strided) -> Strided | None:
    """One level for both, if no step along an outer axis carries between inner axes."""
    if outer.size == 0:
        return Strided.dense(outer.shape)
    inner = inner.collapsed()
    pitches = Strided.dense(inner.shape).strides
    start, rest = [], outer.offset
    for pitch in pitches:
        if rest and not surely(pitch > 0):
            return None
        start.append(rest // pitch if rest else 0)
        rest -= start[-1] * pitch
    low, high, strides = list(start), list(start), []
    for length, stride in zip(outer.shape, outer.strides, strict=True):
        if length == 1 or stride == 0 or not pitches:
            strides.append(0)
            continue
        steps = (exact_quotient(stride, pitch) if pitch else None for pitch in pitches)
        axis, step = next((axis, step) for axis, step in enumerate(steps) if step is not None)
        if not surely(step >= 0) and not surely(step < 0):
            return None
        (high if step >= 0 else low)[axis] += step * (length - 1)
        if not surely(low[axis] >= 0) or not surely(high[axis] < inner.shape[axis]):
            return None
        strides.append(step * inner.strides[axis])
    offset = inner.offset + sum(a * b for a, b in zip(start, inner.strides, strict=True))
    return Strided(outer.shape, tuple(strides), offset)


def is_vectorisable(layout: Layout) -> bool:
    """Whether each aligned run of four along the last axis is an aligned run in the buffer."""
    for level in (layout[0], *(level.collapsed() for level in layout[1:])):
        if not level.shape or level.shape[-1] % 4 or level.strides[-1] != 1 or level.offset % 4:
            return False
        others = zip(level.shape[:-1], level.strides[:-1], strict=True)
        if any(length != 1 and stride % 4 for length, stride in others):
            return False
    return True


def gather(flat: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """The elements of a buffer that a layout selects, as a read-only array."""
    for level in reversed(layout):
        flat = np.ascontiguousarray(flat).reshape(-1)
        strides = [stride * flat.itemsize for stride in level.strides]
        flat = np.lib.stride_tricks.as_strided(
            flat[level.offset :], level.shape, strides, writeable=False
        )
    return flat
