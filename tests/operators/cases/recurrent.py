"""The loops of recurrent layers. tests/exporter holds their definition against torch's layers."""

from tests.operators.harness import Case, floats, weights
from wgtorch.ops.recurrent import GATES, RECURRENT


def case(cell, steps, batch, directions, units, kind=weights, biased=True, **options):
    width = GATES[cell] * units
    inputs, weight = floats(steps, batch, directions, width), (directions, width, units)
    bias = weights(directions, width) if biased else None
    initial = floats(1 + (cell == "lstm"), directions, batch, units)
    return Case(
        RECURRENT, inputs, kind(*weight, scale=0.7 / units**0.5), bias, initial, cell, **options
    )


SINGLE = {"precisions": ("float32",)}
CASES = [
    case("lstm", 7, 3, 2, 13),
    case("lstm", 5, 1, 1, 260, **SINGLE),
    case("gru", 5, 3, 2, 36, biased=False, **SINGLE),
    case("tanh", 3, 2, 1, 6, floats, **SINGLE),
    case("relu", 3, 1, 2, 1, **SINGLE),
]
