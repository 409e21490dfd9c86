"""Fourier transforms, by factors and by convolution."""

from tests.operators.harness import Case, floats
from wgtorch.ops.fourier import FOURIER

SINGLE = {"precisions": ["float32"]}

CASES = [
    Case(FOURIER, floats(3, 400, 1), 1, 400, 201, False),
    Case(FOURIER, floats(2, 5, 3, 2), 1, 7, 7, True, **SINGLE),
    Case(FOURIER, floats(2, 131, 2), 1, 257, 200, True, **SINGLE),
]
