"""Differences that a norm over the whole output, or pairing by position, would not show."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import wgtorch
from tests.marks import slow
from tests.verification.models import Fn, build, subject
from wgtorch import WgtorchError
from wgtorch.reference.distance import distance, mask_floor
from wgtorch.reference.samples import synthetic_inputs
from wgtorch.verification.recorded import load_references

both_precisions = pytest.mark.parametrize("precision", ["fp32", slow("fp16")])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def verdicts(program, x, module, device):
    """With the module itself, and with references that were recorded from it."""
    references = wgtorch.record_references(program, x, module=module)
    return [
        wgtorch.verify(program, x, module=module, device=device).ok,
        wgtorch.verify(program, references=references, device=device).ok,
    ]


@pytest.mark.parametrize("mask", [-1e3, -1e4, -1e9, float(np.finfo("float32").min)])
@pytest.mark.parametrize("masked", [1, 90])
def test_a_mask_hides_nothing_from_the_distance(mask, masked):
    logits = np.linspace(-3, 3, 100, dtype="float32")
    expected, actual = (np.where(np.arange(100) < masked, mask, x) for x in (logits, logits * 1.1))
    assert distance(actual, expected).relative == pytest.approx(0.1)
    assert distance(np.where(expected == mask, mask / 2, expected), expected).relative == 0.5


def test_only_masks_are_taken_for_masks():
    assert mask_floor(np.abs(np.random.default_rng(0).normal(0, 1e6, 100))) == np.inf
    assert mask_floor(np.float32([1, 1e-6, 1e-9])) == np.inf
    assert 2 < mask_floor(np.float32([1, 2, 1e4, 2e4, 1e9])) < 1e4


@both_precisions
def test_a_temperature_behind_a_mask(precision, device):
    linear, hidden, x = nn.Linear(8, 20), torch.arange(20) == 3, torch.randn(2, 8)

    def module(last):
        return nn.Sequential(linear, Fn(lambda y: last(y.masked_fill(hidden, -1e9))))

    program = wgtorch.export(module(lambda y: y), x, precision=precision)
    cooled = module(lambda y: torch.where(hidden, y, y / 0.9))
    assert verdicts(program, x, module(lambda y: y), device) == [True, True]
    assert verdicts(program, x, cooled, device) == [False, False]


@both_precisions
def test_one_wrong_pixel(precision, device):
    layer, x = nn.Conv2d(1, 1, 1), torch.randn(1, 1, 1024, 1024)
    nn.init.ones_(layer.weight)
    spot = torch.zeros_like(x)
    spot[0, 0, 70, 9] = 0.8
    program = wgtorch.export(layer, x, precision=precision)
    assert wgtorch.verify(program, x, module=layer, device=device).ok
    spotted = nn.Sequential(layer, Fn(lambda y: y + spot))
    references = wgtorch.record_references(program, x, module=spotted)
    for given in ({"inputs": x, "module": spotted}, {"references": references}):
        report = wgtorch.verify(program, **given, device=device)
        assert report.outputs[0].error.relative < report.outputs[0].limit
        assert "1 of 1,048,576 elements are out of tolerance; at [0, 0, 70, 9]" in report.verdict


def test_scores_beside_coordinates(device):
    x, gain = torch.rand(6, 4) * torch.tensor([300, 300, 300, 0.1]), torch.tensor([1, 1, 1, 1.1])
    program = wgtorch.export(Fn(torch.abs), x)
    assert not wgtorch.verify(program, x, module=Fn(lambda x: x.abs() * gain), device=device).ok


def test_dictionaries_are_paired_by_key(device):
    def module(pack):
        return Fn(lambda x: pack(x.tanh(), x.exp()))

    x = torch.randn(5)
    program = wgtorch.export(module(lambda a, b: {"a": a, "b": b}), x)
    assert verdicts(program, x, module(lambda a, b: {"b": b, "a": a}), device) == [True, True]
    assert verdicts(program, x, module(lambda a, b: {"b": a, "a": b}), device) == [False, False]
    assert wgtorch.verify(program, x, module=module(lambda a, b: (a, b)), device=device).ok
    with pytest.raises(WgtorchError, match=r"returns \['a', 'c'\], but .* \['a', 'b'\]"):
        wgtorch.verify(program, x, module=module(lambda a, b: {"a": a, "c": b}), device=device)


@both_precisions
def test_autocast_around_verify_is_no_alarm(precision, device):
    model = subject("cnn", precision)
    with torch.autocast("cpu", torch.bfloat16):
        assert verdicts(model.program, model.inputs, model.module, device) == [True, True]
        assert torch.is_autocast_enabled("cpu")


def test_nan_on_both_sides_is_not_a_match(device):
    module, x = Fn(lambda x: x * 2), torch.full((4,), torch.nan)
    with pytest.raises(AssertionError, match="nothing was compared in output 'output'"):
        wgtorch.assert_verifies(module, (x,), device=device)
    report = wgtorch.verify(wgtorch.export(module, (x,)), (x,), module=module, device=device)
    assert report.verdict.startswith("INCONCLUSIVE")
    assert not any([report.ok, report, report.to_json()["ok"], report.failed])
    assert [row.result for row in report.rows] == ["nothing finite"]
    x[0] = 1
    report = wgtorch.assert_verifies(module, (x,), device=device)
    assert report.verdict.startswith("OK")
    assert "3 of 4 elements that are NaN" in report.notes[0]


def test_made_up_masks_hide_something(device):
    class Pooled(nn.Module):
        def forward(self, x, attention_mask, key_padding_mask):
            return (x * attention_mask).sum(1), x.masked_fill(key_padding_mask, 0).sum(1)

    class Heedless(Pooled):
        def forward(self, x, attention_mask, key_padding_mask):
            return super().forward(x, attention_mask.clamp(min=1), key_padding_mask)

    inputs = torch.randn(3, 6), torch.ones(3, 6).long(), torch.zeros(3, 6).bool()
    program = wgtorch.export(Pooled(), inputs)
    _, attended, padded = synthetic_inputs(program)
    assert attended[:, [0, -1]].tolist() == [[1, 0]] * 3
    assert padded[:, [0, -1]].tolist() == [[False, True]] * 3
    assert not wgtorch.verify(program, module=Heedless(), device=device).ok


def test_a_mask_makes_no_near_tie(tmp_path):
    x = np.float32([[0, 1, 2]])

    def function(call, x):
        return call("argmax", call("add.Tensor", call("exp", x), np.float32([-1e9, 0, 0])), 1)

    program = build(function, x)
    references = wgtorch.record_references(program, (x,))
    assert program.output_ids[0] in references.drift
    for each in (references, replace(references, element_drift=None)):
        loaded = load_references(each.save(tmp_path / "saved"), program)
        assert loaded.element_drift == each.element_drift


def test_a_folded_batch_norm_is_named(device):
    model = subject("cnn")
    changed = copy.deepcopy(model.module)
    changed.norm.running_mean += 0.1
    report = wgtorch.verify(model.program, model.inputs, module=changed, device=device)
    assert "in stem (Conv2d) + norm (BatchNorm2d), models.py" in report.verdict


def test_a_layer_of_a_sequential_is_named_by_type_and_place(device):
    module, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(1, 3)
    program = wgtorch.export(module, x)
    assert repr(program) == "<Program (input: float32 [1, 3]) -> (output: float32 [1, 2]), 3 calls>"
    nn.init.ones_(module[2].bias)
    assert (
        " in layer 2 (Linear)" in wgtorch.verify(program, x, module=module, device=device).verdict
    )
