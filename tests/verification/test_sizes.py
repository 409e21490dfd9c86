"""Verifying programs whose sizes vary."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.export import Dim

import wgtorch
from tests.exporter.varying_models import MODELS, build
from tests.operators.variable import size
from tests.runtime.programs import Net, noise
from tests.verification.models import Subject, with_argument
from wgtorch import WgtorchError
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.ops.core.sizes import example, largest
from wgtorch.reference.samples import MADE_UP
from wgtorch.runtime.gpu.loaded import LoadedPlan
from wgtorch.verification import calling

SHAPES = {"x": {1: Dim("length", min=1, max=20)}, "gain": None}
TRIED = "length=1; length=5; length=20"


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x, gain):
        return (self.mix(x) * torch.arange(x.shape[1])[:, None].cos()).mean(1) * gain


@pytest.fixture(scope="module")
def pooled():
    torch.manual_seed(0)
    module, inputs = Pooled(), (torch.randn(2, 3, 4), torch.randn(4))
    return Subject(module, inputs, wgtorch.export(module, inputs, dynamic_shapes=SHAPES))


def averaging():
    """The mean's input is not the program's, so its shape does not show the size."""
    net = Net()
    x = net.input("x", (size("length", 1, 20, 3), 4))
    return net.build([net.op("mean.dim", net.op("mm", x, net.op("permute_copy", x, [1, 0])), [])])


def test_without_inputs_three_sizes_are_tried_on_one_trace(pooled, device, monkeypatch):
    traces, capture, steps = [], calling.capture, []
    monkeypatch.setattr(calling, "capture", lambda *args: traces.append(1) or capture(*args))
    report = wgtorch.verify(
        pooled.program, module=pooled.module, device=device, progress=lambda *n: steps.append(n)
    )
    assert report.verdict.endswith(f"match eager torch and the module at {TRIED}."), report
    assert len(traces) == len(report.notes) == 1
    assert steps[-1] == (len(steps), len(steps))
    row = pooled.find("mix")
    for each in (*report.others, report):
        assert each.rows[row].shape == (2, each.sizes["length"], 4)
        assert {check.check for check in each.rows[row].checks} >= {"alone", "module"}
    data = json.loads(json.dumps(report.to_json()))
    assert [each["sizes"]["length"] for each in (*data["others"], data)] == [1, 5, 20]
    for text in (str(report), report.to_html()):
        assert "At length=5, no call fails" in text
        assert "At length=20, output" in text
    assert pickle.loads(pickle.dumps(report)) == report


def test_inputs_set_the_size_in_any_order_and_stale_weights_are_blamed(pooled, device):
    position, named = pooled.find("mix"), {"gain": torch.randn(4), "x": torch.randn(2, 7, 4)}
    stale = with_argument(pooled.program, position, 1, lambda weight: weight * 1.02)
    report = wgtorch.verify(stale, named, module=pooled.module, device=device)
    assert report.verdict.startswith(f"FAILED: at length=7, call {position} ")
    assert [row.result for row in report.failures] == ["fails module"]
    assert not report.others


def test_a_graph_that_torch_exported_stands_for_the_module(pooled, device):
    graph = torch.export.export(pooled.module, pooled.inputs, dynamic_shapes=SHAPES)
    half = wgtorch.export(graph, precision="fp16")
    report = wgtorch.verify(half, module=graph, device=device, sizes=dict.fromkeys(half.sizes, 1))
    assert report.ok, report
    assert "module" in {check.check for check in report.rows[-1].checks}


@pytest.mark.parametrize(("kept", "passes"), [(largest, {20}), (example, set())])
def test_a_kernel_that_keeps_one_size_is_blamed(kept, passes, device, monkeypatch, tmp_path):
    program, mean = averaging(), OPERATORS["aten.mean.dim"]

    def stale(graph, x, *rest):
        total = OPERATORS["aten.sum.dim_IntList"].lowering(graph, x, *rest)
        return graph.pointwise("div", "a / f32(b)", [total, kept(x.size)])

    monkeypatch.setitem(OPERATORS, mean.name, replace(mean, lowering=stale))
    assert wgtorch.verify(program.specialise(length=5), device=device).ok
    report = wgtorch.verify(program, device=device)
    assert report.verdict.startswith("FAILED: at length=1, call 2 (aten.mean.dim)")
    assert "stale size" in report.verdict
    assert {other.sizes["length"] for other in report.others if other.ok} == passes
    assert "At length=5, call 2 fails plan" in str(report)

    folder = report.save_failure(tmp_path)
    inputs = safetensors.numpy.load_file(folder / "inputs.safetensors")
    again = wgtorch.verify(wgtorch.load(folder), inputs, device=device)
    assert (len(again.rows), again.ok, again.sizes) == (1, False, {"length": 1})


def test_reading_past_an_input_shows_although_a_new_buffer_holds_zeros(device, monkeypatch):
    net = Net()
    program = net.build([net.op("sum.dim_IntList", net.input("x", (size("n", 1, 9),)), [0])])
    write = LoadedPlan.write_sizes
    monkeypatch.setattr(
        LoadedPlan, "write_sizes", lambda self, fit: write(self, self.fitter.fit({"n": 9}))
    )
    report = wgtorch.verify(program, noise(4), device=device)
    assert report.first_failure.result == "fails plan"


def test_references_hold_one_size(device, tmp_path):
    program = averaging()
    path = wgtorch.record_references(program, sizes={"length": 7}).save(tmp_path / "saved")
    report = wgtorch.verify(program, references=path, device=device)
    assert (report.ok, report.sizes) == (True, {"length": 7})
    with pytest.raises(WgtorchError, match="another program"):
        wgtorch.verify(program.specialise(length=7), references=path, device=device)


@pytest.mark.parametrize(
    ("inputs", "sizes", "message"),
    [
        (None, {"length": 21}, "'length' must be a whole number from 1 to 20"),
        (None, {"width": 2}, "no size 'width': its sizes are length"),
        (np.ones((2, 4)), {"length": 3}, "given as 3, but the inputs make it 2"),
        (np.ones((21, 4)), None, "'x' has shape .* axis 0 must be length, from 1 to 20"),
    ],
)
def test_sizes_that_do_not_fit(inputs, sizes, message, device):
    with pytest.raises(WgtorchError, match=message):
        wgtorch.verify(averaging(), inputs, sizes=sizes, device=device)


def test_assert_verifies_goes_beyond_the_example(device):
    class Frozen(nn.Module):
        def forward(self, x):
            length = x.shape[0]
            return x / (length if isinstance(length, int) else 3)

    shapes = ({0: Dim("n", min=1, max=9)},)
    with pytest.raises(AssertionError, match="FAILED: at n=1"):
        wgtorch.assert_verifies(
            Frozen(), (torch.randn(3),), dynamic_shapes=shapes, device=device, check=False
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_whole_models_raise_no_false_alarm(name, device):
    subject = build(name, "tiny")
    program = subject.export()
    for each in (program, wgtorch.to_float16(program, [subject.example])):
        report = wgtorch.verify(each, module=subject.module, device=device)
        assert report.verdict.startswith("OK"), report
        assert len(report.others) == 2
        assert report.notes == (MADE_UP,)
