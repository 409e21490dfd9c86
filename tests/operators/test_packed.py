"""The kernels that multiply in packed f16, and the calibration that allows them."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import torch

import wgtorch
from tests.marks import slow
from tests.operators.cases.products import chosen, conv, quantized_experts, quantized_linear
from tests.operators.harness import Case, bools, floats, image, weights
from tests.operators.test_matrix_units import attention, rising
from tests.operators.variable import poison, results_in_torch, size
from wgtorch import Builder, Runner, WgtorchError
from wgtorch.ops.core.calibration import Calibration
from wgtorch.ops.core.target import Target
from wgtorch.ops.matrix_units import NVIDIA
from wgtorch.ops.packed_tiles import PREFIX, ROUNDINGS
from wgtorch.reference.distance import HALF_UNIT, distance
from wgtorch.runtime.compiler.caching import plan_for
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu import tuning
from wgtorch.web.variants import compile_variants

LAPTOP = Target(f16=True)
ROOMY = Calibration(8, 8, 64)
WHOLE, SLICED, ATTENTION = "packed-4x4-16x8x1-k64", "packed-4x8-8x4x4-k32", "packed-128x4"
"""Quick for a software adapter to compile."""

PRODUCT = Case("linear", floats(137, 301), weights(139, 301), weights(139))
INT4 = quantized_linear(floats(67, 139), 71, 4)
RISING = attention(70, 150, 12, 28, k=rising)
CASES = [
    quantized_experts(floats(67, 139), 5, 37, 4),
    slow(PRODUCT),
    slow(INT4),
    slow(RISING),
    slow(conv(image(2, 15, 13, 11), weights(37, 15, 3, 3), weights(37), padding=1)),
    slow(conv(floats(1, 33, 9, 7), weights(33, 5, 4, 4), weights(5), 2, 1, extra=1)),
    slow(Case("bmm", floats(3, 5, 131), floats(3, 131, 11, order=(0, 2, 1)))),
    slow(quantized_linear(floats(150, 192), 140, 8, weights(140), group=64)),
    slow(Case("wgtorch.expert_linear", floats(71, 130), weights(3, 9, 130), chosen(71))),
    slow(attention(130, 130, 32, 32, causal=True)),
    slow(attention(40, 77, 12, 12, mask=bools(40, 77))),
    slow(attention(40, 77, 7, 5, mask=floats(1, 77, scale=30))),
]


@pytest.fixture
def half_device(device):
    if not device.target.f16:
        pytest.skip("needs shader-f16")
    return device


def calibrated(program, known=ROOMY):
    chain = tuple(dataclasses.replace(call, calibration=known) for call in program.chain)
    return dataclasses.replace(program, chain=chain)


def offered(program, target=LAPTOP):
    dispatches = compile_program(program, target).dispatches
    return {(d.family, n) for d in dispatches for n in d.candidates if n.startswith(PREFIX)}


def runners(program, device, names=(WHOLE, ATTENTION)):
    """One for each of those candidates, or for all. A GPU always takes all."""
    pairs = sorted(offered(program, device.target))
    pairs = [pair for pair in pairs if not (names and device.software) or pair[1] in names]
    assert pairs
    for family, name in pairs:
        with Runner(program, device, choices={family: name}) as runner:
            assert name in {dispatch.kernel for dispatch in runner.plan.dispatches}
            poison(runner)
            yield name, runner


def assert_rows_close(actual, expected, label, roundings=32):
    """Each row to its own size, or to float16's least step: a large row hides no small one."""
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], label)
    actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0).astype("float64")
    typical = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    allowed = roundings * HALF_UNIT * (np.abs(expected) + typical) + 2.0**-23
    assert (np.abs(actual - expected) <= allowed).all(), label


def check(case, device, **options):
    program, inputs, arrays = case.build("float16")
    (expected,) = case.expected(arrays)
    for name, runner in runners(calibrated(program), device, **options):
        (actual,) = runner.run(*inputs)
        # A score's error is in proportion to the score, and moves its weight by as much.
        most = 128 if "attention" in case.name else 32
        assert_rows_close(actual.reshape(1, -1), expected.reshape(1, -1), name, most)
        assert distance(actual, expected).relative < ROUNDINGS * HALF_UNIT, name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_torch(case, half_device):
    check(case, half_device)


@pytest.mark.slow
@pytest.mark.parametrize("case", [PRODUCT, INT4], ids=str)
def test_every_tile(case, half_device):
    check(case, half_device, names=None)


def layer(rows=40, depth=1024, width=24):
    builder, random = Builder(), np.random.default_rng(0)
    weight = builder.constant(random.normal(0, 0.03, (width, depth)).astype("float16"))
    x = builder.input("x", (rows, depth), "float16")
    return calibrated(builder.build([builder.call("aten.linear.default", x, weight, None)]))


@pytest.mark.parametrize("name", [SLICED, slow(WHOLE)])
def test_inputs_far_outside_the_calibrated_range_get_the_right_answer(name, half_device):
    program, x = layer(), np.random.default_rng(1).normal(size=(40, 1024)).astype("float32")
    x[1] *= 2.0**-13  # Its products would be subnormal.
    x[2] *= 2.0**12  # Its sums in f16 overflow, but its results fit.
    x[3] = 0
    x = x.astype("float16").astype("float32")
    x[4, 5], x[5, 6], x[6, 7] = 2.0**18, np.nan, -np.inf
    (expected,) = results_in_torch(program, [x])
    for label, runner in runners(program, half_device, [name]):
        assert_rows_close(runner.run(x)[0], expected, label, roundings=16)


@pytest.mark.slow
@pytest.mark.parametrize("large", ["query", "scores", "values"])
def test_attention_on_large_operands_gets_the_right_answer(large, half_device):
    random, builder = np.random.default_rng(0), Builder()
    q, k, v = random.normal(size=(3, 1, 1, 40, 16)).astype("float16").astype("float32")
    if large == "query":
        q, k = q * 2.0**17, k * 2.0**-14
    elif large == "scores":
        q[..., 0], k[..., 0] = 64, 64
    else:
        q, v = q / 8, np.abs(v) * 2.0**13
    pair = (builder.constant(each.astype("float16")) for each in (k, v))
    given = builder.input("q", q.shape, "float16")
    result = builder.call("aten.scaled_dot_product_attention.default", given, *pair)
    program = calibrated(builder.build([result]))
    (expected,) = results_in_torch(program, [q])
    for name, runner in runners(program, half_device):
        assert_rows_close(runner.run(q)[0], expected, name, roundings=4)


@pytest.mark.slow
@pytest.mark.parametrize("sink", [0, 300])
def test_small_values_survive_a_key_that_takes_nearly_all_the_weight(sink, half_device):
    random, builder = np.random.default_rng(0), Builder()
    q, k, v = (random.normal(size=(1, 1, n, 16)).astype("float16") for n in (8, 600, 600))
    q, v = q / 4, np.abs(v) / 256
    q[..., 0], k[..., 0] = 8, 0
    k[..., sink, 0], v[..., sink, :] = 6, 0  # The others' weights are about exp(-12).
    given = builder.input("q", q.shape, "float16")
    pair = map(builder.constant, (k, v))
    result = builder.call("aten.scaled_dot_product_attention.default", given, *pair)
    program = calibrated(builder.build([result]))
    (expected,) = results_in_torch(program, [q])
    for name, runner in runners(program, half_device):
        assert_rows_close(runner.run(q)[0], expected, name, roundings=16)


def two_layers(rows):
    builder, random = Builder(), np.random.default_rng(0)
    x = builder.input("x", (rows, 128), "float16")
    for width in (128, 40):
        weight = builder.constant(random.normal(0, 0.3, (width, 128)).astype("float16"))
        x = builder.call("aten.linear.default", x, weight, None)
    return calibrated(builder.build([x]))


@pytest.mark.slow
def test_sizes_vary_and_an_overflowing_store_is_a_fault(half_device):
    program = two_layers(size("rows", 100, 200))
    for name, runner in runners(program, half_device):
        for rows in (200, 101):
            x = np.random.default_rng(rows).normal(size=(rows, 128)).astype("float16")
            (expected,) = results_in_torch(program.specialise(rows=rows), [x])
            assert_rows_close(runner.run(x)[0], expected, name)
        with pytest.raises(WgtorchError, match="float16 overflows"):
            runner.run(x.astype("float32") * 1e4)


@pytest.mark.parametrize("family", ["matmul", slow("attention")])
def test_verify_allows_for_sums_in_f16_and_no_more(family, half_device, monkeypatch):
    if family == "matmul":
        program, inputs = layer(), [np.random.default_rng(0).normal(size=(40, 1024)).astype("f2")]
    else:
        program, inputs, _ = RISING.build("float16")
    choice = {"matmul": SLICED, "attention": ATTENTION}
    monkeypatch.setattr("wgtorch.runtime.gpu.tuning_file.load", lambda adapter: choice)
    assert wgtorch.verify(calibrated(program), inputs, device=half_device).ok
    faulty, right = copy.copy(half_device), "return vec4(low.xz, high.xz) + vec4(low.yw, high.yw);"
    wrong = right.replace("+", "+ 1.1 *")
    faulty._compiling = lambda text: half_device._compiling(text.replace(right, wrong))
    assert not wgtorch.verify(calibrated(program), inputs, device=faulty).ok


@pytest.mark.parametrize(
    ("known", "depth", "target", "allowed"),
    [
        (ROOMY, 128, LAPTOP, True),
        (ROOMY, 124, LAPTOP, False),
        (ROOMY, 128, Target(), False),
        (None, 128, LAPTOP, False),
        (Calibration(8, 8, 2), 128, LAPTOP, False),
        (Calibration(8, 2**13, 64), 128, LAPTOP, False),
        (Calibration(2**13, 8, 64), 128, LAPTOP, False),
    ],
)
def test_they_are_offered_only_where_calibration_shows_room(known, depth, target, allowed):
    assert bool(offered(calibrated(layer(depth=depth), known), target)) == allowed


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    layers = (each for _ in range(3) for each in (torch.nn.Linear(128, 128), torch.nn.Tanh()))
    sample = torch.randn(8, 128)
    return wgtorch.export(torch.nn.Sequential(*layers), sample), [sample]


def test_conversion_calibrates_products_and_a_file_keeps_that(network, tmp_path):
    half = wgtorch.to_float16(*network)
    stored = half.save(tmp_path)
    assert [call.calibration for call in wgtorch.load(tmp_path).chain] == [
        call.calibration for call in half.chain
    ]
    assert offered(wgtorch.load(tmp_path))
    text = stored.read_text()
    assert json.loads(text)["version"] == "1"
    stored.write_text(text.replace('"slack": ', '"slack": -'))
    with pytest.raises(WgtorchError, match="'slack' must be a positive number"):
        wgtorch.load(tmp_path)


def test_fp32_a_tight_budget_and_pinned_layers_keep_their_sums_in_f32(network):
    error = wgtorch.to_float16(*network).metadata["float16"]["error"]
    assert not offered(calibrated(network[0]))
    assert not offered(wgtorch.to_float16(*network, budget=5 * error))
    assert offered(wgtorch.to_float16(*network, budget=7 * error))
    assert not offered(wgtorch.to_float16(*network, keep_float32=["2", "4"]))


def test_a_variable_turns_them_off_even_after_a_plan_was_cached(tmp_path, monkeypatch):
    layer(4096, width=512).save(tmp_path)

    def kernels():
        program = wgtorch.load(tmp_path)
        plans = [variant.plan for variant in compile_variants(program)]
        plans.append(plan_for(program, LAPTOP, fuse=True, on_shader=lambda source: None))
        return [plan.dispatches[0].kernel.startswith(PREFIX) for plan in plans]

    first, *_, last = kernels()
    assert first
    assert last
    monkeypatch.setenv("WGTORCH_PACKED_F16", "0")
    assert not any(kernels())
    monkeypatch.setenv("WGTORCH_PACKED_F16", "off")
    with pytest.raises(WgtorchError, match="WGTORCH_PACKED_F16 must be 0 or 1"):
        kernels()


def test_a_gpu_takes_them_for_large_problems_unless_it_has_matrix_units():
    large = layer(4096, width=512), calibrated(attention(1024, 256, 64, 64).build("float16")[0])
    wide = dataclasses.replace(LAPTOP, workgroup_bytes=2**15)
    others = ({"software": True}, {"subgroups": True, "fragment": NVIDIA})
    for program in large:
        first, *rest = (
            compile_program(program, dataclasses.replace(wide, **change)).dispatches[0].kernel
            for change in ({}, *others)
        )
        assert first.startswith(PREFIX)
        assert not any(name.startswith(PREFIX) for name in rest)


@pytest.mark.slow
def test_tuning_takes_their_answer_for_the_same(half_device, monkeypatch):
    program = layer()
    names = compile_program(program, half_device.target).dispatches[0].candidates
    seconds = [1e-6 if name.startswith(PREFIX) else 1 for name in names]
    monkeypatch.setattr(tuning, "measure", lambda device, steps: seconds)
    (tuned,) = tuning.tune(program, half_device)
    assert tuned.choice.startswith(PREFIX)
    assert not tuned.rejected
