"""Files that the first release wrote open whole, and give the results that it gave."""

import importlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import wgtorch
from wgtorch.cli import main
from wgtorch.program.origin import Origin
from wgtorch.runtime.gpu import tuning_file

STORED = Path(__file__).with_name("version-1")
TENSORS = dict(np.load(STORED / "tensors.npz"))


def unpickled(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    ("opened", "tolerance"),
    [
        (lambda: wgtorch.load(STORED / "fp32"), 1e-6),
        (lambda: wgtorch.load(STORED / "fp16"), 2e-3),
        (lambda: unpickled("program"), 1e-6),
    ],
)
def test_programs_run(opened, tolerance, device):
    with wgtorch.Runner(opened(), device) as runner:
        (result,) = runner.run(TENSORS["input"])
    np.testing.assert_allclose(result, TENSORS["expected"], atol=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_programs_are_written_as_they_were(precision, tmp_path):
    wgtorch.load(STORED / precision).save(tmp_path)
    for name in ("program.json", "weights.bin"):
        assert (tmp_path / name).read_bytes() == (STORED / precision / name).read_bytes()


def test_references_verify_their_program(device):
    program = wgtorch.load(STORED / "fp32")
    references = STORED / "references.safetensors"
    assert wgtorch.verify(program, references=references, device=device).ok


def test_a_tuning_file_still_chooses_kernels(device, tmp_path, monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE", str(tmp_path))
    shutil.copy(STORED / "tuning.json", tuning_file.path(device.info))
    choices = json.loads((STORED / "tuning.json").read_bytes())["choices"]
    with wgtorch.Runner(wgtorch.load(STORED / "fp32"), device) as runner:
        kernels = {dispatch.key: dispatch.kernel for dispatch in runner.plan.dispatches}
    assert choices.items() <= kernels.items()


@pytest.mark.parametrize(
    "path",
    [
        "wgtorch.ops.core.registry.OPERATORS",
        "wgtorch.ops.operator",
        "wgtorch.program.passes.optimise",
    ],
)
def test_documented_import_paths_resolve(path):
    module, _, name = path.rpartition(".")
    assert hasattr(importlib.import_module(module), name)


@pytest.mark.parametrize(
    "own",
    [
        {"generation": 3, "task": "sorting", "quantization": "none", "origin": "our lab"},
        {"generation": {"context": 8}, "task": {"answer": "42"}, "quantization": {"bits": 8}},
        {"image": {"edges": "sharp", "size": "A4"}, "origin": {"parameters": 1200}},
    ],
)
def test_keys_that_were_free_are_still_the_authors(own, tmp_path, capsys):
    folder = shutil.copytree(STORED / "fp32", tmp_path / "program")
    document = json.loads((folder / "program.json").read_bytes())
    (folder / "program.json").write_text(json.dumps(document | {"metadata": own}))
    np.save(tmp_path / "x.npy", TENSORS["input"])
    for command, *options in (
        ["inspect"],
        ["bench", "--runs", "1"],
        ["bundle", "-o", tmp_path / "site"],
        ["run", "-i", tmp_path / "x.npy"],
        ["convert", "--fp16", "--calibration", tmp_path / "x.npy", "-o", tmp_path / "half"],
    ):
        assert main([command, *map(str, (folder, *options))]) == 0, capsys.readouterr().err
    if isinstance(own.get("origin"), dict):
        assert Origin.of(wgtorch.load(folder)) == Origin()
    assert "generates" not in repr(wgtorch.load(folder))
    assert own.items() <= wgtorch.load(tmp_path / "half").metadata.items()
