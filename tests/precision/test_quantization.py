import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import wgtorch
from tests.marks import slow
from tests.precision.quantizable import sentence, tied
from tests.precision.test_levels import normal, relative
from wgtorch import Builder, Runner, WgtorchError, quantize
from wgtorch.cli import main
from wgtorch.exporter.lower.base_opset.narrowing import to_base
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.ops.quantized import EMBEDDING, LINEAR, NAMES
from wgtorch.precision.conversion import Quantization
from wgtorch.precision.simulation import run
from wgtorch.program.model import Source
from wgtorch.reference.flow import Flow
from wgtorch.web.bundle import precision_of


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.given, self.kept = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
        self.hidden = torch.nn.Buffer(torch.zeros(3, 32))

    def forward(self, x):
        self.hidden.copy_((self.given(x) + self.kept(self.hidden)).tanh())
        return self.hidden * 2


def in_torch(program, x):
    return run(Flow(program), [np.asarray(x)], lambda index, tensor: tensor)[0].numpy()


def bits_by_module(program):
    calls = (call for call in program.chain if call.name in NAMES)
    return {c.source.module: program.values[c.args[3 + (c.name == LINEAR)]].value for c in calls}


def stored(program):
    return sum(array.nbytes for array in Flow(program).constants.values())


def said(program):
    return " ".join(Quantization.of(program).describe())


def stack(*widths, gains=None, rows=64):
    """Linear layers side by side, each on its own part of the input, and the sum of them."""
    builder = Builder()
    x, total = builder.input("x", (rows, sum(widths))), None
    parts = builder.call("aten.split_with_sizes_copy.default", x, widths, 1)
    for n, part in enumerate(parts):
        weight = builder.constant(normal(16, widths[n], seed=n) * (gains or {}).get(n, 1))
        y = builder.call("aten.linear.default", part, weight, source=Source(f"l{n}"))
        total = y if total is None else builder.call("aten.add.Tensor", total, y)
    return builder.build(total)


@pytest.mark.parametrize(
    ("precision", "scheme", "loss", "size"),
    [slow("fp32", "int8", 0.01, 0.32), ("fp16", "int4", 0.15, 0.2)],
)
def test_export_runs_and_verifies(precision, scheme, loss, size, device, tmp_path):
    module, program = tied(precision, scheme)
    program = wgtorch.load(program.save(tmp_path))
    body = dict.fromkeys(("gate", "up", "down"), int(scheme[-1]))
    assert bits_by_module(program) == {"table": 8, "head": 8, **body}
    assert stored(program) < size * stored(tied()[1])
    assert precision_of(program) == precision
    with Runner(program, device) as runner:
        for ids in (sentence(16), sentence(1), sentence(5)):
            error = relative(runner.run(ids)[0], module(ids).detach().numpy())
            assert 0 < error < loss
    assert Quantization.of(program).error == pytest.approx(error, rel=0.1)
    assert "1 example sample" in said(program)

    report = wgtorch.verify(
        program, sentence(5), module=module, device=device, repeats=1, sizes={"length": 5}
    )
    assert report.ok, report
    assert report.outputs[0].limit == (2e-2 if precision == "fp16" else 1e-3)
    (noted,) = re.findall(r"Quantised weights put output \S+ (\S+)", str(report))
    assert float(noted) == pytest.approx(error, rel=0.05)


@pytest.fixture(scope="module")
def fixed():
    module, _ = tied()
    return module, wgtorch.export(module, sentence(5), quantize="int4", check=False)


def test_verify_blames_a_kernel_whose_error_is_far_below_the_rounding(fixed, device, monkeypatch):
    module, program = fixed
    sound = OPERATORS[LINEAR]

    def faulty(graph, *arguments):
        result = sound.lowering(graph, *arguments)
        return graph.pointwise("mul", "a * 1.002", [result]) if arguments[-1] == 4 else result

    monkeypatch.setitem(OPERATORS, LINEAR, replace(sound, lowering=faulty))
    row = wgtorch.verify(program, sentence(5), module=module, device=device).first_failure
    assert (row.module, row.failure.check) == ("gate", "alone")


def test_verify_blames_weights_that_are_further_off_than_rounding(fixed, device):
    module, program = copy.deepcopy(fixed[0]), fixed[1]
    references = wgtorch.record_references(program, sentence(5), module=module)
    assert wgtorch.verify(program, references=references, device=device).ok
    module.up.weight.data *= 2
    row = wgtorch.verify(program, sentence(5), module=module, device=device).first_failure
    assert (row.module, row.failure.check) == ("up", "module")
    assert "quantising moves it by about" in row.describe()

    unsourced = replace(program, chain=tuple(replace(c, source=None) for c in program.chain))
    assert wgtorch.verify(unsourced, sentence(5), module=fixed[0], device=device).ok
    assert not wgtorch.verify(unsourced, sentence(5), module=module, device=device).ok
    with pytest.raises(WgtorchError, match="an output differs from the module's"):
        wgtorch.record_references(program, sentence(5), module=module)


def test_calibration_at_several_sizes_lowers_the_loss():
    module, program = tied()
    samples, steps = (sentence(16 - n % 3, seed=n) for n in range(1, 25)), []
    fitted = quantize(program, "int4", samples, progress=lambda *step: steps.append(step))
    expected = module(sentence(16)).detach().numpy()
    plain, better = (
        relative(in_torch(p, sentence(16)), expected) for p in (quantize(program, "int4"), fitted)
    )
    assert better < 0.9 * plain
    assert steps == [(n, 4) for n in range(5)]
    assert "4 calibration samples" in said(fitted)


def test_an_fp16_program_is_quantised_too():
    module, half = tied("fp16")
    program = quantize(half, "int8")
    assert precision_of(program) == "fp16"
    assert relative(in_torch(program, sentence(9)), module(sentence(9)).detach().numpy()) < 0.01


def test_state_is_carried_through_calibration(device):
    torch.manual_seed(0)
    module, chunks = Recurrent(), list(torch.randn(6, 3, 32))
    program = wgtorch.export(module, chunks[0], quantize="int8", calibration=chunks, check=False)
    assert bits_by_module(program) == {"given": 8, "kept": 8}
    with Runner(program, device) as runner, torch.no_grad():
        errors = [relative(runner.run(x)[0], module(x).numpy()) for x in chunks[:4]]
    assert Quantization.of(program).error == pytest.approx(max(errors), rel=0.01)
    assert max(errors) < 0.01


def test_the_costliest_layer_is_named_and_int4_keeps_it_in_8_bits():
    program = stack(256, 32, 256, 256, gains={1: 100})
    assert Quantization.of(quantize(program, "int8")).costliest[0] == [
        "l1",
        pytest.approx(1, abs=0.01),
    ]
    narrow = quantize(program, "int4")
    assert bits_by_module(narrow) == {"l0": 4, "l1": 8, "l2": 4, "l3": 4}
    assert "Kept the weights of l1 in 8 bits" in said(narrow)
    assert set(bits_by_module(quantize(stack(256, 32, 256, 256), "int4")).values()) == {4}


def test_every_form_of_a_product_shares_one_array():
    builder, weight = Builder(), normal(40, 40)
    rows, columns = builder.constant(weight), builder.constant(weight.T)
    x = builder.call("aten.embedding.default", rows, builder.input("ids", (3,), "int64"))
    x = builder.call("aten.mm.default", x, builder.call("et_vk.prepack.default", columns))
    x = builder.call("aten.mm.default", x, builder.call("aten.permute_copy.default", rows, [1, 0]))
    original = builder.build(
        builder.call("aten.addmm.default", builder.constant(weight[0]), x, columns)
    )
    program, ids = quantize(original, "int8"), np.array([0, 39, 7])
    assert [call.name for call in program.chain] == [EMBEDDING, *[LINEAR] * 3]
    assert stored(program) == 40 * (64 + 4) + 4 * 40
    assert relative(in_torch(program, ids), in_torch(original, ids)) < 0.02


def test_what_stays_as_floats_is_reported():
    program = quantize(stack(64, 8, 64, 64, gains={2: np.inf}), "int4", keep_float32=["l3"])
    assert bits_by_module(program) == {"l0": 4}
    for reason in (
        "l1 as floats: rows so short",
        "l2 as floats: some weights are inf",
        "l3 as floats: pinned",
    ):
        assert reason in said(program)

    builder = Builder()
    weight = builder.constant(normal(64, 64))
    y = builder.call("aten.linear.default", builder.input("x", (64, 64)), weight)
    with pytest.raises(WgtorchError, match=r"nothing to quantise.*other calls read the same"):
        quantize(builder.build(builder.call("aten.add.Tensor", y, weight)), "int8")


def test_what_is_refused(fixed):
    module, program = tied()
    with pytest.raises(WgtorchError, match="'int8' or 'int4', not 'int2'"):
        wgtorch.export(module, sentence(5), quantize="int2")
    with pytest.raises(WgtorchError, match="base operator set has no quantised weights"):
        wgtorch.export(module, sentence(5), quantize="int8", opset="base")
    with pytest.raises(WgtorchError, match=LINEAR):
        to_base(fixed[1])
    with pytest.raises(WgtorchError, match="already quantised"):
        quantize(fixed[1], "int8")
    with pytest.raises(WgtorchError, match="at least one sample"):
        quantize(program, "int8", [])
    with pytest.raises(WgtorchError, match="from 1 to 16"):
        quantize(program, "int8", [sentence(17)])


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", sentence(9))
    tied()[1].save("single")
    assert (
        main(
            [
                "convert",
                "single",
                "--quantize",
                "int4",
                "--fp16",
                "--calibration",
                "ids.npy",
                "-o",
                "small",
            ]
        )
        == 0
    )
    out = " ".join(capsys.readouterr().out.split())
    for line in (
        "table in 8 bits",
        "layers that cost most",
        "1 calibration sample",
        "fp16 changes",
    ):
        assert line in out
    assert (
        main(
            [
                "export",
                "tests.precision.quantizable:Tied",
                "-i",
                "ids.npy",
                "--quantize",
                "int8",
                "-o",
                "new",
            ]
        )
        == 0
    )
    assert set(bits_by_module(wgtorch.load("new")).values()) == {8}
    assert main(["convert", "single", "--quantize", "int8", "--opset", "base", "-o", "base"]) != 0
    assert "no quantised weights" in capsys.readouterr().err


@pytest.mark.slow
def test_what_smollm2_loses():
    from scripts.benchmarks.quantisation import measure

    int8, int4, calibrated = measure()
    assert int8.divergence <= 0.005
    assert int4.divergence <= 0.27
    assert calibrated.divergence <= 0.20
    assert max(int4.megabytes, calibrated.megabytes) <= 100
