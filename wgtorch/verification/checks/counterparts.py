"""Pairs a program's calls with the nodes of a module's graph, and says how the two differ.

torch numbers nodes by operator, as `relu`, `relu_1`. So one layer that is changed, added or removed
renames every later node of its kind, and the names that a program recorded no longer pair them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from wgtorch.errors import WgtorchError
from wgtorch.exporter.fx.evaluation import evaluate, working_copy
from wgtorch.exporter.fx.internals import OpOverload
from wgtorch.exporter.fx.provenance import module_path, place_of
from wgtorch.exporter.lower.lowering import lower
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.program.messages import first_few
from wgtorch.program.model import Program
from wgtorch.program.origin import Origin
from wgtorch.program.passes import merge_duplicates, remove_dead_code
from wgtorch.reference.distance import HALF_NORMAL, HALF_UNIT
from wgtorch.reference.flow import Array
from wgtorch.verification.rows import Layer

_NAMED = 4


class _Step(NamedTuple):
    node: str
    module: str | None
    """None for a node that was fused into an earlier one, whose module the call goes by."""

    @property
    def operator(self) -> str:
        return re.sub(r"_\d+$", "", self.node)


class Counterparts:
    def __init__(self, program: Program, captured: Capture) -> None:
        self._captured, self._ours = captured, _steps(program)
        self._nodes = {node.name: node for node in captured.graph.nodes}
        self._in_step = Origin.of(program).graph in (None, captured.digest) and all(
            step.node in self._nodes and _same_module(step.module, self._nodes[step.node])
            for step in self._ours
        )

    @property
    def are_many(self) -> bool:
        """Whether the graph is much like the program's, and not another exporter's."""
        return self._in_step or 2 * len(self._pairs[0]) >= len(self._ours)

    def of(self, names: Sequence[str]) -> list[Node]:
        """The module's nodes for those that a call recorded, where it has them."""
        found = names if self._in_step else [self._pairs[0].get(name, "") for name in names]
        return [self._nodes[name] for name in found if name]

    def lacking(self, names: Sequence[str]) -> list[Node]:
        """The module's steps that the program lacks, just before these or in their place."""
        found = (node for name in names for node in self._pairs[1].get(name, ()))
        return [self._nodes[name] for name in dict.fromkeys(found)]

    def changed_constants(self, names: Sequence[str], held: Sequence[Array]) -> list[Node]:
        """What the module makes these nodes' constants of, where the program's are not the same."""
        operands = (each for node in self.of(names) for each in node.all_input_nodes)
        values = {node: self._value(node) for node in operands if node in self._folded}
        theirs = {n: working_copy(v).numpy() for n, v in values.items() if torch.is_tensor(v)}
        if all(any(_equal(ours, each) for each in theirs.values()) for ours in held):
            return []
        changed = (n for n, each in theirs.items() if not any(_equal(ours, each) for ours in held))
        return list(dict.fromkeys(root for node in changed for root in self._roots(node)))

    def describe(self, nodes: Sequence[Node]) -> str:
        return first_few(list(dict.fromkeys(map(self._name, nodes))), _NAMED)

    def _name(self, node: Node) -> str:
        if node.op == "placeholder":
            traced = self._captured.traced
            specs = traced.program.graph_signature.input_specs if traced else ()
            paths = (module_path(str(spec.target)) for spec in specs if spec.arg.name == node.name)
            return f"'{next(paths, node.name)}'"
        layer = layer_of(node)
        where = f" in {layer.path} ({layer.kind})" if layer and layer.path else ""
        return _Step(node.name, None).operator + where

    @cached_property
    def _pairs(self) -> tuple[dict[str, str], dict[str, list[str]]]:
        """By the program's node: its counterpart, and the module's unpaired nodes beside it."""
        try:  # Lowered, the graph has lost the same folded, idle and repeated nodes.
            theirs = _steps(merge_duplicates(remove_dead_code(lower(self._captured))))
        except WgtorchError:
            calls = (n for n in self._nodes.values() if isinstance(n.target, OpOverload))
            theirs = [_Step(n.name, place_of(n).module) for n in calls if n not in self._folded]
        ours = self._ours
        keys = (lambda step: (step.operator, step.module)), (lambda step: step.operator)
        pairs = list(_aligned(ours, theirs, range(len(ours)), range(len(theirs)), keys))
        lacking = {}
        for (i, j), (next_i, next_j) in pairwise([(-1, -1), *pairs, (len(ours), len(theirs))]):
            for step in ours[i + 1 : next_i] or ours[next_i : next_i + 1] or ours[-1:]:
                lacking[step.node] = [each.node for each in theirs[j + 1 : next_j]]
        return {ours[i].node: theirs[j].node for i, j in pairs}, lacking

    @cached_property
    def _folded(self) -> set[Node]:
        """The nodes that depend on no input and no state."""
        found = set(self._captured.constants)
        for node in self._nodes.values():
            if node.op == "call_function" and found.issuperset(node.all_input_nodes):
                found.add(node)
        return found

    def _ancestry(self, node: Node) -> list[Node]:
        """It and all that it is computed from, in the graph's order."""
        found = {node}
        for each in reversed(self._nodes.values()):
            found.update(each.all_input_nodes if each in found else ())
        return [each for each in self._nodes.values() if each in found]

    def _value(self, node: Node) -> Any:
        values = dict(self._captured.constants)
        for each in self._ancestry(node):
            if each not in values:
                values[each] = evaluate(each, values.__getitem__)
        return values[node]

    def _roots(self, node: Node) -> list[Node]:
        """Its float parameters and buffers, or else any, or else the code that computes it."""
        stored = [each for each in self._ancestry(node) if each.op == "placeholder"]
        tensors = {each: torch.as_tensor(self._captured.constants[each]) for each in stored}
        return [each for each in stored if tensors[each].is_floating_point()] or stored or [node]


def layer_of(node: Node) -> Layer | None:
    if not (stack := node.meta.get("nn_module_stack")):
        return None
    path, kind = list(stack.values())[-1]
    return Layer(module_path(path), getattr(kind, "__name__", kind).rpartition(".")[2])


def _steps(program: Program) -> list[_Step]:
    sources = (call.source for call in program.chain if call.source)
    steps = (
        _Step(node, None if at else source.module)
        for source in sources
        for at, node in enumerate(source.nodes)
    )
    return list({step.node: step for step in steps}.values())


def _same_module(path: str | None, node: Node) -> bool:
    """One of them may be inside a wrapper."""
    short, long = sorted((path or "", place_of(node).module), key=len)
    return not short or f".{long}".endswith(f".{short}")


def _aligned(
    ours: Sequence[_Step],
    theirs: Sequence[_Step],
    left: range,
    right: range,
    keys: Sequence[Callable[[_Step], Hashable]],
) -> Iterator[tuple[int, int]]:
    """Pairs of positions, in order. What one key leaves unpaired is tried with the next."""
    if not (keys and left and right):
        return
    a, b = [keys[0](ours[i]) for i in left], [keys[0](theirs[j]) for j in right]
    # Layers repeat, so the longest match may be a whole layer out. The two ends cannot be.
    head = _shared_start(a, b)
    tail = _shared_start(a[head:][::-1], b[head:][::-1])
    middle = slice(head, -tail or None)
    yield from zip(left[:head], right, strict=False)
    for tag, i, end_i, j, end_j in SequenceMatcher(None, a[middle], b[middle], False).get_opcodes():
        parts = left[middle][i:end_i], right[middle][j:end_j]
        same = tag == "equal"
        yield from zip(*parts, strict=True) if same else _aligned(ours, theirs, *parts, keys[1:])
    yield from zip(left[len(a) - tail :], right[len(b) - tail :], strict=True)


def _shared_start(a: Sequence[Hashable], b: Sequence[Hashable]) -> int:
    most = min(len(a), len(b))
    return next((at for at in range(most) if a[at] != b[at]), most)


def _equal(ours: Array, theirs: Array) -> bool:
    """But for float16's rounding, and for repeats that the program stores once."""
    try:
        spread = np.broadcast_to(ours, theirs.shape)
    except ValueError:
        return False
    return np.allclose(spread, theirs, 2 * HALF_UNIT, 2 * HALF_UNIT * HALF_NORMAL, equal_nan=True)
