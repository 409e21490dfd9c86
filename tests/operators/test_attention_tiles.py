"""Attention's tiles that need more workgroup memory than WebGPU's default limits give."""

import pytest

from tests.marks import slow
from tests.operators.cases.cache import MIXED, attention
from tests.operators.harness import Case, assert_close, floats
from tests.operators.variable import poison
from wgtorch import Runner, open_device
from wgtorch.ops.cached_attention import FAMILY

RAGGED = attention(MIXED, 2, 1, 37, 19, window=90)


def uncached(queries, keys, features, width, causal):
    sides = (queries, features), (keys, features), (keys, width)
    operands = (floats(1, 1, *each) for each in sides)
    return Case("scaled_dot_product_attention", *operands, None, 0.0, causal)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("tile-16x64-16-d8-s16", RAGGED),
        slow("tile-32x64-16-d8-s32", RAGGED),
        slow("tile-64x64-16-d8-s32", attention(MIXED, 2, 1, 11, 13)),
        slow("tile-16x64-32-d8-s8", attention([(2, 60, 19)], 1, 1, 256, 256)),
        slow("tile-64x64-16-d8-s32", uncached(131, 259, 11, 13, causal=False)),
        slow("tile-16x64-16-d8-s16", uncached(259, 259, 37, 67, causal=True)),
    ],
    ids=str,
)
def test_values_in_slabs(name, case):
    program, inputs, arrays = case.build()
    with Runner(
        program, open_device(), choices=dict.fromkeys((FAMILY, "attention"), name)
    ) as runner:
        assert runner.plan.dispatches[0].kernel == name
        poison(runner)
        assert_close(runner.run(*inputs)[0], case.expected(arrays)[0])
