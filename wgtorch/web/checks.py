"""What verify.js reads after each dispatch, and what it should find there."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.layout import Strided
from wgtorch.ops.core.sizes import Point, shape_at
from wgtorch.ops.packed_tiles import PREFIX, ROUNDINGS
from wgtorch.program.contents import Tensor
from wgtorch.program.model import Program
from wgtorch.program.sizing import Sizing
from wgtorch.reference.distance import magnitudes, mask_floor, ordinary_rms
from wgtorch.runtime.compiler.plan import Observation, Plan, StatePort
from wgtorch.web.store import Json, Store

if TYPE_CHECKING:
    from wgtorch.verification.recorded import References


def add_checks(
    store: Store, reader: Hashable, program: Program, plan: Plan, references: References
) -> Json:
    """The checks of one plan, but for where the store will put their reference tensors.

    What the program takes beyond the references, such as a sampler's settings, starts as zeros.
    """
    inputs = zip(program.input_names, program.input_ids, strict=True)
    known = {name: references.values[i] for name, i in inputs if i in references.values}
    sizing = Sizing({name: program.input_shapes[name] for name in known})
    point = sizing.solve([array.shape for array in known.values()])
    given = {
        index: references.values[index]
        if index in references.values
        else _zeros(program, index, point)
        for index in program.given_ids
        if isinstance(program.values[index], Tensor)
    }
    plan = plan.at(point)
    sizes: list[int] = []

    def add(array: NDArray[Any], storage: str | None = None) -> int:
        words = array.astype(storage or ("float32" if array.dtype.kind == "f" else "int32"))
        store.add_array(reader, words, len(sizes))
        sizes.append(words.nbytes + -words.nbytes % 4)
        return len(sizes) - 1

    def observation_json(seen: Observation, growth: float) -> Json:
        start, size, layout = seen.window()
        return {
            "value": seen.value,
            "read": [seen.buffer, start, size],
            "storage": seen.storage,
            "layout": [dataclasses.asdict(level) for level in layout],
            "reference": add(references.values[seen.value]),
            "tolerance": references.drift[seen.value] * growth,
            **element_rule(references, seen.value, growth),
        }

    ports = (*plan.inputs, *plan.state)
    for port, array in zip(ports, given.values(), strict=True):
        add(array, port.storage if isinstance(port, StatePort) else None)
    dispatches = [
        {
            "kernel": f"{dispatch.family} {dispatch.kernel}" if dispatch.key else dispatch.kernel,
            "calls": [call_json(program, index) for index in dispatch.calls],
            "observations": [
                observation_json(each, growth) for each in _worth_checking(seen, references)
            ],
        }
        for dispatch, seen, growth in zip(
            plan.dispatches, _observations(program, plan), _growths(plan), strict=True
        )
    ]
    observed = {seen.value for dispatch in plan.dispatches for seen in dispatch.observations}
    # A kernel may also leave results that nothing reads, such as a norm's mean.
    unjudged = len((observed & references.values.keys()) - references.drift.keys())
    return {
        "shapes": [port.shape for port in plan.inputs],
        "given": [port.buffer for port in ports],
        "sizes": sizes,
        "dispatches": dispatches,
        "unjudged": unjudged,
    }


def call_json(program: Program, index: int) -> Json:
    call = program.chain[index]
    return {"index": index, "op": call.name, "module": call.source.module if call.source else ""}


def _zeros(program: Program, index: int, point: Point) -> NDArray[Any]:
    return np.zeros(shape_at(program.tensor(index).shape, point), program.tensor(index).dtype)


def _growths(plan: Plan) -> Iterator[float]:
    """References allow for one rounding of each result, and a sum in f16 has more."""
    own = (ROUNDINGS if each.kernel.startswith(PREFIX) else 1 for each in plan.dispatches)
    return itertools.accumulate(own, max)


def element_rule(references: References, value: int, growth: float = 1) -> Json:
    """What the page needs to measure as `distance` and `element_errors` do."""
    if value not in (limits := references.element_drift or {}):
        return {}
    size = magnitudes(references.values[value])
    rule = {"typical": ordinary_rms(size) or 1, "elementTolerance": limits[value] * growth}
    return rule | ({"maskFloor": floor} if math.isfinite(floor := mask_floor(size)) else {})


def _observations(program: Program, plan: Plan) -> list[list[Observation]]:
    """The plan's own, and each output as the caller will read it: that may be a later copy."""
    observations = [list(dispatch.observations) for dispatch in plan.dispatches]
    last_writers = {
        binding.buffer: position
        for position, dispatch in enumerate(plan.dispatches)
        for binding in dispatch.bindings
        if binding.writable
    }
    for value, port in zip(program.output_ids, plan.outputs, strict=True):
        if port.buffer in last_writers:
            layout = (Strided.dense(port.shape),)
            is_float = port.dtype.startswith("float")
            seen = Observation(value, port.buffer, "float32" if is_float else "int32", layout)
            observations[last_writers[port.buffer]].append(seen)
    return observations


def _worth_checking(observations: list[Observation], references: References) -> list[Observation]:
    """Further views of the same elements would cost a download and show nothing about the GPU."""
    distinct: dict[Hashable, Observation] = {}
    for seen in observations:
        if seen.value in references.drift and seen.layout[0].size:
            start, size, layout = seen.window()
            # Two halves share a word, so the first element's place in it counts too.
            place = seen.buffer, start, size, layout[-1].offset
            distinct.setdefault((place, layout[0].size), seen)
    return list(distinct.values())
