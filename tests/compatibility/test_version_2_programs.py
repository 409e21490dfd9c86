"""Files that the second release wrote open whole, and give the results that it gave."""

import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import wgtorch
from wgtorch.runtime.gpu import tuning_file

STORED = Path(__file__).with_name("version-2")
RUNNING = STORED / "running"
"""An int4 layer on a number of rows that varies, with a running total as its state."""
GIVEN = {
    "embedding": "good good bad",
    "spans": "Ann Lee in Paris",
    "labels": STORED / "picture.png",
    "boxes": STORED / "picture.png",
}


@pytest.mark.parametrize(
    "opened",
    [
        lambda: wgtorch.load(RUNNING),
        lambda: pickle.loads((STORED / "running.pickle").read_bytes()),
    ],
)
def test_a_program_runs_on_from_its_state(opened, device):
    with np.load(STORED / "running.npz") as tensors, wgtorch.Runner(opened(), device) as runner:
        for step in range(3):
            (result,) = runner.run(tensors[f"input{step}"])
            np.testing.assert_allclose(result, tensors[f"output{step}"], atol=1e-5)


@pytest.mark.parametrize("name", ["running", "labels", "spans"])
def test_programs_are_written_as_they_were(name, tmp_path):
    wgtorch.load(STORED / name).save(tmp_path)
    for file in (STORED / name).iterdir():
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def test_references_verify_every_step(device):
    references = STORED / "running.safetensors"
    report = wgtorch.verify(wgtorch.load(RUNNING), references=references, device=device)
    assert report.ok
    assert len(report.others) == 2


def test_a_tuning_file_still_chooses_kernels(device, tmp_path, monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE", str(tmp_path))
    shutil.copy(STORED / "tuning.json", tuning_file.path(device.info))
    choices = json.loads((STORED / "tuning.json").read_bytes())["choices"]
    with wgtorch.Runner(wgtorch.load(RUNNING), device) as runner:
        tiers = runner.plan.tiers
    assert choices
    assert choices.items() <= {(d.key, d.kernel) for tier in tiers for d in tier.dispatches}


@pytest.mark.parametrize("task", GIVEN)
def test_a_task_gives_the_same_answer(task, device):
    expected = json.loads((STORED / "answers.json").read_bytes())[task]
    with wgtorch.Pipeline(wgtorch.load(STORED / task), device) as pipeline:
        found = pipeline(GIVEN[task])
    found = found.tolist() if task == "embedding" else [asdict(each) for each in found]
    assert found == [pytest.approx(each, abs=1e-5) for each in expected]
