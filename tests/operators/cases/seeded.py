"""Random numbers. tests/operators/test_seeded.py holds their reference to published values."""

import numpy as np

from tests.operators.harness import Case, given

CASES = [
    Case("wgtorch.rand", given(np.int64([7])), [3, 67]),
    Case("wgtorch.randn", given(np.int64([7, -1, 2**31 - 1, 0, 5])), [2, 5, 103]),
]
