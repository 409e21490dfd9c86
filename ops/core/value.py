"""The tensors of a kernel graph, and the views of them that operators pass around."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.layout import Layout, Shape, Strided, compose

FLOATS = ("float16", "float32", "float64")
INTEGERS = ("uint8", "int8", "int32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)

_serials = itertools.count()


def working_dtype(dtype: str) -> str:
    return "float32" if dtype in FLOATS else dtype


@dataclass(frozen=True, eq=False)
class Source:
    """An array that constants are made from: entry `value` of the program, or else a table.

    Several entries stand for their rows, one after another. It is made only when asked for, so
    that checking a program computes nothing.
    """

    make: Callable[[], NDArray[Any]]
    value: int | tuple[int, ...] | None = None


@dataclass(frozen=True)
class Recipe:
    """A constant's elements: a view of a source, with zeros after each axis to fill its block."""

    source: Source
    layout: Layout


@dataclass(eq=False)
class Block:
    """A dense, row-major run of elements: an input, a constant or one node's result.

    Where its shape varies it has room for the largest, and is dense at the size of each run.
    Floats are computed as f32, and stored as f16 when `half`. Every other dtype is an i32.
    """

    shape: Shape
    dtype: str
    half: bool = False
    recipe: Recipe | None = None
    home: Value | None = None
    """The part of another block that this one lives in, if it has no memory of its own."""
    parts: list[Block] = field(default_factory=list)
    """The blocks that fill this one, when no single node does."""
    serial: int = field(default_factory=_serials.__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Value:
        return Value(self, (Strided.dense(self.shape),))


@dataclass(frozen=True, slots=True)
class Value:
    """A view of a block. No method here copies anything, and axes may be negative."""

    block: Block
    layout: Layout

    @property
    def shape(self) -> Shape:
        """The length of each axis. One that varies is a `Size`."""
        return self.layout[0].shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        """`float32` for every float, however it is stored."""
        return self.block.dtype

    @property
    def is_float(self) -> bool:
        """Whether kernels load it as f32. Any other is loaded as i32."""
        return self.dtype == "float32"

    @property
    def is_constant(self) -> bool:
        """Whether its elements are known now. A slice of a table whose length varies is not."""
        return self.block.recipe is not None and not any(level.varies for level in self.layout)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its block, in the block's own order."""
        return len(self.layout) == 1 and self.layout[0].is_dense and self.size == self.block.size

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest in memory."""
        return self.layout[0].order

    def axis(self, axis: int) -> int:
        """An axis counted from the front. As in torch, a scalar accepts 0 and -1."""
        rank = max(self.rank, 1)
        require(-rank <= axis < rank, f"dimension {axis} is out of range for {list(self.shape)}")
        return axis % rank

    def reshape(self, shape: Sequence[int]) -> Value:
        """The same elements in another shape. One length may be -1, and is then inferred."""
        problem = f"cannot view {list(self.shape)} as {list(shape)}"
        known = math.prod(length for length in shape if length != -1)
        if list(shape).count(-1) == 1 and known != 0:
            shape = [self.size // known if length == -1 else length for length in shape]
        require(all(n >= 0 for n in shape) and math.prod(shape) == self.size, problem)
        return Value(self.block, compose((Strided.dense(shape),), self.layout))

    def permute(self, order: Sequence[int]) -> Value:
        """The axes in another order, as `torch.permute` gives them."""
        axes = [self.axis(axis) for axis in order]
        require(sorted(axes) == list(range(self.rank)), f"{list(order)} is not a permutation")
        return self._with(self.layout[0].permute(axes))

    def unpermute(self, order: Sequence[int]) -> Value:
        """Undo `permute(order)`."""
        return self.permute(sorted(range(len(order)), key=order.__getitem__))

    def move_axis(self, source: int, destination: int) -> Value:
        """One axis moved to another position, as `torch.movedim` does."""
        order = list(range(self.rank))
        order.insert(self.axis(destination), order.pop(self.axis(source)))
        return self.permute(order)

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> Value:
        """`count` elements along an axis, `step` apart. The step may be negative."""
        axis, top = self.axis(axis), self.layout[0]
        lowest, highest = (start, start + (count - 1) * step)[:: 1 if step >= 0 else -1]
        inside = self.rank > 0 and (count == 0 or (lowest >= 0 and highest < top.shape[axis]))
        require(inside and count >= 0, f"a slice leaves dimension {axis} of {list(self.shape)}")
        shape, strides = list(top.shape), list(top.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = top.offset + start * top.strides[axis]
        return self._with(Strided(tuple(shape), tuple(strides), offset))

    def expand(self, shape: Sequence[int]) -> Value:
        """Broadcast to a shape."""
        top, extra = self.layout[0], len(shape) - self.rank
        problem = f"cannot broadcast {list(self.shape)} to {list(shape)}"
        require(extra >= 0 and all(n >= 0 for n in shape), problem)
        strides = [0] * extra
        for length, stride, wanted in zip(top.shape, top.strides, shape[extra:], strict=True):
            require(length in (1, wanted), problem)
            strides.append(stride if length == wanted else 0)
        return self._with(Strided(tuple(shape), tuple(strides), top.offset))

    def restride(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Value:
        """`as_strided` over this view's elements in row-major order."""
        valid = len(shape) == len(strides) and all(n >= 0 for n in (offset, *shape, *strides))
        require(valid, "sizes and strides must pair up, and none may be negative")
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        require(0 in shape or last < self.size, f"the strides leave a tensor of {self.size}")
        level = Strided(tuple(shape), tuple(strides), offset)
        return Value(self.block, compose((level,), self.layout))

    @property
    def is_rearrangement(self) -> bool:
        """Whether each element of the block appears exactly once."""
        return all(
            level.size == self.block.size and level.permute(level.order).is_dense
            for level in self.layout
        )

    def align(self, other: Value) -> Value:
        """Bring a value of this rearrangement's shape into the block's own shape and order."""
        shapes = [level.shape for level in self.layout[1:]] + [self.block.shape]
        for level, shape in zip(self.layout, shapes, strict=True):
            other = other.permute(level.order).reshape(shape)
        return other

    def located(self) -> Value:
        """The same elements as a view of the block that owns their memory."""
        value = self
        while (home := value.block.home) is not None:
            value = Value(home.block, compose(value.layout, home.layout))
        return value

    def _with(self, top: Strided) -> Value:
        return Value(self.block, compose((top,), self.layout[1:]))


def broadcast_shape(*shapes: Sequence[int]) -> Shape:
    """The shape that tensors broadcast to."""
    result = []
    for lengths in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        distinct = set(lengths) - {1}
        require(len(distinct) <= 1, f"shapes {[list(s) for s in shapes]} do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))
