"""Whether quantised weights alone explain a result's distance from the module's.

Kernels are checked against the packed weights, which leaves them no more room than any other. The
module has the weights before rounding, so here they are moved again, at random and about as far.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from wgtorch.errors import WgtorchError
from wgtorch.ops import quantized
from wgtorch.precision.conversion import Quantization
from wgtorch.precision.levels import NEAREST
from wgtorch.program.model import Call, Program
from wgtorch.reference.distance import HALF_UNIT, Distance, distance
from wgtorch.reference.evaluation import evaluate, evaluate_call
from wgtorch.reference.flow import Array, Flow
from wgtorch.verification.rounding.replay import Segment
from wgtorch.verification.rows import Outcome

MARGIN = 2.5
"""How many times further than any trial moved it a result may be."""
ELEMENT_MARGIN = 8.0
TRIALS = 8


def judge(flow: Flow, segment: Segment, actual: Array, expected: Array, factor: float) -> Outcome:
    """`actual` is the program's result in torch, and `expected` the module's."""
    error, reach = distance(actual, expected), Distance(0.0, HALF_UNIT)
    for trial in range(TRIALS * (4 if actual.size < 64 else 1)):
        try:
            moved = distance(_shaken(flow, segment, np.random.default_rng(trial)), actual)
        except WgtorchError:
            continue  # The shaking pushed an index out of range, which says nothing.
        reach = Distance(max(reach.largest, moved.largest), max(reach.relative, moved.relative))
        if _share(error, reach) <= factor:
            break
    used, limit = _share(error, reach) / (factor or math.ulp(0)), MARGIN * reach.relative * factor
    reason = (
        f"it is off by {error.relative:.2g} (relative L2) and at most by {error.largest:.2g}, "
        f"where quantising moves it by about {reach.relative:.2g} and {reach.largest:.2g}"
    )
    return Outcome(
        "module", used <= 1, error, limit, used, True, segment.positions, reason * (used > 1)
    )


def judge_output(
    flow: Flow, inputs: Sequence[Array], index: int, actual: Array, expected: Array, factor: float
) -> Outcome:
    """`judge`, for a program that cannot follow the module call by call."""
    whole = Segment(tuple(range(flow.producers.get(index, -1) + 1)), flow.start(inputs), index)
    return judge(flow, whole, actual, expected, factor)


def _share(error: Distance, reach: Distance) -> float:
    if math.isinf(error.largest):
        return math.inf
    element = error.largest / (ELEMENT_MARGIN * reach.largest) if reach.largest else 0.0
    return max(error.relative / (MARGIN * reach.relative), element)


def _shaken(flow: Flow, segment: Segment, random: np.random.Generator) -> Array:
    program, values = flow.program, dict(segment.leaves)
    for position in segment.positions:
        call = program.chain[position]
        results = evaluate_call(program, position, values)
        if call.name in quantized.NAMES:
            results[0] = results[0] + _noise(program, call, values, random)
        values.update(zip(program.writes(call), results, strict=True))
        for index in set(flow.expiring[position]) - {segment.result}:
            values.pop(index, None)
    return values[segment.result]


def _noise(
    program: Program, call: Call, values: Mapping[int, Array], random: np.random.Generator
) -> Array:
    """The call's result if its weights were nothing but rounding errors."""
    arguments = program.arguments(call, values)
    if call.name == quantized.LINEAR:
        at, bits, arguments[3] = 1, arguments[4], None
    elif call.name == quantized.EXPERT_LINEAR:
        at, bits = 1, arguments[4]
    else:
        at, bits = 0, arguments[3]
    words, scales = arguments[at : at + 2]
    spread = facts.spread if (facts := Quantization.of(program)) else NEAREST
    # Uniform levels have an RMS of their range over the root of 12. Signs cancel their mean.
    factors = random.choice([-1, 1], scales.shape) * (spread * math.sqrt(12) / 2**bits)
    levels = random.integers(-(2**31), 2**31, words.shape, np.int32)
    arguments[at : at + 2] = levels, (scales * factors).astype(np.float32)
    return evaluate(call.name, arguments, precise=False)[0]
