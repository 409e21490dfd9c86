import os
import subprocess
import sys

import numpy as np
import pytest

from tests.program.samples import doubling, edit, network
from wgtorch.ops.core.registry import OPERATORS

COMMANDS = "export run verify convert inspect bench tune devices bundle serve"

# None in sys.modules makes an import fail, as in a plain installation.
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from wgtorch import *
from wgtorch.cli import main
sys.exit(main())
"""


def without_torch(*arguments, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "NODEVICE_SELECT"}
    command = [sys.executable, "-c", WITHOUT_TORCH, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=inherited | environment)


@pytest.mark.parametrize("name", COMMANDS.split())
def test_every_command_has_help_and_refuses_unknown_options(command, name):
    assert command(name, "--help").status == 0
    assert command(name, "--nonsense").status == 2


def test_starting_imports_neither_torch_nor_a_driver():
    code = "import sys, wgtorch.cli; print(*{'torch', 'wgpu'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


@pytest.mark.usefixtures("command")
def test_run_needs_no_torch_and_prints_no_driver_noise():
    doubling((2,)).save("p")
    np.save("x.npy", np.ones(2, np.float32))
    finished = without_torch("run", "p", "-i", "x.npy", "-o", "y.npy")
    assert finished.returncode == 0, finished.stderr
    assert np.load("y.npy").tolist() == [2, 2]
    ours = ("warning: ", "Loading: ", "Compiling and running: ")
    assert all(line.startswith(ours) for line in finished.stderr.splitlines()), finished.stderr


@pytest.mark.usefixtures("command")
def test_export_without_torch_says_what_to_install():
    finished = without_torch("export", "timm:resnet18", "-o", "p")
    assert finished.returncode == 2
    assert "pip install" in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="hides the Vulkan drivers")
@pytest.mark.usefixtures("command")
def test_with_no_adapter():
    hidden = {"VK_DRIVER_FILES": "none.json", "VK_ICD_FILENAMES": "none.json"}
    finished = without_torch("devices", **hidden)
    assert finished.returncode == 2
    assert "mesa-vulkan-drivers" in finished.stderr
    assert without_torch("devices", "--json", **hidden).stdout.strip() == "[]"
    doubling((2,)).save("p")
    assert "Does not run on this machine" in without_torch("inspect", "p", **hidden).stdout


def test_devices(command, device):
    assert device.name in [adapter["name"] for adapter in command("devices", "--json").json]
    assert device.name in command("devices").out


def test_inspect(command):
    network(dtype="float16").save("p")
    report = command("inspect", "p", "--calls", "--json").json
    assert report["inputs"] == [{"name": "image", "shape": [1, 3, 6, 6], "dtype": "float16"}]
    assert report["weightBytes"] == {"float16": 240}
    assert report["calls"] == sum(report["operators"].values()) == len(report["chain"]) == 6
    assert report["device"]["runs"]
    text = command("inspect", "p", "--calls").out
    assert all(part in text for part in ("stem", "scores: float16 [1, 3]", "240 B", "Runs on"))


def test_inspect_says_when_a_program_is_too_large_for_the_adapter(command):
    doubling((2**15, 2**15)).save("p")
    verdict = command("inspect", "p", "--json").json["device"]
    assert not verdict["runs"]
    assert "32768" in verdict["reason"]


def test_the_operator_list_is_the_registry(command):
    assert command("inspect", "--operators", "--json").json.keys() == OPERATORS.keys()
    assert "aten.relu.default(Tensor self)" in command("inspect", "--operators").out
    assert command("inspect").status == 2


@pytest.mark.parametrize("name", ["run", "verify", "inspect", "bench", "tune"])
def test_a_malformed_program_is_status_2_before_any_gpu_work(command, monkeypatch, name):
    edit(network().save("p"), lambda document: document["chain"][2].update(name="\x1b[2J[red]"))
    monkeypatch.setattr("wgtorch.runtime.gpu.device._adapters", lambda: pytest.fail("used the GPU"))
    finished = command(name, "p")
    assert finished.status == 2
    assert r"error: p/program.json: unknown operator at call 2 (\x1b[2J[red])" in finished.err


def test_a_bug_of_ours_is_not_blamed_on_the_user(command, monkeypatch):
    monkeypatch.delenv("WGTORCH_TRACEBACK", raising=False)
    monkeypatch.setattr("wgtorch.cli.commands.inspect.load", lambda path: 1 / 0)
    finished = command("inspect", "p")
    assert finished.status == 70
    assert finished.err.startswith("internal error: ZeroDivisionError")
    monkeypatch.setenv("WGTORCH_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        command("inspect", "p")
