"""What the cases cannot show of quantised weights: their format, their storage and their limits."""

import dataclasses
import json

import numpy as np
import pytest

import wgtorch
from tests.operators.harness import assert_close
from tests.operators.variable import poison, size
from wgtorch import Builder, Runner, WgtorchError
from wgtorch.ops.quantized import EMBEDDING, LINEAR
from wgtorch.runtime.compiler.compilation import compile_program


def weight(rows, width, bits, seed=0):
    """Words, scales and the floats they stand for, as docs/reference/format.md defines them."""
    random = np.random.default_rng(seed)
    levels = random.integers(0, 2**bits, (rows, width))
    scales = random.normal(0, 2.0**-bits, (rows, width // 32)).astype(np.float16)
    words = (levels.reshape(rows, -1, 32 // bits) << np.arange(0, 32, bits)).sum(-1)
    floats = (levels - 2 ** (bits - 1)) * scales.astype(np.float64).repeat(32, 1)
    return words.astype(np.uint32).view(np.int32), scales, floats


def tied(words, scales, bits, length=5):
    builder = Builder()
    table = builder.constant(words), builder.constant(scales)
    ids = builder.input("ids", (length,), "int64")
    x = builder.call(EMBEDDING, *table, ids, bits, dtype="float32")
    return builder.build([x, builder.call(LINEAR, x, *table, None, bits)])


@pytest.mark.parametrize(("bits", "binding"), [(4, 2**27), (8, 8192)])
def test_a_tied_table_is_stored_once_and_cut_to_fit(bits, binding, device, monkeypatch, tmp_path):
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, binding_bytes=binding))
    words, scales, floats = weight(301, 64, bits)
    path = tied(words, scales, bits).save(tmp_path)
    stored = words.nbytes + scales.nbytes
    assert json.loads(path.read_text())["version"] == "2"
    assert (tmp_path / "weights.bin").stat().st_size == stored
    ids = np.array([0, 300, 7, 127, 128])
    with Runner(wgtorch.load(path), device) as runner:
        assert runner.plan.bytes_of("weights") <= 1.1 * stored
        assert max(b.size for d in runner.plan.dispatches for b in d.bindings) <= binding
        rows, scores = runner.run(ids)
        np.testing.assert_array_equal(rows, floats[ids])
        assert_close(scores, floats[ids] @ floats.T)
        for wrong in (-1, 301):
            with pytest.raises(WgtorchError, match="out of range for a dimension of size 301"):
                runner.run(np.array([0, 1, wrong, 2, 3]))


def check_every_kernel(bits, wanted, device):
    """On weights joined by rows, with a fused bias and activation, as the rows of x vary."""
    parts = weight(23, 160, bits or 8), weight(48, 160, bits or 8, seed=1)
    words, scales, floats = (np.concatenate(each) for each in zip(*parts, strict=True))
    builder, bias = Builder(), np.linspace(-1, 1, 71, dtype=np.float32)
    x = builder.input("x", (size("rows", 1, 150, 140), 160))
    if bits:
        y = builder.call(LINEAR, x, *map(builder.constant, (words, scales, bias)), bits)
    else:
        y = builder.call("aten.linear.default", x, *map(builder.constant, (floats, bias)))
    program = builder.build(builder.call("aten.relu.default", y))
    (dispatch,) = compile_program(program, device.target).dispatches
    names = [name for name in dispatch.candidates if wanted(name)]
    assert names
    for name in names:
        with Runner(program, device, choices={dispatch.family: name}) as runner:
            assert runner.plan.dispatches[0].kernel == name
            for rows in (150, 1, 37):
                x = np.random.default_rng(rows).normal(size=(rows, 160)).astype(np.float32)
                poison(runner)
                assert_close(runner.run(x)[0], np.maximum(x @ floats.T + bias, 0), label=name)


def test_rows_may_vary(device):
    check_every_kernel(4, ("teams-4x2-4x4x8-d1", "staged-4x4-8x8x2-k16").__contains__, device)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8, None])
def test_every_kernel_as_rows_vary(bits, device):
    check_every_kernel(bits, bool, device)


def test_one_row_and_many_get_different_kernels_over_one_array(device):
    words, scales, _ = weight(1024, 512, 4)
    program = tied(words, scales, 4, size("rows", 1, 512, 128))
    plan = compile_program(program, dataclasses.replace(device.target, software=False))
    first, *_, last = (tier.dispatches[-1].kernel for tier in plan.tiers)
    assert "-1x" in first
    assert last.startswith("staged")
    assert plan.bytes_of("weights") == words.nbytes + scales.nbytes


@pytest.mark.parametrize(
    ("width", "words", "scales", "bits", "message"),
    [
        (64, (3, 8), (3, 2), 5, "bits must be 4 or 8, not 5"),
        (64, (3, 8), (4, 2), 4, "not the rows of one matrix"),
        (64, (3, 8), (3, 4), 4, "groups of a multiple of 32"),
        (64, (3, 8), (3, 1), 8, "hold 32 weights a row in 8 bits, not 64"),
        (32, (3, 8), (3, 2), 4, "hold 64 weights a row in 4 bits, not 32"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused(width, words, scales, bits, message):
    builder = Builder()
    arrays = np.zeros(words, np.int32), np.ones(scales, np.float16)
    with pytest.raises(WgtorchError, match=message):
        builder.call(
            LINEAR, builder.input("x", (2, width)), *map(builder.constant, arrays), None, bits
        )
