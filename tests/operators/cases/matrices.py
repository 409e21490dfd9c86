"""Integer products, factors and triangular systems."""

import numpy as np

from tests.operators.harness import Case, Tensor, floats, given, integers

SINGLE = {"precisions": ["float32"]}
PRODUCT = "wgtorch.integer_matmul"


def definite(*shape):
    def fill(random, size):
        root = random.normal(size=size)
        return root @ root.swapaxes(-1, -2) / size[-1] + np.eye(size[-1])

    return Tensor(shape, "float32", fill)


CASES = [
    Case(PRODUCT, integers(2, 3, 7, high=9000), integers(2, 7, 5, high=9000), **SINGLE),
    Case(PRODUCT, integers(2, 16_411, dtype="int8"), integers(16_411, 3, dtype="int8"), **SINGLE),
    Case("linalg_lu_factor_ex", floats(3, 5, 7)),
    Case("linalg_lu_factor_ex", definite(32, 32), **SINGLE),
    Case("linalg_lu_factor_ex", given([[1.0, 2, 3], [2, 4, 6], [4, 8, 5]]), **SINGLE),
    Case("linalg_cholesky_ex", definite(3, 7, 7), True),
    Case("linalg_cholesky_ex", given([[[1.0, 2], [2, 1]], [[4, 2], [2, 5]]]), **SINGLE),
    Case("linalg_solve_triangular", definite(2, 1, 7, 7), floats(3, 7, 5), True),
    Case(
        "linalg_solve_triangular", definite(256, 256), floats(2, 256), True, False, True, **SINGLE
    ),
]
