"""WGSL for the pointwise nodes of a dispatch, which run inside its loads or its stores."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterator

from wgtorch.ops.core.graph import Node, Operand, Pointwise
from wgtorch.ops.core.layout import Shape
from wgtorch.ops.core.value import Value
from wgtorch.runtime.compiler import templates
from wgtorch.runtime.compiler.accessors import coordinates, four_loads, function, unsplit
from wgtorch.runtime.compiler.fusion import Group
from wgtorch.runtime.compiler.shader_reuse import Blanks


def type_of(operand: Operand) -> str:
    is_float = operand.is_float if isinstance(operand, Value) else isinstance(operand, float)
    return "f32" if is_float else "i32"


class Formula:
    """The steps of a group. Its `results`, and the `operands` that it loads, have names."""

    def __init__(self, group: Group, prefix: str, blanks: Blanks | None) -> None:
        self.results = {node.result: f"{prefix}result{n}" for n, node in enumerate(group.nodes)}
        self._steps, self._stored = group.steps, [b for b in group.stored if b in self.results]
        reads = (value for step in self._steps for value in step.reads)
        outside = dict.fromkeys(value for value in reads if value.block not in self.results)
        self._literals = {
            (step, place): templates.literal(blanks.operand(each) if blanks else each)
            for step in self._steps
            for place, each in enumerate(step.operands)
            if not isinstance(each, Value)
        }
        self.operands = {value: f"{prefix}operand{n}" for n, value in enumerate(outside)}

    def functions(self, fault_code: Callable[[Node], int]) -> dict[str, str]:
        """One for each step."""
        named = {f"compute_{self.results[step.result]}": step for step in self._steps}
        return {name: _function(name, step, fault_code) for name, step in named.items()}

    def writes(self, rank: int, width: int) -> list[str]:
        """The steps for one element, or four, then the writes."""
        indices, four = coordinates(rank), "4" if width == 4 else ""
        names = (self.results[block] for block in self._stored)
        written = [f"write{four}_{name}({', '.join([*indices, name])});" for name in names]
        return self._statements(rank, four) + written

    def loaders(self, name: str, shape: Shape) -> dict[str, str]:
        """`load_<name>` and `load4_<name>`, which compute the group's one stored result."""
        (block,), rank = self._stored, len(shape)
        element, answer = type_of(block.whole), f"return {self.results[block]};"
        one, many = ([*self._statements(rank, four), answer] for four in ("", "4"))
        if shape[-1] % 4:
            many = four_loads(name, f"vec4<{element}>", shape)
        single = {f"load_{name}": function(f"load_{name}", rank, one, element)}
        return single | unsplit(name, rank, many, f"vec4<{element}>")

    def _statements(self, rank: int, four: str) -> list[str]:
        indices = ", ".join(coordinates(rank))
        lines = [f"let {name} = load{four}_{name}({indices});" for name in self.operands.values()]

        def arguments(step: Pointwise, lane: str) -> Iterator[str]:
            for place, operand in enumerate(step.operands):
                if isinstance(operand, Value):
                    yield (self.results.get(operand.block) or self.operands[operand]) + lane
                else:
                    yield self._literals[step, place]

        for step in self._steps:
            name = self.results[step.result]
            calls = [
                f"compute_{name}({', '.join(arguments(step, lane))})"
                for lane in ((".x", ".y", ".z", ".w") if four else ("",))
            ]
            lines.append(f"let {name} = {'vec4' if four else ''}({', '.join(calls)});")
        return lines


def _function(name: str, step: Pointwise, fault_code: Callable[[Node], int]) -> str:
    pairs = zip(string.ascii_lowercase, step.operands, strict=False)
    parameters = ", ".join(f"{letter}: {type_of(operand)}" for letter, operand in pairs)
    body = f"  return {step.expression};"
    if step.fault:
        body = (
            f"  let outer = fault_code;\n  fault_code = {fault_code(step)}u;\n"
            f"  let result = {step.expression};\n  fault_code = outer;\n  return result;"
        )
    return f"fn {name}({parameters}) -> {type_of(step.result.whole)} {{\n{body}\n}}"
