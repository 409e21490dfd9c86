"""A pooled row and the small products that follow it, in one dispatch: squeeze and excitation.

Each of those stages is less work than starting a dispatch, so one workgroup does them all for its
image. The nodes that it replaces are dropped like any other work that nothing reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from wgtorch.ops.core.graph import Graph, Kernel, Launch, Node, Operand, Pointwise
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.value import Block, Value

THREADS = 256
WIDEST = 1280
"""Floats between two stages. Two such rows, and the partial sums, fit any workgroup's memory."""
MOST_ELEMENTS = 2**16
"""Of a stage, for one workgroup. It reads this many in about the time that a dispatch takes."""
MOST_PARTS, MOST_SLICES, MOST_STEPS = 8, 64, 8


@dataclass(frozen=True)
class Stage:
    """The origin of `width` sums for each row of `x`. Pointwise `steps` lead to the next stage.

    The sums are those of a product with a constant `weight`. With none, `x` is
    [rows, length, width], and they run over its length.
    """

    x: Value
    weight: Value | None
    width: int
    steps: tuple[Pointwise, ...] = ()

    @property
    def rows(self) -> int:
        return self.x.shape[1 if self.weight else 0]

    @property
    def length(self) -> int:
        return self.x.shape[2 if self.weight else 1]

    @property
    def elements(self) -> int:
        return self.length * self.width

    @property
    def terms(self) -> list[Value]:
        """The constants that its steps read."""
        return [*dict.fromkeys(v for step in self.steps for v in step.reads if v.is_constant)]

    def trips(self, parts: int) -> int:
        return ceil_div(self.width, 4 * THREADS * parts) * (self.length // 8 + MOST_SLICES + 2)


def fused(graph: Graph, nodes: Sequence[Node], readers: Iterable[Node]) -> list[Node]:
    """The nodes, with each product that can doing the stages before it too.

    `readers` are all the work that is needed. A result that two of them read is not taken along:
    computed twice, it would be rounded in two ways, and `verify` would see only the stored one.
    """
    if graph.has_sizes or not graph.fuse:
        return list(nodes)
    reads = Counter(block for node in readers for block in {each.block for each in node.reads})
    chains: dict[Block, list[Stage]] = {}

    def stages_before(x: Value) -> list[Stage]:
        steps: list[Pointwise] = []
        while len(steps) <= MOST_STEPS and x.is_whole and reads[x.block] == 1:
            if chain := chains.get(x.block):
                return [*chain[:-1], replace(chain[-1], steps=tuple(steps))]
            made = graph.origin(x)
            if not isinstance(made, Pointwise) or not (source := _only_source(made)):
                break
            steps, x = [made, *steps], source
        return []

    def replacement(node: Node) -> Node:
        stage = graph.origins.get(node.result)
        if not isinstance(stage, Stage) or graph.may_change(stage.x):
            return node
        stages = [*stages_before(stage.x), stage] if stage.weight else [stage]
        if stage.weight and (len(stages) == 1 or stages[0].rows != stage.rows):
            return node
        parts = min(ceil_div(stage.elements, 16 * THREADS), MOST_PARTS)
        parts = min(parts, graph.target.cores // stage.rows)
        while len(stages) > 1 and not _fit(graph, stages, parts):
            stages = stages[1:]
        chains[node.result] = stages
        return _launch(node, stages, parts) if len(stages) > 1 else node

    return list(map(replacement, nodes))


def _only_source(step: Pointwise) -> Value | None:
    sources = {each for each in step.reads if not each.is_constant}
    floats = all(each.is_float for each in (step.result.whole, *step.reads))
    return sources.pop() if len(sources) == 1 and floats and not step.fault else None


def _fit(graph: Graph, stages: list[Stage], parts: int) -> bool:
    """The input, the result and its bias need a binding each."""
    bindings = 3 + sum(bool(stage.weight) + len(stage.terms) for stage in stages)
    return (
        bindings <= graph.target.storage_buffers
        and stages[-1].elements <= parts * MOST_ELEMENTS
        and all(stage.elements <= MOST_ELEMENTS for stage in stages[:-1])
        and all(stage.width <= WIDEST for stage in stages[:-1])
    )


def _launch(last: Node, stages: list[Stage], parts: int) -> Launch:
    rows, inputs, described = stages[0].rows, {"x": stages[0].x}, []
    constants = {"WIDEST": WIDEST, "MOST_SLICES": MOST_SLICES, "PARTS": parts}
    for number, stage in enumerate(stages):
        if stage.weight:
            inputs[f"weight{number}"] = stage.weight
        names = {each: f"term{number}_{n}" for n, each in enumerate(stage.terms)}
        inputs |= {name: each.reshape((rows, stage.width)) for each, name in names.items()}
        constants |= {f"LENGTH{number}": stage.length, f"VECTORS{number}": ceil_div(stage.width, 4)}
        steps = [(s.expression, [_named(each, names) for each in s.operands]) for s in stage.steps]
        described.append({"pools": not stage.weight, "terms": [*names.values()], "steps": steps})
    trips = sum(each.trips(1) for each in stages[:-1]) + stages[-1].trips(parts)
    settings = {**constants, "stages": described}
    kernel = Kernel("stages", "excitation.wgsl", rows * parts, THREADS, settings, trips)
    flops = 2 * rows * sum(stage.elements for stage in stages)
    return Launch("excitation", [kernel], inputs, last.result, last.call, flops)


def _named(operand: Operand, names: dict[Value, str]) -> str | float:
    return names.get(operand, "value") if isinstance(operand, Value) else operand
