"""A pooled row and the small products that follow it, in one dispatch: squeeze and excitation.

Each of those stages is less work than starting a dispatch, so one workgroup does them all for its
image. The nodes that it replaces are dropped like any other work that nothing reads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from wgtorch.ops.core.graph import Graph, Kernel, Operand, Pointwise
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.value import Value

THREADS = 256
WIDEST = 1280
"""Floats between two stages. Two such rows, and the partial sums, fit any workgroup's memory."""
MOST_ELEMENTS = 2**16
"""Of a stage, for one workgroup. It reads this many in about the time that a dispatch takes."""
MOST_PARTS, MOST_STEPS = 8, 8


@dataclass(frozen=True)
class _Stage:
    """`width` sums for each row of `x`, then the pointwise `steps` on the way to the next stage.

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


@dataclass(frozen=True)
class _Pooled:
    """The origin of a result that comes from pooled rows: the stages of its dispatch."""

    stages: list[_Stage]


def note_pooling(graph: Graph, x: Value, sums: Value) -> None:
    """`sums` are those of `x`, which is [rows, length, width], over its length."""
    if not graph.has_sizes and not graph.may_change(x):
        graph.origins[sums.block] = _Pooled([_Stage(x, None, x.shape[2])])


def product(graph: Graph, a: Value, weight: Value, width: int, alone: Callable[[], Value]) -> Value:
    """[1, rows, k] times a constant, with what stages it can take along. Or else `alone`."""
    last = _Stage(a, weight, width)
    if not (earlier := _stages_before(graph, last)):
        return alone()
    parts = min(ceil_div(last.elements, 16 * THREADS), MOST_PARTS, graph.target.cores // last.rows)
    stages = [*earlier, last]
    while len(stages) > 1 and not _fit(graph, stages, parts):
        stages = stages[1:]
    result = _launch(graph, stages, parts) if len(stages) > 1 else alone()
    graph.origins[result.block] = _Pooled(stages)
    return result


def _stages_before(graph: Graph, stage: _Stage) -> list[_Stage]:
    """Empty unless its input comes from pooled rows alone, and from constants."""
    steps: list[Pointwise] = []
    made = graph.origin(stage.x)
    while len(steps) < MOST_STEPS and isinstance(made, Pointwise) and (x := _only_source(made)):
        steps, made = [made, *steps], graph.origin(x)
    if not isinstance(made, _Pooled) or made.stages[-1].rows != stage.rows:
        return []
    return [*made.stages[:-1], replace(made.stages[-1], steps=tuple(steps))]


def _only_source(step: Pointwise) -> Value | None:
    sources = {each for each in step.reads if not each.is_constant}
    floats = all(each.is_float for each in (step.result.whole, *step.reads))
    return sources.pop() if len(sources) == 1 and floats and not step.fault else None


def _fit(graph: Graph, stages: list[_Stage], parts: int) -> bool:
    """The input, the result and its bias need a binding each."""
    bindings = 3 + sum(bool(stage.weight) + len(stage.terms) for stage in stages)
    return (
        bindings <= graph.target.storage_buffers
        and stages[-1].elements <= parts * MOST_ELEMENTS
        and all(stage.elements <= MOST_ELEMENTS for stage in stages[:-1])
        and all(stage.width <= WIDEST for stage in stages[:-1])
    )


def _launch(graph: Graph, stages: list[_Stage], parts: int) -> Value:
    rows, inputs, described = stages[0].rows, {"x": stages[0].x}, []
    constants = {"WIDEST": WIDEST, "PARTS": parts}
    for number, stage in enumerate(stages):
        if stage.weight:
            inputs[f"weight{number}"] = stage.weight
        names = {each: f"term{number}_{n}" for n, each in enumerate(stage.terms)}
        inputs |= {name: each.reshape((rows, stage.width)) for each, name in names.items()}
        constants |= {f"LENGTH{number}": stage.length, f"VECTORS{number}": ceil_div(stage.width, 4)}
        steps = [(s.expression, [_named(each, names) for each in s.operands]) for s in stage.steps]
        described.append({"pools": not stage.weight, "terms": [*names.values()], "steps": steps})
    elements = sum(stage.elements for stage in stages)
    trips = elements // THREADS + sum(ceil_div(stage.width, THREADS) * 72 for stage in stages)
    settings = {**constants, "stages": described}
    kernel = Kernel("stages", "excitation.wgsl", rows * parts, THREADS, settings, trips)
    shape = (1, rows, stages[-1].width)
    return graph.launch("excitation", [kernel], inputs, shape, flops=2 * rows * elements)


def _named(operand: Operand, names: dict[Value, str]) -> str | float:
    return names.get(operand, "value") if isinstance(operand, Value) else operand
