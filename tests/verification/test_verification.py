import copy
import importlib.util
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import wgtorch
from tests.verification.models import Fn, build, subject
from wgtorch import Tolerance, WgtorchError
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.reference.distance import distance
from wgtorch.runtime.gpu.device import open_device
from wgtorch.verification.rounding.ties import settle_ties
from wgtorch.verification.tolerance import reduction_length, rule_for

INF, NAN = np.inf, np.nan


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def break_kernel(monkeypatch, name, expression):
    operator = OPERATORS[name]

    def broken(graph, *arguments):
        result = operator.lowering(graph, *arguments)
        return graph.pointwise("broken", expression, [result], result.dtype)

    monkeypatch.setitem(OPERATORS, name, replace(operator, lowering=broken))


def test_a_row_describes_its_call(device):
    x = np.float32([[-3, 0.5, 2e4, INF, NAN]])
    program = build(lambda call, x: call("mul.Tensor", call("relu", x), 2), x)
    report = wgtorch.verify(program, (x,), device=device)
    fused, row = report.rows
    assert report.ok
    assert report.first_failure is None
    assert (row.index, row.op, row.shape, row.dtype) == (1, "aten.mul.Tensor", (1, 5), "float32")
    assert (row.minimum, row.maximum, row.non_finite, row.near_overflow) == (0, 4e4, 2, 1)
    assert row.headroom == 65504 / 4e4
    assert row.error.largest == row.accumulated.largest == 0
    assert (fused.accumulated, fused.dispatch) == (None, row.dispatch)
    assert [(outcome.check, outcome.calls) for outcome in row.checks] == [
        ("alone", (1,)),
        ("plan", (0, 1)),
    ]


def test_later_calls_carry_an_error_but_are_not_blamed_for_it(device, monkeypatch):
    break_kernel(monkeypatch, "aten.sigmoid.default", "a * 1.5")
    model = subject("cnn")
    report = wgtorch.verify(model.program, model.inputs, device=device)
    after = report.rows[model.find("hardswish")]
    assert [row.index for row in report.failures] == [model.find("sigmoid")]
    assert report.first_failure.error.relative == pytest.approx(0.5, rel=1e-4)
    assert after.error.relative < 1e-6 < 1e-3 < after.accumulated.relative
    assert not report


def test_stale_weights_are_blamed_on_their_module(device):
    model = subject("transformer", "fp16")
    retrained = copy.deepcopy(model.module)
    retrained.up.weight.data *= 1.02
    report = wgtorch.verify(model.program, model.inputs, module=retrained, device=device)
    assert report.first_failure.source.module == "up"
    assert "stale weights" in report.verdict


def test_another_module_is_refused_or_blamed(device):
    x = torch.randn(2, 4)
    program = wgtorch.export(nn.Linear(4, 3), (x,))
    with pytest.raises(WgtorchError, match=r"module returns \[\[2, 5\]\]"):
        wgtorch.verify(program, (x,), module=nn.Linear(4, 5), device=device)
    report = wgtorch.verify(program, (x,), module=Fn(lambda x: x[:, :3]), device=device)
    assert report.first_failure.failure.check == "module"
    assert "no counterpart" in report.notes[0]


def test_a_program_without_sources_has_its_outputs_compared(device):
    x = normal(3, 4)
    program = build(lambda call, x: call("tanh", x), x)
    assert wgtorch.verify(program, (x,), module=nn.Tanh(), device=device).ok
    report = wgtorch.verify(program, (x,), module=nn.Softsign(), device=device)
    assert (report.ok, report.first_failure.index) == (False, 0)
    assert "only its outputs" in report.notes[0]


def test_modules_as_users_hold_them(device):
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4).half()

        def forward(self, batch, *, gain, flip=False):
            y = self.layer(batch["x"].half()) * gain
            return {"y": -y if flip else y, "x": batch["x"]}

    x = torch.randn(2, 4)
    kwargs = {"gain": torch.tensor(2.0), "flip": True}
    report = wgtorch.assert_verifies(Awkward(), ({"x": x},), kwargs, device=device)
    assert [output.name for output in report.outputs] == ["y", "x"]


def test_the_helper_fails_with_the_guilty_call(device, monkeypatch):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    assert wgtorch.assert_verifies(module, (x,), precision="fp16", device=device).ok
    break_kernel(monkeypatch, "aten.tanh.default", "a * 0.99")
    with pytest.raises(AssertionError, match=r"call 1 \(aten.tanh.default in layer 1 \(Tanh\)"):
        wgtorch.assert_verifies(module, (x,), device=device)


def picks(call, x):
    values, indices = call("topk", x, 9)
    return values, indices, call("argmax", x, 1), call("gather", normal(4, 40), 1, indices)


def cancelling(call, x):
    column = np.float32([[1.1]] * 2000 + [[-1.1]] * 2000)
    return call("mm", x, column)


HARD = {
    "ties": (picks, normal(4, 40).round()),
    "ties under an epilogue": (
        lambda call, x: call("mul.Tensor", call("topk", x, 9)[1], 3),
        normal(4, 40).round(),
    ),
    "a sum that cancels": (cancelling, 1 + normal(3, 4000) * 1e-4),
    "a norm far from zero": (
        lambda call, x: call("layer_norm", x, [96], None, None, 1e-5),
        normal(4, 96) + 3000,
    ),
    "a threshold after rounding": (
        lambda call, x: call("floor", call("add.Tensor", call("mul.Tensor", x, 0.1), -0.7)),
        np.arange(7, 20007, 10, "float32"),
    ),
    "a steep function": (
        lambda call, x: call("exp", call("div.Tensor", x, 0.3)),
        np.linspace(-26, 26, 500, dtype="float32"),
    ),
    "a wave far out": (lambda call, x: call("sin", call("div.Tensor", x, 0.7)), normal(500) * 1e4),
    "a masked softmax": (
        lambda call, x: call(
            "_softmax", call("add.Tensor", x, np.float32([0, 0, -3e38, -INF])), 1, False
        ),
        normal(5, 4) * 50,
    ),
    "an output that is all rounding": (
        lambda call, x: call(
            "sum.dim_IntList", call("sub.Tensor", x, call("mean.dim", x, [1], True)), [1]
        ),
        normal(3, 500) + 5,
    ),
    "nothing": (lambda call, x: call("relu", x), normal(2, 0)),
    "a scalar": (lambda call, x: call("exp", x), normal()),
}


@pytest.mark.parametrize(("function", "x"), HARD.values(), ids=HARD)
def test_no_false_alarm(function, x, device):
    program = build(function, x)
    report = wgtorch.verify(program, (x,), device=device)
    assert report.ok, report
    saved = wgtorch.verify(
        program, references=wgtorch.record_references(program, (x,)), device=device
    )
    assert saved.ok, saved


@pytest.mark.parametrize(
    ("case", "name", "wrong"),
    [
        ("ties", "aten.argmax.default", "max(a - 1, 0)"),
        ("a sum that cancels", "aten.mm.default", "a + 0.5"),
        ("a masked softmax", "aten.add.Tensor", "a + 0.01"),
        ("a threshold after rounding", "aten.floor.default", "a - 1.0"),
    ],
)
def test_hard_inputs_excuse_no_real_fault(case, name, wrong, device, monkeypatch):
    function, x = HARD[case]
    program = build(function, x)
    break_kernel(monkeypatch, name, wrong)
    assert wgtorch.verify(program, (x,), device=device).first_failure.op == name


def test_a_tie_allows_any_equal_element_but_only_once():
    x = np.float32([[5, 5, 5, 1]] * 4)
    program = build(lambda call, x: call("topk", x, 2), x)
    call, expected = program.chain[0], np.array([[0, 1]] * 4)
    actual = np.array([[2, 0], [2, 2], [0, 3], [0, 4]])
    settled = settle_ties(
        program, call, program.writes(call)[1], {call.args[0]: x}, actual, expected
    )
    assert (settled == actual).all(1).tolist() == [True, False, False, False]


def test_a_nan_where_torch_has_a_number_fails(device, monkeypatch):
    x, y = np.float32([-3, -2, 4]), np.float32([2, 3, 0.5])
    program = build(lambda call, x, y: call("pow.Tensor_Tensor", x, y), x, y)
    nan_if_negative = "select(a, bitcast<f32>(bitcast<u32>(a) | 0x7fc00000u), a < 0.0)"
    break_kernel(monkeypatch, "aten.pow.Tensor_Tensor", nan_if_negative)
    report = wgtorch.verify(program, (x, y), device=device)
    assert report.first_failure.error.largest == INF
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["rows"][0]["non_finite"] == 1


def two_layers(scale):
    x = normal(4, 8)

    def function(call, x):
        hidden = call("mm", x, normal(8, 8, seed=1) * np.float32(scale), dtype="float16")
        return call("mm", hidden, normal(8, 8, seed=2), dtype="float32")

    return build(function, x), (x,)


@pytest.mark.parametrize(
    ("scale", "check", "words"), [(1e5, "plan", "overflows"), (1e-8, "outputs", "limit")]
)
def test_float16_that_overflows_or_vanishes_is_blamed(scale, check, words, device):
    if not device.target.f16:
        pytest.skip("without shader-f16, activations are float32")
    report = wgtorch.verify(*two_layers(scale), device=device)
    assert (report.first_failure.index, report.first_failure.failure.check) == (0, check)
    assert words in report.verdict


def test_fp16_verifies_without_shader_f16():
    device, model = open_device(strict=True, features=()), subject("transformer", "fp16")
    report = wgtorch.verify(model.program, model.inputs, device=device)
    assert not device.target.f16
    assert report.ok, report


def test_tolerances_can_be_set(device, monkeypatch):
    x = normal(50)
    program = build(lambda call, x: call("exp", x), x)
    break_kernel(monkeypatch, "aten.exp.default", "a * 1.0001")

    def passes(**settings):
        return wgtorch.verify(program, (x,), device=device, tolerance=Tolerance(**settings)).ok

    assert [passes(), passes(factor=30), passes(rtol=2e-4), passes(rtol=5e-5)] == [0, 1, 1, 0]
    assert [passes(atol=1), passes(atol=1, outputs=1e-5)] == [True, False]
    with pytest.raises(WgtorchError, match="rtol must be 0 or more"):
        Tolerance(rtol=NAN)


def test_tolerances_follow_from_reduction_length():
    program, find = subject("cnn").program, subject("cnn").find
    lengths = {"stem": 27, "depthwise": 9, "mean": 64, "sigmoid": 1, "head": 48}
    assert {
        name: reduction_length(program, program.chain[find(name)]) for name in lengths
    } == lengths
    assert rule_for(program, program.chain[find("mean")]).relative == (64 + 16 * 8) * 2**-24


def test_distance():
    expected = np.float32([3, 4, INF, NAN])
    assert distance(np.float32([3, 5, INF, NAN]), expected).relative == pytest.approx(0.2)
    assert distance(np.float32([3, 4, -INF, NAN]), expected).relative == INF
    assert distance(np.float32([3, 4, INF, 0]), expected).largest == INF


def test_a_failure_is_saved_as_a_program_that_shows_it(device, monkeypatch, tmp_path):
    model = subject("cnn", "fp16")
    with pytest.raises(WgtorchError, match="nothing failed"):
        wgtorch.verify(model.program, model.inputs, device=device).save_failure(tmp_path)
    with monkeypatch.context() as patch:
        break_kernel(patch, "et_vk.conv_with_clamp.default", "a * 1.001")
        wgtorch.verify(model.program, model.inputs, device=device).save_failure(tmp_path)
        program = wgtorch.load(tmp_path)
        inputs = safetensors.numpy.load_file(tmp_path / "inputs.safetensors")
        assert [call.source.module for call in program.chain] == ["stem"]
        assert not wgtorch.verify(program, inputs, device=device).ok
    with wgtorch.Runner(program, device) as runner:
        (expected,) = safetensors.numpy.load_file(tmp_path / "expected.safetensors").values()
        np.testing.assert_allclose(runner.run(**inputs)[0], expected, atol=1e-5)


def test_bad_inputs_are_errors(device):
    model = subject("transformer")
    with pytest.raises(WgtorchError, match=r"call 0 \(aten.embedding.default in embed\)"):
        wgtorch.verify(model.program, (np.full((1, 7), 50),), device=device)
    with pytest.raises(WgtorchError, match=r"shape \[1, 7\]"):
        wgtorch.verify(model.program, (np.zeros((1, 6), int),), device=device)
    assert "made up" in wgtorch.verify(model.program, device=device).notes[0]


def test_a_wrong_shape_in_the_module_is_blamed(device):
    module, x = Fn(lambda x: x.amax(0).sum()), torch.randn(3, 4)
    program = wgtorch.export(module, (x,))
    other = Fn(lambda x: x.amax(1).sum())
    report = wgtorch.verify(program, (x,), module=other, device=device)
    assert report.first_failure.index == 0
    assert "shape is [4], and the module's is [3]" in report.verdict


@pytest.mark.usefixtures("no_collector")
def test_memory_does_not_grow_with_the_chain(device):
    x = normal(256, 256)

    def peak(calls):
        def function(call, x):
            for _ in range(calls):
                x = call("_softmax", x, 1, False)
            return x

        program = build(function, x)
        tracemalloc.start()
        try:
            assert wgtorch.verify(program, (x,), device=device).ok
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(3)
    assert peak(40) < peak(4) + 4 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_false_alarm_on_the_traps(precision, shared, device):
    spec = importlib.util.spec_from_file_location("traps", shared / "traps.py")
    traps = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(traps)
    alarms = {}
    for name, make in {**traps.FLOAT32, **traps.FLOAT16}.items():
        torch.manual_seed(0)
        module, inputs = make()
        program = wgtorch.export(module.eval(), inputs, precision=precision)
        if not (report := wgtorch.verify(program, inputs, module=module, device=device)).ok:
            alarms[name] = report.verdict.partition(":")[0]
    # Each has an output with no finite element, which proves nothing.
    assert alarms == dict.fromkeys(
        ("infinity survives", "NaN survives relu and max"), "INCONCLUSIVE"
    )
