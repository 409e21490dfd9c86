"""A program's WebNN graph as a bundle holds it. runtime/js/src/webnn/format.d.ts has the form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from wgtorch.ops.core.sizes import Size
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import Sizing
from wgtorch.program.state import initial_state
from wgtorch.runtime.compiler.plan import Port
from wgtorch.runtime.compiler.size_table import SizeTable
from wgtorch.runtime.compiler.webnn.graph import Node, concat
from wgtorch.runtime.compiler.webnn.halves import narrowed
from wgtorch.runtime.compiler.webnn.lowering import Lowered, add_node, lone, lower, port_type
from wgtorch.web.checks import call_json, element_rule
from wgtorch.web.sizing import port_json, shapes_json
from wgtorch.web.store import Json, Store, files_in

if TYPE_CHECKING:
    from wgtorch.verification.recorded import References


class _Arrays:
    """What one reader downloads, by number."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes: list[int] = []

    def add(self, array: Any, dtype: str | None = None) -> int:
        array = np.asarray(array, dtype)
        self._store.add_array(self, array, len(self._sizes))
        self._sizes.append(array.nbytes)
        return len(self._sizes) - 1

    def json(self) -> Json:
        return {"sizes": self._sizes, "transfers": self._store.transfers(self)}


def add_graph(
    store: Store, program: Program | Model, references: References | None
) -> Callable[[], Json]:
    """Add its arrays. The function gives the manifest's record, once the store is packed."""
    program = lone(program)
    lowered = lower(program)
    wide, halves = _add_form(store, program, lowered, references), narrowed(program, lowered)
    narrow = halves and _add_form(store, program, halves, references)
    return lambda: wide() | {"float16": narrow and narrow()}


def _add_form(
    store: Store, program: Program, lowered: Lowered, references: References | None
) -> Callable[[], Json]:
    weights, expected = _Arrays(store), _Arrays(store)
    graph = _graph_json(program, lowered, weights)
    checks = references and _checks_json(program, lowered, references, expected)

    def record() -> Json:
        return {
            "graph": store.add_json(graph | {"arrays": weights.json()}),
            "checks": checks and store.add_json(checks | {"references": expected.json()}),
            "weightBytes": sum(files_in(weights.json()).values()),
            "referenceBytes": sum(files_in(expected.json()).values()),
        }

    return record


def _graph_json(program: Program, lowered: Lowered, weights: _Arrays) -> Json:
    inputs, outputs = (
        [
            Port(name=name, buffer=0, shape=each.shape, dtype=each.dtype)
            for name, each in ports.items()
        ]
        for ports in (program.inputs, program.outputs)
    )
    measures = Sizing(program.input_shapes).measures
    table = SizeTable(measure.symbol for measure in measures)
    nodes = dict(lowered.nodes)
    # One tensor, since each costs a run a read-back.
    flags = concat([flag for _, flag in lowered.faults], 0) if lowered.faults else None
    if flags:
        add_node(nodes, flags, None)
    numbers = {node: number for number, node in enumerate(nodes)}

    def plain(argument: Any) -> Any:
        match argument:
            case Node():
                return {"node": numbers[argument]}
            case Size():
                return {"row": table.row(argument)}
            case dict():
                return {key: plain(item) for key, item in argument.items() if item is not None}
            case list() | tuple():
                return list(map(plain, argument))
            case float() if not math.isfinite(argument):
                return {"number": str(argument).replace("inf", "Infinity")}
        return argument

    def node_json(node: Node, position: int | None) -> Json:
        args = node.args if node.data is None else [weights.add(node.data), node.data.dtype.name]
        shape = plain(node.shape)
        return {
            "op": node.op,
            "args": plain(args),
            "type": node.dtype,
            "shape": shape,
            "call": position,
        }

    def state_json(index: int, initial: Any) -> Json:
        dtype = port_type(initial.dtype.name)
        start = weights.add(initial, dtype) if initial.any() else None
        return {
            "node": numbers[lowered.values[index]],
            "type": dtype,
            "shape": initial.shape,
            "initial": start,
        }

    starts = initial_state(program)
    sizing = shapes_json(inputs, outputs, measures, table)
    return {
        "inputs": list(map(port_json, inputs)),
        "outputs": list(map(port_json, outputs)),
        "nodes": [node_json(*each) for each in nodes.items()],
        "calls": [describe_call(program, position) for position in range(len(program.chain))],
        "results": [numbers[lowered.values[index]] for index in program.output_ids],
        "states": [state_json(each.write, starts[each.name]) for each in program.state],
        "flags": [numbers[flags]] if flags else [],
        "faults": [message for message, _ in lowered.faults],
        **({"sizing": sizing | {"work": 0, "tiers": []}} if measures else {}),
        "rows": table.rows,
    }


def _checks_json(
    program: Program, lowered: Lowered, references: References, arrays: _Arrays
) -> Json:
    numbers = {node: number for number, node in enumerate(lowered.nodes)}

    def add(index: int) -> int:
        return arrays.add(references.values[index], port_type(program.tensor(index).dtype))

    given = [index for index in program.given_ids if index in references.values]
    known = [index for index in lowered.values if index in references.values]
    observations = [
        {
            "value": index,
            "node": numbers[lowered.values[index]],
            "call": call_json(program, position),
            "reference": add(index),
            "tolerance": references.drift[index],
            **element_rule(references, index),
        }
        for position, call in enumerate(program.chain)
        for index in program.writes(call)
        if index in lowered.values and index in references.drift
    ]
    return {
        "shapes": [references.values[index].shape for index in given][: len(program.inputs)],
        "given": list(map(add, given)),
        "observations": observations,
        "unjudged": sum(index not in references.drift for index in known),
    }
