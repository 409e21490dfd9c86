"""Paths as people type them, and destinations that hold something else."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import wgtorch
from tests.program.samples import doubling, network, random


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    doubling((2,)).save("~/p")
    np.save(tmp_path / "home/x.npy", random(2))
    return tmp_path / "home"


@pytest.mark.parametrize(
    "words",
    [
        "~/p -i ~/x.npy -o ~/y.npy",
        "~/p -i=~/x.npy -o=~/y.npy",
        "~/p -i~/x.npy -o~/y.npy",
        "--output=~/y.npy --input-file=input0=~/x.npy ~/p",
    ],
)
def test_a_tilde_is_the_home_folder(command, home, words):
    words = words.replace("input0", wgtorch.load("~/p").input_names[0])
    assert command("run", *words.split()).status == 0
    np.testing.assert_array_equal(np.load(home / "y.npy"), 2 * np.load(home / "x.npy"))
    assert os.listdir() == ["home"]


def test_bundles_and_references_go_to_the_home_folder_too(home, device, monkeypatch):
    monkeypatch.chdir(home.parent)
    program = wgtorch.load("~/p")
    wgtorch.record_references(program).save("~/r.safetensors")
    assert wgtorch.verify(program, references="~/r.safetensors", device=device).ok
    assert wgtorch.bundle(program, "~/site", demo=False).folder == home / "site"
    assert os.listdir() == ["home"]


def test_a_folder_that_is_called_tilde_can_be_named(command, home):
    doubling((3,)).save("./~/p")
    assert command("inspect", "./~/p", "--json").json["inputs"][0]["shape"] == [3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("export absent.py:net -o=", "-o is empty"),
        ("export absent.py:net -o file/p", "file is not a folder"),
        ("convert absent --fp16 -o file", "is a file, not a folder"),
        ("bundle absent -o file", "is a file, not a folder"),
        ("run absent -o file/y.npy", "file is not a folder"),
        ("verify absent --html .", "it is a folder"),
        ("bench absent --trace file/trace.json", "file is not a folder"),
    ],
)
def test_a_bad_destination_is_named_before_anything_is_loaded(command, words, message):
    Path("file").touch()
    finished = command(*words.split())
    assert finished.status == 2
    assert message in finished.err


@pytest.mark.parametrize(
    "words",
    [
        "run p -i a.png -o a.png",
        "run p -i image=a.png -o p/../a.png",
        "generate p -i a.png -o a.png",
        "verify p --json p/program.json",
        "verify p/program.json --save-references p/weights.bin",
        "verify p --model hf:. --save-references model.safetensors",
        "verify p --model m.py:net --weights model.safetensors --save-references model.safetensors",
        "bench p --trace p/program.json",
    ],
)
def test_no_output_replaces_what_the_command_reads(command, words):
    doubling((2,)).save("p")
    for name in ("a.png", "model.safetensors"):
        Path(name).write_text("mine")
    finished = command(*words.split())
    assert finished.status == 2
    assert "which this command reads" in finished.err


def test_outputs_replace_earlier_ones_but_not_each_other(command):
    doubling((2,)).save("p")
    np.save("x.npy", random(2))
    assert [command("run", "p", "-i", "x.npy", "-o", "p/y.npy").status for _ in range(2)] == [0, 0]
    assert "would both write" in command("verify", "p", "--json", "r", "--html", "./r").err


@pytest.mark.parametrize("text", ['{"talks": []}', "[]", "notes"])
def test_a_program_never_replaces_another_tools_file(tmp_path, text):
    (tmp_path / "program.json").write_text(text)
    with pytest.raises(wgtorch.WgtorchError, match="is not a program"):
        doubling((2,)).save(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"program.json": text}


def test_a_saved_failure_replaces_only_an_earlier_one(command):
    network(dtype="float16").save("p")
    original = Path("p/program.json").read_bytes()
    words = "verify", "p", "--rtol", "1e-12", "--atol", "1e-12", "--save-failure"
    assert "has its own program.json" in command(*words, "p").err
    assert Path("p/program.json").read_bytes() == original
    assert [command(*words, "failure").status for _ in range(2)] == [1, 1]


def test_help_shows_switches_without_a_value(command):
    for words in ("--help", "export --help", "bundle --help"):
        assert "bool" not in command(*words.split()).out.lower()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
def test_names_that_are_not_utf8(command):
    name = os.fsdecode(b"caf\xe9")
    Path(name).mkdir()
    Path(f"{name}/{name}.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x).relu()\n"
        "net = Net(4, 2, bias=False)"
    )
    weight, x = random(2, 4), random(1, 4)
    for file, arrays in (("w", {"weight": weight}), ("x", {"x": x})):
        Path(f"{name}/{file}.safetensors").write_bytes(safetensors.numpy.save(arrays))
    for words in (
        "export @/@.py:net --weights @/w.safetensors -i @/x.safetensors -o @/@",
        "convert @/@ --fp16 --calibration @/x.safetensors -o @/half",
        "inspect @/@ --calls --json",
        "run @/@ -i @/x.safetensors -o @/@.npy --json",
        "verify @/@ --json @/@.json --html @/@.html --save-references @/r.safetensors",
        "verify @/@ --references @/r.safetensors --json -",
        "bundle @/@ --references @/r.safetensors -o @/site",
    ):
        finished = command(*words.replace("@", name).split())
        assert finished.status == 0, (words, finished.err)
        if words.endswith(("--json", "--json -")):
            assert finished.json
    np.testing.assert_allclose(np.load(f"{name}/{name}.npy"), (x @ weight.T).clip(0), atol=1e-6)
