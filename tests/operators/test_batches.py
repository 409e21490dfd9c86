"""A batch's few rows times a quantised weight, in f32 and in packed f16."""

import numpy as np
import pytest

import wgtorch
from tests.marks import slow
from tests.operators.test_packed import LAPTOP, assert_rows_close, calibrated
from tests.operators.test_quantized import weight
from tests.operators.variable import poison
from wgtorch import Builder, Runner
from wgtorch.ops.packed_tiles import PREFIX
from wgtorch.ops.quantized import LINEAR
from wgtorch.runtime.compiler.compilation import compile_program

SMALL, LARGE = "looped-8x2-4x4x8-d1", "looped-8x2-4x4x16-d1"


def layer(rows, width, bits, *, stored=True):
    """Inputs are 32 bits on the device, and so the rows are first negated into a half."""
    words, scales, floats = weight(11, -(-width // 32) * 32, bits)
    builder = Builder()
    x = builder.input("x", (rows, width), "float16")
    x = builder.call("aten.neg.default", x) if stored else x
    y = builder.call(LINEAR, x, builder.constant(words), builder.constant(scales / 64), None, bits)
    exact = floats / scales.repeat(32, 1) * (scales / 64).repeat(32, 1)
    return calibrated(builder.build([y])), -exact[:, :width].T


@pytest.mark.parametrize(
    ("name", "bits", "rows", "width"),
    [(LARGE, 4, 5, 1101), slow(SMALL, 4, 8, 2048), slow(SMALL, 8, 7, 555), slow(LARGE, 8, 5, 1024)],
)
@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_rows_of_any_magnitude(prefix, name, bits, rows, width, device, monkeypatch):
    if not device.target.f16:
        pytest.skip("needs shader-f16")
    name, (program, matrix) = prefix + name, layer(rows, width, bits)
    x = np.random.default_rng(0).normal(size=(rows, width))
    x[1] *= 2.0**-13  # Subnormal, in part.
    x[2] *= 2.0**13  # Its sums in f16 overflow, but its results fit.
    x[3] = 0
    x = x.astype("float16")
    monkeypatch.setattr("wgtorch.runtime.gpu.tuning_file.load", lambda _: {"quantized": name})
    with Runner(program, device) as runner:
        assert runner.plan.dispatches[-1].kernel == name
        poison(runner)
        assert_rows_close(runner.run(x)[0], x @ matrix, name, roundings=16 if prefix else 2)
    assert wgtorch.verify(program, [x], device=device).ok


@pytest.mark.parametrize(
    ("rows", "options", "known", "chosen"),
    [
        (8, {}, True, True),
        (1, {}, True, False),
        (8, {}, False, False),
        (8, {"stored": False}, True, False),
    ],
)
def test_packed_f16_is_chosen_for_a_batch_of_calibrated_halves(rows, options, known, chosen):
    program, _ = layer(rows, 256, 4, **options)
    plan = compile_program(program if known else calibrated(program, None), LAPTOP)
    assert plan.dispatches[-1].kernel.startswith(PREFIX) == chosen
