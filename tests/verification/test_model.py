"""The two-network example through verify, fp16, quantising, Pipeline and the commands."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import wgtorch
from examples import two_networks
from tests.cli.conftest import command  # noqa: F401
from wgtorch import WgtorchError
from wgtorch.cli.commands.verify_answers import WrongAnswer

PICTURE = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def modules():
    return two_networks.build()


@pytest.fixture(scope="module")
def model(modules):
    return two_networks.export(modules, PICTURE)


def scores(modules, picture):
    return modules["head"](modules["backbone"](picture)).detach().numpy()


def test_the_task_gives_torchs_answer(model, modules, device):
    with wgtorch.Pipeline(model, device) as classify:
        found = classify(Image.new("RGB", (50, 40), "white"))
    expected = torch.tensor(scores(modules, torch.ones(1, 3, 32, 32))[0]).softmax(0)
    by_label = {each.label: each.score for each in found}
    np.testing.assert_allclose([by_label[n] for n in model.metadata["labels"]], expected, atol=1e-6)


@pytest.mark.parametrize(("name", "layer"), [("backbone", "2"), ("head", "2")])
def test_verify_names_the_program_and_the_layer(model, modules, device, name, layer):
    assert wgtorch.verify(model, (PICTURE,), module=modules, device=device).ok
    changed = copy.deepcopy(modules)
    changed[name].get_submodule(layer).bias.data += 0.5
    report = wgtorch.verify(model, (PICTURE,), module=changed, device=device)
    assert not report
    assert report.verdict.startswith(f"FAILED: in program '{name}'")
    assert (list(report.programs)[-1], report.first_failure.module) == (name, layer)
    assert f"in program &#39;{name}&#39;" in report.to_html()
    both = WrongAnswer.of(report, "its answer differs too")
    assert both.verdict.endswith(report.verdict)
    assert (both.elsewhere, [*both.to_json()["programs"]]) == (report.elsewhere, [*report.programs])


def test_references_hold_every_program(model, modules, device, tmp_path):
    file = wgtorch.record_references(model, (PICTURE,), module=modules).save(tmp_path / "r")
    report = wgtorch.verify(model, references=file, device=device)
    assert [each.ok for each in report.programs.values()] == [True, True]
    with pytest.raises(WgtorchError, match="another program"):
        wgtorch.verify(model.programs["head"], references=file, device=device)


def test_each_program_is_calibrated_on_what_it_is_given(model, modules, device):
    loud = copy.deepcopy(modules)
    loud["backbone"][2].weight.data *= 1e6
    half = wgtorch.to_float16(two_networks.export(loud, PICTURE), [PICTURE])
    with wgtorch.Runner(half, device) as runner:
        np.testing.assert_allclose(runner.run(PICTURE)[0], scores(loud, PICTURE), rtol=1e-2)
    pinned = wgtorch.to_float16(model, [PICTURE], keep_float32=["head"])
    assert [next(iter(p.inputs.values())).dtype for p in pinned.programs.values()][1] == "float32"
    with pytest.raises(WgtorchError, match="must start with one of backbone, head"):
        wgtorch.to_float16(model, [PICTURE], keep_float32=["2"])


def test_the_commands_take_a_model(model, modules, command):  # noqa: F811
    model.save("two")
    np.save("x.npy", PICTURE.numpy())
    assert "backbone.output -> head.input" in command("inspect", "two").out
    assert (
        command("convert", "two", "--fp16", "--quantize", "int8", "-i", "x.npy", "-o", "q").status
        == 0
    )
    assert [each.is_quantized for each in wgtorch.load("q").programs.values()] == [False, True]
    assert command("run", "q", "-i", "x.npy", "-o", "y.npy").status == 0
    np.testing.assert_allclose(np.load("y.npy"), scores(modules, PICTURE), atol=2e-3)
    build = f"{two_networks.__file__}:build"
    assert command("verify", "q", "--model", build, "--json", "r.json").status == 0
    assert list(json.loads(Path("r.json").read_bytes())["programs"]) == ["backbone", "head"]
    timed = json.loads(command("bench", "two", "--runs", "2", "--json").out)
    assert {row["module"].partition(".")[0] for row in timed["dispatches"]} == {*model.programs}
