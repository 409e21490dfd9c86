"""The graph of kernels that operators lower to.

An operator is a function from `Value`s to `Value`s that adds nodes here. It never sees buffers,
storage dtypes or fusion: the runtime settles those once the whole graph is known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.calibration import Calibration
from wgtorch.ops.core.constants import Constants, contents, stored
from wgtorch.ops.core.layout import Strided
from wgtorch.ops.core.pieces import Pieces, cut
from wgtorch.ops.core.sizes import (
    Point,
    Size,
    ceil_div,
    exact_quotient,
    example,
    largest,
    maximum,
    minimum,
    smallest,
    value_at,
    varies,
)
from wgtorch.ops.core.target import Fragment, Target
from wgtorch.ops.core.value import Block, Source, Value, broadcast_shape, working_dtype

Number = bool | int | float
Operand = Value | Number
_DIGIT = 2**26
"""A size past 32 bits reaches a shader as two digits of this base."""


@dataclass(frozen=True)
class Kernel:
    """One way to compute a node: a WGSL template, and how many workgroups run it.

    `template` is the name of a file in `kernels/`, or WGSL text. It defines
    `fn kernel(group: i32, lane: i32)`. Jinja sees all `constants`; those in capitals are also
    WGSL constants, or uniforms if they are sizes that vary. `trips` bounds the loop trips of
    one invocation.
    """

    name: str
    template: str
    groups: int
    threads: int
    constants: Mapping[str, Any] = field(default_factory=dict)
    trips: int = 0


Candidates = Sequence[Kernel] | Callable[[], Sequence[Kernel]]
"""The first is the default. A function puts off ranking them until a program is compiled."""


@dataclass(eq=False)
class Launch:
    """A kernel that fills `result`.

    `rereads` names the inputs that may be computed as they are loaded, and says about how often
    the kernel loads each of their elements. With `loads_once`, its text loads each in one place.
    `updated` has, by name, what some of the inputs become, in the same memory.
    """

    family: str
    candidates: Candidates
    inputs: Mapping[str, Value]
    result: Block
    call: int
    flops: int = 0
    fault: str | None = None
    rereads: Mapping[str, int] = field(default_factory=dict)
    loads_once: bool = False
    updated: Mapping[str, Value] = field(default_factory=dict)

    @property
    def reads(self) -> list[Value]:
        return list(self.inputs.values())

    @property
    def results(self) -> list[Block]:
        return [self.result, *(value.block for value in self.updated.values())]


@dataclass(eq=False)
class Pointwise:
    """A WGSL expression of `a`, `b`, `c`..., applied to operands of the result's shape."""

    name: str
    expression: str
    operands: Sequence[Operand]
    result: Block
    call: int
    fault: str | None = None

    @property
    def reads(self) -> list[Value]:
        return [operand for operand in self.operands if isinstance(operand, Value)]

    @property
    def results(self) -> list[Block]:
        return [self.result]


Node = Launch | Pointwise


def each(name: str, template: str, shape: Sequence[int], trips: int, **constants: Any) -> Kernel:
    """A kernel with one invocation for each result element, or each run of four.

    The template defines `element(i0, i1, ...)`, or `element4` when `vector=True` is among the
    constants. `element4` gets a last index that is a multiple of four, and may run over the edge.
    """
    width = 4 if constants.get("vector") else 1
    count = math.prod(shape[:-1]) * ceil_div(shape[-1], width) if shape else 1
    threads = 64 if example(count) < 2**15 else 256
    constants = {"body": template, "domain": tuple(shape), "vector": False, **constants}
    return Kernel(name, "each.wgsl", ceil_div(count, threads), threads, constants, trips)


class Graph:
    """What an operator's function adds its work to, with `pointwise` or `launch`.

    The compiler makes it, and passes it as that function's first argument. It collects nodes in
    execution order.
    """

    def __init__(self, target: Target, *, fuse: bool = True) -> None:
        self.target = target
        self.fuse = fuse
        """Whether calls may be lowered together. It is off only for diagnosis."""
        self.constants = Constants(target.binding_bytes)
        self.nodes: list[Node] = []
        self.call = -1
        """The position in the chain of the call being lowered."""
        self.in_half = False
        """Whether the program declares all the floats that this call reads as float16."""
        self.result_dtype: str | None = None
        """The dtype that the program declares for this call's first result: what casts cast to."""
        self.fragment: Fragment | None = None
        """The target's, if the program declares all of this call's floats as float16."""
        self.calibration: Calibration | None = None
        """This call's, on the same condition, and if the target has shader-f16."""
        self.has_sizes = False
        """Whether the program's sizes vary, even if those being lowered do not."""
        self.has_state = False
        self.expected: Point = {}
        """The sizes that candidates are being ranked for."""
        self.overwritable: dict[Block, list[Block]] = {}
        """The newest version of each state that may change in place, with all its versions."""
        self.origins: dict[Block, object] = {}
        """What each result is, for a later kernel that would rather compute it than read it.

        That is its node, unless its operator has left a better description.
        """

    def typical(self, length: int) -> int:
        """A number to rank candidates by. Each of them must still be right at every size."""
        return max(int(value_at(length, self.expected)), 1) if varies(length) else length

    def origin(self, value: Value) -> object:
        """That of the result that this is all of, in its own order."""
        return self.origins.get(value.block) if self.fuse and value.is_whole else None

    def may_change(self, value: Value) -> bool:
        """Whether it is of a state that is written in place, and so must not be read any later."""
        return any(value.block in versions for versions in self.overwritable.values())

    def input(self, shape: Sequence[int], dtype: str) -> Value:
        return Block(tuple(shape), working_dtype(dtype)).whole

    def constant(self, array: NDArray[Any]) -> Value:
        """A value that holds this array, which is uploaded once with the weights."""
        return stored(Source(lambda: array), array.shape, array.dtype.name)

    def contents(self, value: Value) -> NDArray[Any]:
        """The elements of a constant."""
        return contents(value)

    def derive(
        self, source: Value, shape: Sequence[int], rule: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> Value:
        """A constant computed from another. The Plan holds its elements, so it should be small."""
        dtype = "float16" if source.block.half else source.dtype
        return stored(Source(lambda: rule(contents(source))), shape, dtype)

    def full(self, shape: Sequence[int], number: Number, dtype: str) -> Value:
        """A tensor of one repeated number, which takes the memory of one element."""
        if isinstance(number, Size):
            expression = "f32(a)" if working_dtype(dtype) == "float32" else "a"
            parts: list[int] = [number]
            if working_dtype(dtype) == "float32" and not _fits_a_uniform(number):
                high = (number + _DIGIT // 2) // _DIGIT
                # The bounds cut nothing: they show that the rest fits, where sizes are many.
                parts = [maximum(minimum(number - high * _DIGIT, _DIGIT), -_DIGIT), high]
                expression = f"f32(a) + f32(b) * {_DIGIT}.0"
            return self.pointwise("size", expression, parts, dtype).expand(shape)
        with np.errstate(over="ignore"):
            element = np.array(number).astype(working_dtype(dtype))
        return self.constant(element).expand(shape)

    def launch(
        self,
        family: str,
        candidates: Candidates,
        inputs: Mapping[str, Value],
        shape: Sequence[int],
        dtype: str = "float32",
        *,
        flops: int = 0,
        fault: str | None = None,
        rereads: Mapping[str, int] | None = None,
    ) -> Value:
        """Run a kernel that reads `load_<input>(...)` and calls `store(..., value)`.

        It stores each result element exactly once, so pointwise readers can run inside `store`.
        A kernel that calls `fault()` makes the run raise the `fault` message.
        """
        result = Block(tuple(shape), working_dtype(dtype))
        for length in (n for value in inputs.values() for n in value.shape if varies(n)):
            empty_together = smallest(length) > 0 or exact_quotient(result.size, length) is not None
            require(empty_together, f"its input is empty where {length} is 0: narrow the range")
        self._add(
            Launch(family, candidates, inputs, result, self.call, flops, fault, rereads or {})
        )
        return result.whole

    def launch_with_state(
        self,
        family: str,
        candidates: Candidates,
        inputs: Mapping[str, Value],
        state: Value | Mapping[str, Value],
        shape: Sequence[int],
        **options: Any,
    ) -> list[Value]:
        """`launch` a kernel that also changes some of `state`, and give its result and that state.

        The kernel calls `load4_state` and `update4_state`, or those of each name if there are
        several. An invocation may update only what no other reads. A program's state changes in
        place where it can, and otherwise a copy does. A generator's is resized along its first
        axis after it is compiled, so the kernel asks `leading_state()` for that length.
        """
        states = {
            name: each if each.is_whole and each.block in self.overwritable else self.copy(each)
            for name, each in ({"state": state} if isinstance(state, Value) else state).items()
        }
        loads_once = options.pop("loads_once", False)
        result = self.launch(family, candidates, {**inputs, **states}, shape, **options)
        launch, updated = self.nodes[-1], {}
        assert isinstance(launch, Launch)
        for name, older in states.items():
            updated[name] = Block(older.shape, older.dtype, home=older.located()).whole
            if older.block in self.overwritable:
                self._succeed(older.block, updated[name].block)
        launch.loads_once, launch.updated = loads_once, updated
        return [result, *updated.values()]

    def pointwise(
        self,
        name: str,
        expression: str,
        operands: Sequence[Operand],
        dtype: str = "float32",
        *,
        fault: str | None = None,
    ) -> Value:
        """Apply an expression to broadcast operands: f32 for floats, and i32 for all others.

        The work is done in the memory order of the newest operand. That keeps channels-last
        tensors channels-last, and lets the node join that operand's kernel through any view.
        """
        shape = broadcast_shape(*(o.shape for o in operands if isinstance(o, Value)))
        spread = [self._spread(operand, shape) for operand in operands]
        values = [o for o in spread if isinstance(o, Value) and o.block.recipe is None]
        leads = [value for value in values if value.is_rearrangement and value.size]
        if leads:
            lead = max(leads, key=lambda value: value.block.serial)
        else:
            order = max(values, key=_distinct_elements).order if values else range(len(shape))
            lead = Block(tuple(shape[axis] for axis in order), dtype).whole.unpermute(order)

        def aligned(value: Value) -> Value:
            if value.layout == lead.layout and value.block.size == value.size:
                return value.block.whole.reshape(lead.block.shape)
            return lead.align(value)

        result = Block(lead.block.shape, working_dtype(dtype))
        inputs = [aligned(o) if isinstance(o, Value) else o for o in spread]
        node = Pointwise(name, expression, inputs, result, self.call, fault)
        pieces = self.origin(lead.block.whole)
        if not (isinstance(pieces, Pieces) and self._add_in_pieces(node, pieces)):
            self._add(node)
        return Value(result, lead.layout)

    def piece_together(self, whole: Block, pieces: Pieces) -> None:
        """`assemble` a matrix, so that pointwise work on it can still join each piece's kernel."""
        self.assemble(whole, [(v, cut(whole.whole, at)) for at, v in pieces.values.items()])
        self.origins[whole] = pieces

    def _add_in_pieces(self, node: Pointwise, pieces: Pieces) -> bool:
        found = {v: parts for v in node.reads if (parts := pieces.of(v, self.origin(v)))}
        if not all(value in found for value in node.reads):
            return False
        made = {}
        for at, value in pieces.values.items():
            operands = [found[o][at] if isinstance(o, Value) else o for o in node.operands]
            made[at] = Block(value.shape, node.result.dtype).whole
            self._add(replace(node, operands=operands, result=made[at].block))
        self.piece_together(node.result, replace(pieces, values=made))
        return True

    def copy(self, value: Value) -> Value:
        """The same elements in a new block, in row-major order."""
        result = Block(value.shape, value.dtype)
        *others, last = value.layout[0].shape or (1,)
        fastest = value.order[-1] if value.rank else 0
        wide = fastest < len(others) and min(example(others[fastest]), example(last)) >= 16
        if wide and not self.target.software:
            return self._transpose(value, fastest)
        self._add(Pointwise("copy", "a", [value], result, self.call))
        return result.whole

    def assemble(self, whole: Block, pieces: Sequence[tuple[Value, Value]]) -> None:
        """Fill a block from (source, destination) pairs whose destinations tile it.

        The copies made here mostly vanish: the runtime has each source's kernel write in place.
        """
        for source, destination in pieces:
            if source.size == 0:
                continue
            if source.is_rearrangement and not source.is_constant:
                aligned = source.align(destination)
                if example(source.size) < 2**16 or _runs_along_last_axis(aligned):
                    source, destination = source.block.whole, aligned
            order = destination.order
            if not source.is_whole or source.shape != source.block.shape:
                source, destination = source.permute(order), destination.permute(order)
            part = self.copy(source).block
            part.home = destination.reshape(part.shape)
            whole.parts.append(part)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        """Join values of one dtype whose shapes differ only along `axis`."""
        first = max(values, key=lambda value: (value.block.recipe is None, largest(value.size)))
        axis = first.axis(axis)
        shape = list(first.shape)
        for value in values:
            shape[axis] = value.shape[axis] if value.rank == first.rank > 0 else -1
            problem = f"cannot join {list(value.shape)} to {list(first.shape)} along {axis}"
            require(list(value.shape) == shape, problem)
        shape[axis] = sum(value.shape[axis] for value in values)
        values = _join_neighbours([value for value in values if value.size], axis)
        if len(values) == 1:
            return values[0]
        whole = Block(tuple(shape[a] for a in first.order), first.dtype)
        result, pieces, start = whole.whole.unpermute(first.order), [], 0
        for value in values:
            pieces.append((value, result.narrow(axis, start, value.shape[axis])))
            start += value.shape[axis]
        self.assemble(whole, pieces)
        return result

    def splice(self, x: Value, part: Value, axis: int, start: int) -> Value:
        """`x` with `part` in place of a run along an axis. In a state, only `part` is written."""
        count = part.shape[axis]
        if not (x.is_whole and x.block in self.overwritable and part.size):
            rest = x.narrow(axis, start + count, x.shape[axis] - start - count)
            return self.concatenate([x.narrow(axis, 0, start), part, rest], axis)
        newer = Block(x.shape, x.dtype, home=x.located(), parts=[x.block] * bool(x.block.parts))
        self.assemble(newer, [(part, newer.whole.narrow(axis, start, count))])
        self._succeed(x.block, newer)
        return newer.whole

    def _succeed(self, older: Block, newer: Block) -> None:
        self.overwritable[newer] = versions = self.overwritable.pop(older)
        versions.append(newer)

    def _transpose(self, value: Value, fastest: int) -> Value:
        shape = value.shape
        before, between = math.prod(shape[:fastest]), math.prod(shape[fastest + 1 : -1])
        folded = (before, shape[fastest], between, shape[-1])
        tiles = before * between * ceil_div(folded[1], 32) * ceil_div(folded[3], 32)
        sizes = {"ROWS": folded[1], "BETWEEN": between, "COLUMNS": folded[3]}
        kernel = Kernel("tiled", "transpose.wgsl", tiles, 256, sizes, 10)
        inputs = {"x": value.reshape(folded)}
        return self.launch("transpose", [kernel], inputs, folded, value.dtype).reshape(shape)

    def _spread(self, operand: Operand, shape: Sequence[int]) -> Operand:
        if isinstance(operand, Size) and not _fits_a_uniform(operand):
            raise WgtorchError(f"the integer {operand} can leave 32 bits: narrow the range")
        if not isinstance(operand, Value):
            return operand
        if operand.block.recipe is not None and operand.block.size == 1:
            number = self.contents(operand.block.whole).item()
            return float(number) if operand.is_float else int(number)
        return operand.expand(shape)

    def _add(self, node: Node) -> None:
        if node.result.size:
            self.nodes.append(node)
            self.origins[node.result] = node


def _fits_a_uniform(size: int) -> bool:
    return smallest(size) >= -(2**31) and largest(size) < 2**31


def _distinct_elements(value: Value) -> int:
    top = value.layout[0]
    return math.prod(largest(n) for n, step in zip(top.shape, top.strides, strict=True) if step)


def _runs_along_last_axis(value: Value) -> bool:
    return len(value.layout) == 1 and value.layout[0].collapsed().strides[-1:] == (1,)


def _join_neighbours(values: Sequence[Value], axis: int) -> list[Value]:
    """Rejoin pieces of one block that already lie side by side, as after a split."""
    joined: list[Value] = []
    for value in values:
        if joined and joined[-1].block is value.block and joined[-1].layout[1:] == value.layout[1:]:
            left, right = joined[-1].layout[0], value.layout[0]
            adjacent = right.offset == left.offset + left.shape[axis] * left.strides[axis]
            if adjacent and left.strides == right.strides:
                shape = list(left.shape)
                shape[axis] += right.shape[axis]
                top = Strided(tuple(shape), left.strides, left.offset)
                joined[-1] = Value(value.block, (top, *value.layout[1:]))
                continue
        joined.append(value)
    return joined
