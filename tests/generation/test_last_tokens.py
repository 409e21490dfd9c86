"""Picking each row's last token early spares work, and changes no logit."""

import numpy as np
import pytest

from tests.operators.variable import results_in_torch, size
from wgtorch import Builder
from wgtorch.program.last_tokens import picked_early
from wgtorch.program.memory import plan_memory
from wgtorch.program.steps import KEY, Row, tables
from wgtorch.program.validation import validate

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(3, 8, 8)).astype(np.float32)
BETWEEN = {
    "pointwise": (lambda call, x: call("aten.silu.default", x), 3),
    "over features": (lambda call, x: call("aten.mean.dim", x, [-1], True), 3),
    "over tokens": (lambda call, x: call("aten.cumsum.default", x, 1), 2),
    "their mean": (lambda call, x: call("aten.mean.dim", x, [1], True), 1),
    "their count": (lambda call, x: call("aten.mul.Scalar", x, x.shape[1]), 2),
}


def step(between, rows):
    builder, length = Builder(), size("length", 1, 16, 5)
    call, weights = builder.call, [*map(builder.constant, WEIGHTS)]
    tokens = builder.input("tokens", (1, length), "int64")
    builder.input("places", (length, 4), "int64")
    lasts = call("aten.select_copy.int", builder.input("rows", (rows, 5), "int64"), 1, 4)
    x = call("aten.embedding.default", weights[0], tokens)
    y = call("aten.linear.default", x, weights[0], None)
    y = call("aten.add.Tensor", call("aten.linear.default", x, weights[1], None), between(call, y))
    y = call("aten.add.Tensor", x, call("aten.linear.default", y, weights[2], None))
    return builder.build([call("aten.index.Tensor", y, [None, lasts])], metadata={KEY: {}})


@pytest.mark.parametrize("counts", [[7], [1, 4, 2]])
@pytest.mark.parametrize("name", BETWEEN)
def test_only_what_treats_each_token_alone_is_cut_down(name, counts):
    between, products = BETWEEN[name]
    whole = step(between, len(counts))
    validate(early := plan_memory(picked_early(whole)))
    linears = (call for call in early.chain if call.name == "aten.linear.default")
    lengths = [early.tensor(call.args[-1]).shape[1] for call in linears]
    assert lengths.count(len(counts)) == products
    table = tables([Row(n, 0, count, -1, -1) for n, count in enumerate(counts)], 16)
    given = [RANDOM.integers(8, size=(1, 7)), *(each.astype(np.int64) for each in table.values())]
    actual, expected = (results_in_torch(p.specialise(length=7), given) for p in (early, whole))
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)
