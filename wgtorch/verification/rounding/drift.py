"""Records the reference, and how far a right run may drift from it by each value.

No rule can say how a network amplifies rounding, so that is measured: shadow runs, in which each
result is shaken by a little more than rounding would, go along with the reference.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from wgtorch.errors import WgtorchError
from wgtorch.reference.distance import (
    STANDOUT,
    distance,
    element_errors,
    magnitudes,
    mask_floor,
    ordinary_rms,
)
from wgtorch.reference.evaluation import evaluate_call
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.traits import selects, traits
from wgtorch.verification.rounding.noise import Noise
from wgtorch.verification.tolerance import rule_for

SHADOWS = 3
MARGIN = 3.0
FEW = 64
"""With fewer elements than this, one run's error is a poor estimate of the next one's."""


def record(
    flow: Flow, inputs: Sequence[Array]
) -> tuple[dict[int, Array], dict[int, float], dict[int, float]]:
    """Every input and result, and the errors allowed in those that can be judged.

    The first limits are on the relative L2 error, and the second on `element_errors`.
    """
    program = flow.program
    values = flow.start(inputs)
    shadows = [(flow.start(inputs), Noise(2 * number)) for number in range(SHADOWS)]
    drift, element_drift = dict.fromkeys(values, 0.0), {}
    for position, call in enumerate(program.chain):
        results, reads = flow.results(position), program.reads(call)
        values.update(_results(flow, position, values))
        if all(index in drift for index in reads):
            kind, rule = traits(call), rule_for(program, call)
            for index in results:
                decides = kind.rounds or not flow.is_float(index)
                if not decides or _is_settled(flow, position, index, values, drift):
                    drift[index] = 0.0
            for shadow, noise in shadows:
                for index, array in _results(flow, position, shadow).items():
                    if kind.rounds or not flow.is_float(index):
                        array = values[index]
                    elif not kind.exact:
                        array = noise.result(array, rule)
                    if flow.is_half(index) and not kind.view:
                        array = noise.half(array)
                    shadow[index] = array
            for index in filter(flow.is_float, drift.keys() & results):
                error = max(
                    distance(shadow[index], values[index]).relative for shadow, _ in shadows
                )
                if values[index].size < FEW:
                    error = max([2 * error, *(drift[operand] / MARGIN for operand in reads)])
                drift[index] = MARGIN * error + 2 * rule.relative
                if not math.isfinite(error):
                    del drift[index]
                    continue
                # Errors can gather in a few elements, as at the edges of a steep sigmoid.
                errors = (element_errors(shadow[index], values[index]) for shadow, _ in shadows)
                worst = max(float(each.max(initial=0)) for each in errors)
                element_drift[index] = max(STANDOUT * drift[index], 2 * MARGIN * worst)
        for shadow, _ in shadows:
            for index in flow.expiring[position]:
                shadow.pop(index, None)
    computed = {index: array for index, array in values.items() if index not in flow.constants}
    drift = {index: limit for index, limit in drift.items() if index in computed}
    return computed, drift, element_drift


def _results(flow: Flow, position: int, tensors: Mapping[int, Array]) -> dict[int, Array]:
    written = flow.program.writes(flow.program.chain[position])
    results = dict(zip(written, evaluate_call(flow.program, position, tensors), strict=True))
    return {index: results[index] for index in flow.results(position)}


def _is_settled(
    flow: Flow, position: int, result: int, values: Mapping[int, Array], drift: Mapping[int, float]
) -> bool:
    """Whether a decision comes out the same however far its operands drift."""
    call = flow.program.chain[position]
    reads = flow.program.reads(call)
    if not any(map(flow.is_float, reads)):
        return not traits(call).ranks
    for trial in range(4):
        noise, operands = Noise(trial), {}
        for index in reads:
            array = noise.ties(values[index]) if selects(call) else values[index]
            size = magnitudes(array)
            reach = 4 * drift[index] * np.where(size < mask_floor(size), ordinary_rms(size), size)
            operands[index] = noise.shake(array, reach)
        try:
            shaken = _results(flow, position, operands)[result]
        except WgtorchError:
            return False
        if not np.array_equal(shaken, values[result], equal_nan=True):
            return False
    return True
