"""Attention's tiles that need more workgroup memory than WebGPU's default limits give."""

import pytest

from tests.marks import slow
from tests.operators.cases.cache import MIXED, attention
from tests.operators.harness import assert_close
from tests.operators.variable import poison
from wgtorch import Runner, open_device
from wgtorch.ops.cached_attention import FAMILY

RAGGED = attention(MIXED, 2, 1, 37, 19, window=90)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("tile-16x64-16-d8-s16", RAGGED),
        slow("tile-32x64-16-d8-s32", RAGGED),
        pytest.param(
            "tile-64x64-16-d8-s32", attention(MIXED, 2, 1, 11, 13), marks=pytest.mark.slow
        ),
        pytest.param(
            "tile-16x64-32-d8-s8", attention([(2, 60, 19)], 1, 1, 256, 256), marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_values_in_slabs(name, case):
    program, inputs, arrays = case.build()
    with Runner(program, open_device(), choices={FAMILY: name}) as runner:
        assert runner.plan.dispatches[0].kernel == name
        poison(runner)
        assert_close(runner.run(*inputs)[0], case.expected(arrays)[0])
