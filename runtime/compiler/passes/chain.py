"""What a pass is, and how it looks back along a program's chain."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.layout import Layout, Strided, compose
from wgtorch.ops.core.registry import find
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.value import Block, Value
from wgtorch.program.model import Call, Program, Scalar, Tensor


@dataclass(frozen=True)
class Traced:
    """A tensor as a view of the program's value `index`, which `call` made, if any did."""

    index: int
    call: Call | None
    view: Value

    def made_by(self, *names: str) -> Call | None:
        return self.call if self.call and self.call.name in names else None


class Chain:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.makers = {index: call for call in program.chain for index in program.writes(call)}
        self.readers: dict[int, list[Call]] = defaultdict(list)
        for call in program.chain:
            for index in dict.fromkeys(program.reads(call)):
                self.readers[index].append(call)
        self.shared: dict[Call, Any] = {}
        """What the offer for one call has lowered, and those for later calls need too."""

    def trace(self, index: int, layout: Layout | None = None) -> Traced:
        """Follow a tensor, or a view of it, back through the calls that only rearrange it."""
        layout = layout or (Strided.dense(self.program.tensor(index).shape),)
        while (call := self.makers.get(index)) and (inner := self._layout(call, index)):
            index, layout = call.args[0], compose(layout, inner)
        tensor = self.program.tensor(index)
        return Traced(index, call, Value(Block(tensor.shape, tensor.dtype), layout))

    def maker(self, index: int, *names: str) -> Call | None:
        """The call that makes a value, if it is one of these."""
        call = self.makers.get(index)
        return call if call and call.name in names else None

    def options(self, call: Call) -> list[Any]:
        """A call's arguments with their defaults, each tensor as its entry."""
        entries = {index: self.program.values[index] for index in self.program.reads(call)}
        return find(call.name).taken(self.program.arguments(call, entries))

    def number(self, index: int) -> float | None:
        """A number, or the one element of a constant."""
        entry = self.program.values[index]
        if isinstance(entry, Scalar) and isinstance(entry.value, int | float):
            return float(entry.value)
        data = (
            self.program.tensor(self.trace(index).index).data if isinstance(entry, Tensor) else None
        )
        return float(data.item()) if data is not None and data.size == 1 else None

    def _layout(self, call: Call, index: int) -> Layout | None:
        """Where a result's elements lie in the first argument, if the call computes nothing."""
        program, operator = self.program, find(call.name)
        if not operator.traits.moves or program.reads(call) != call.args[:1]:
            return None
        graph, source = Graph(self.target), program.tensor(call.args[0])
        graph.result_dtype = program.tensor(index).dtype
        x = graph.input(source.shape, source.dtype)
        made = operator.lower(graph, program.arguments(call, {call.args[0]: x}))
        result = made if isinstance(made, Value) else made[program.writes(call).index(index)]
        return result.layout if result.block is x.block else None


Offer = Callable[[Graph, Mapping[int, Value]], Value]
"""Lowers a call, given the values of the program that come before it."""
Pass = Callable[[Chain, Call], Offer | None]
