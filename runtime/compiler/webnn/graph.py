"""A graph of `MLGraphBuilder` calls, and the table of the functions that add to it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.sizes import largest, smallest, varies

FLOAT, INT, BOOL = "float32", "int32", "uint8"
"""What a tensor is computed in, as the kernels do. Only weights are stored in anything else."""
_TESTS = ("equal", "notEqual", "greater", "lesser", "logical", "is")
_Function = TypeVar("_Function", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}
"""By operator. Each takes the `Site`, and then the arguments that the operator's function does."""


def lowers(names: str) -> Callable[[_Function], _Function]:
    """`aten.` before a name, and `.default` after it, may be left off."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            spaced = name.startswith(("wgtorch.", "et_vk.", "dim_order_ops."))
            full = name if spaced else f"aten.{name}"
            LOWERINGS[full if full.count(".") == 2 else f"{full}.default"] = function
        return function

    return register


def working(dtype: str) -> str:
    return FLOAT if dtype.startswith("float") else BOOL if dtype == "bool" else INT


@dataclass
class Site:
    """A call: its first result's shape and declared dtype, and which of its results are read."""

    shape: tuple[int, ...]
    declared: str
    read: list[bool]
    faults: list[tuple[str, Node]] = field(default_factory=list)

    @property
    def dtype(self) -> str:
        return working(self.declared)

    def fault(self, where: Node, message: str) -> None:
        """Make a run fail if any element is true."""
        self.faults.append((message, where.to(FLOAT).reduce("Max").reshape([1])))


@dataclass(frozen=True, eq=False)
class Node:
    """The result of `builder[op](*args)`. A constant has `data`."""

    op: str
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: str
    data: NDArray[Any] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def sized(self, dim: int, length: int) -> list[int]:
        """The shape, with another length on one axis."""
        return [length if axis == self.axis(dim) else n for axis, n in enumerate(self.shape)]

    def then(self, op: str, *args: Any, shape: Sequence[int] | None = None) -> Node:
        return call(op, [self, *args], self.shape if shape is None else shape, self.dtype)

    def to(self, dtype: str) -> Node:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return each("notEqual", self, 0)
        if self.op == "transpose":
            source: Node = self.args[0]
            return source.to(dtype).permute(self.args[1]["permutation"])
        return call("cast", [self, dtype], self.shape, dtype)

    def reshape(self, shape: Sequence[int]) -> Node:
        if tuple(shape) == self.shape:
            return self
        if self.data is not None:
            return constant(self.data.reshape(shape))
        source: Node = self.args[0] if self.op == "reshape" else self
        return source.then("reshape", list(shape), shape=shape)

    def padded_to(self, rank: int) -> Node:
        return self.reshape([1] * (rank - self.rank) + list(self.shape))

    def permute(self, order: Sequence[int]) -> Node:
        order = [self.axis(axis) for axis in order]
        if order == sorted(order):
            return self
        if self.data is not None:
            return constant(self.data.transpose(order))
        if self.op == "transpose":
            source: Node = self.args[0]
            return source.permute([self.args[1]["permutation"][axis] for axis in order])
        return self.then("transpose", {"permutation": order}, shape=[self.shape[a] for a in order])

    def swap(self, first: int, second: int) -> Node:
        pair = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute([pair.get(axis, axis) for axis in range(self.rank)])

    def expand(self, shape: Sequence[int]) -> Node:
        return self if tuple(shape) == self.shape else self.then("expand", list(shape), shape=shape)

    def narrow(self, dim: int, start: int, count: int, step: int = 1) -> Node:
        axis = self.axis(dim)
        if count == self.shape[axis]:
            return self
        starts, strides = [0] * self.rank, [1] * self.rank
        starts[axis], strides[axis] = start, step
        spans = self.sized(axis, (count - 1) * step + 1)
        options = {"strides": strides}
        return self.then("slice", starts, spans, options, shape=self.sized(axis, count))

    def take(self, dim: int, indices: Node) -> Node:
        axis = self.axis(dim)
        shape = [*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :]]
        return self.then("gather", indices, {"axis": axis}, shape=shape)

    def reduce(self, kind: str, dims: Sequence[int] | None = None) -> Node:
        """It keeps the axes. With none named, it reduces all."""
        if not self.rank:
            return self
        axes = sorted({self.axis(dim) for dim in dims or range(self.rank)})
        if self.op == "transpose":
            source: Node = self.args[0]
            order = self.args[1]["permutation"]
            return source.reduce(kind, [order[axis] for axis in axes]).permute(order)
        shape = [1 if axis in axes else n for axis, n in enumerate(self.shape)]
        return self.then(f"reduce{kind}", {"axes": axes, "keepDimensions": True}, shape=shape)

    def __add__(self, other: Node | float) -> Node:
        return each("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return each("sub", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return self if other == 1 else each("mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return each("div", self, other)

    def __neg__(self) -> Node:
        return each("neg", self)

    def __lt__(self, other: Node | float) -> Node:
        return each("lesser", self, other)

    def __gt__(self, other: Node | float) -> Node:
        return each("greater", self, other)

    def __and__(self, other: Node) -> Node:
        return each("logicalAnd", self, other)

    def __or__(self, other: Node) -> Node:
        return each("logicalOr", self, other)

    def __invert__(self) -> Node:
        return each("logicalNot", self)


def nodes_in(argument: Any) -> Iterator[Node]:
    if isinstance(argument, Node):
        yield argument
    elif isinstance(argument, list | tuple | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from nodes_in(item)


def require_elements(node: Node) -> None:
    require(all(smallest(length) > 0 for length in node.shape), "WebNN has no empty tensors")


def call(op: str, args: Sequence[Any], shape: Sequence[int], dtype: str) -> Node:
    for node in nodes_in(args):
        require_elements(node)
    return Node(op, tuple(args), tuple(shape), dtype)


def constant(data: NDArray[Any]) -> Node:
    """Float16 stays so in the bundle, and is widened at load."""
    return Node(
        "constant", (), data.shape, FLOAT if data.dtype.kind == "f" else data.dtype.name, data
    )


def lift(operand: Node | float, dtype: str) -> Node:
    """A tensor or a number, as a tensor of this type."""
    if isinstance(operand, Node):
        return operand.to(dtype)
    if dtype != FLOAT and not varies(operand):
        require(-(2**31) <= operand < 2**31, f"the integer {operand} does not fit in 32 bits")
        operand = int(bool(operand) if dtype == BOOL else operand)
    return Node("scalar", (operand,), (), dtype)


def iota(length: int) -> Node:
    return constant(np.arange(largest(length), dtype=INT)).narrow(0, 0, length)


def common(*operands: Node | float) -> str:
    """The type in which tensors and numbers are compared or combined."""
    kinds = [x.dtype if isinstance(x, Node) else type(x) for x in operands]
    return FLOAT if FLOAT in kinds or float in kinds else INT


def broadcast(*shapes: Sequence[int]) -> list[int]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [next((n for n in column if n != 1), 1) for column in columns][::-1]


def each(op: str, *operands: Node | float, **options: Any) -> Node:
    """An element-wise call. It works beneath a transpose, so that images stay channels-last."""
    dtype = next(x.dtype for x in operands[op == "where" :] if isinstance(x, Node))
    nodes = [x if isinstance(x, Node) else lift(x, dtype) for x in operands]
    shape = broadcast(*(node.shape for node in nodes))
    for node in nodes:
        if node.op == "transpose" and list(node.shape) == shape and node.rank == 4:
            order = node.args[1]["permutation"]
            back = [order.index(axis) for axis in range(4)]
            under = [x.padded_to(4).permute(back) if x.rank else x for x in nodes]
            return _elementwise(op, under, dtype, options).permute(order)
    return _elementwise(op, nodes, dtype, options)


def _elementwise(op: str, nodes: list[Node], dtype: str, options: dict[str, Any]) -> Node:
    shape = broadcast(*(node.shape for node in nodes))
    return call(op, [*nodes, options], shape, BOOL if op.startswith(_TESTS) else dtype)


def where(condition: Node, chosen: Node | float, other: Node | float) -> Node:
    dtype = common(chosen, other)
    return each("where", condition, lift(chosen, dtype), lift(other, dtype))


def concat(nodes: Sequence[Node], dim: int) -> Node:
    first = nodes[0]
    if len(nodes) == 1:
        return first
    if first.op == "transpose" and first.rank == 4:
        order = first.args[1]["permutation"]
        under = [node.permute([order.index(axis) for axis in range(4)]) for node in nodes]
        return concat(under, order[dim]).permute(order)
    shape = first.sized(dim, sum(node.shape[dim] for node in nodes))
    return call("concat", [list(nodes), first.axis(dim)], shape, first.dtype)
