import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wgtorch
from tests.marks import sweep
from tests.operators.traps import LIMITS, TRAPS

SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
"""Debian's chromium brings this second driver, whose mistakes differ from lavapipe's."""


@pytest.mark.parametrize(
    "name", sweep(TRAPS, *TRAPS.keys() - LIMITS.keys(), "cat of 40", "20 outputs")
)
def test_trap_matches_eager(name, device):
    torch.manual_seed(0)
    module, inputs = TRAPS[name]()
    with torch.no_grad():
        expected = module(*inputs)
    program = wgtorch.export(module, inputs)
    for fuse in (True, False):
        with wgtorch.Runner(program, device, fuse=fuse) as runner:
            actual = runner(*inputs)
        torch.testing.assert_close(actual, expected, rtol=2e-5, atol=1e-5, equal_nan=True)


@pytest.mark.skipif(not SWIFTSHADER.exists(), reason="needs Debian's chromium")
@pytest.mark.slow
@pytest.mark.parametrize("selection", ["test_traps", "test_cases or test_random_graphs"])
def test_on_swiftshader(selection):
    """A process has one set of Vulkan drivers, so this takes another."""
    drivers = {"VK_DRIVER_FILES": str(SWIFTSHADER), "WGTORCH_DEVICE": "swiftshader"}
    selection = f"({selection}) and not test_on_swiftshader"
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent), "-k", selection]
    run = subprocess.run(command, env=os.environ | drivers, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr[-2000:]
