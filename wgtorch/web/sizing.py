"""What the player needs to fit a Plan to a run's sizes, as data: it has no algebra of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wgtorch.ops.core.sizes import Size, example, largest, smallest, symbols_of, varies
from wgtorch.program.sizing import Measure, Sizing
from wgtorch.runtime.compiler.plan import Plan, Port, Tier
from wgtorch.runtime.compiler.size_table import SizeTable, lay_out_uniforms
from wgtorch.web.store import Json


def port_json(port: Port) -> Json:
    """Its shape is the example's, so a page that knows nothing of sizes works all the same."""
    shape = [example(length) for length in port.shape]
    document = {"name": port.name, "shape": shape, "dtype": port.dtype, "buffer": port.buffer}
    document["length"] = math.prod(shape)
    if varies(*port.shape):
        document["maxLength"] = largest(math.prod(port.shape))
        document["varying"] = [
            {"axis": axis, "size": repr(length), "min": smallest(length), "max": largest(length)}
            for axis, length in enumerate(port.shape)
            if varies(length)
        ]
    return document


def with_tables(document: Json, plan: Plan, quick: Plan | None) -> Json:
    """The document with tiers in place of its dispatches if sizes vary, and with a quick start.

    The uniforms are one more buffer. Every run writes its own, so the tiers can share it.
    """
    measures = Sizing({port.name: port.shape for port in plan.inputs}).measures
    table = SizeTable(measure.symbol for measure in measures)
    own = plan.tiers if plan.sizes else ()
    tiers = [
        _tier_json(t, table, len(plan.buffers)) for t in (*own, *(quick.tiers if quick else ()))
    ]
    if not plan.sizes:
        document = document | {"work": [each.work for each in plan.dispatches]}
    if not tiers:
        return document
    uniforms = {"role": "sizes", "size": max(16, *(tier["bytes"] for tier in tiers))}
    document = document | {"buffers": [*document["buffers"], uniforms], "rows": table.rows}
    if quick:
        document["quick"] = tiers.pop()
    if plan.sizes:
        del document["dispatches"]
        document["sizing"] = {
            **shapes_json(plan.inputs, plan.outputs, measures, table),
            "work": table.row(_work(plan)),
            "tiers": tiers,
        }
    return document


def shapes_json(
    inputs: Sequence[Port], outputs: Sequence[Port], measures: Sequence[Measure], table: SizeTable
) -> Json:
    """How the inputs' shapes give the sizes, and those give every port's shape."""
    return {
        "measures": [_measure_json(measure) for measure in measures],
        "inputs": [[table.row(length) for length in port.shape] for port in inputs],
        "outputs": [[table.row(length) for length in port.shape] for port in outputs],
        "rules": [_rules(inputs, n, measures) for n in range(len(inputs))],
    }


def _work(plan: Plan) -> int:
    """What `Plan.tier_at` holds against the tiers' limits."""
    return math.prod(Size.of(symbol) for symbol in plan.sizes if symbol.name in plan.load)


def _measure_json(measure: Measure) -> Json:
    place = {"input": measure.input, "axis": measure.axis}
    span = {"min": measure.symbol.min, "max": measure.symbol.max}
    return place | span | {"scale": measure.scale, "offset": measure.offset}


def _rules(inputs: Sequence[Port], position: int, measures: Sequence[Measure]) -> list[str]:
    """For each axis of an input that varies, what it must be, in words."""

    def rule(axis: int, length: int) -> str:
        sources = [measure for measure in measures if measure.symbol in symbols_of(length)]
        if [(measure.input, measure.axis) for measure in sources] == [(position, axis)]:
            return f"{length!r}, {sources[0].span}"
        reasons = " and ".join(
            f'axis {m.axis} of "{inputs[m.input].name}" sets {m.symbol.name} '
            f"(from {m.symbol.min} to {m.symbol.max})"
            for m in sources
        )
        return f"{length!r}, where {reasons}" if sources else ""

    return [rule(axis, length) for axis, length in enumerate(inputs[position].shape)]


def _tier_json(tier: Tier, table: SizeTable, buffer: int) -> Json:
    offsets, size = lay_out_uniforms(tier.dispatches)
    dispatches = []
    for each in tier.dispatches:
        bindings = [binding[:3] for binding in each.bindings]
        if each.sizes:
            bindings.append((buffer, offsets[each.sizes], -(-len(each.sizes) // 4) * 16))
        groups = [table.row(each.groups[0]), *each.groups[1:]]
        dispatches.append({"shader": each.shader, "bindings": bindings, "groups": groups})
    return {
        "limit": tier.limit,
        "dispatches": dispatches,
        "work": [table.row(each.work) for each in tier.dispatches],
        "perKey": [at for at, each in enumerate(tier.dispatches) if each.is_per_key],
        "bytes": size,
        "uniforms": [[at // 4, list(map(table.row, sizes))] for sizes, at in offsets.items()],
    }
