"""Programs written by another exporter, with seeded weights and eager torch's answers."""

import runpy

import numpy as np
import pytest

import wgtorch
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler.compilation import compile_program

MOST_DISPATCHES = {"selfie-segmentation": 90, "depthart": 95, "yolo26n": 150}


@pytest.fixture(scope="module", params=MOST_DISPATCHES)
def folder(request, shared, tmp_path_factory):
    written = tmp_path_factory.mktemp("foreign") / request.param
    runpy.run_path(str(shared / "programs" / "reference.py"))["write"](request.param, written)
    return written


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "tolerance"), [("program-fp16.json", 2e-3), ("program.json", 1e-5)]
)
def test_runs_unmodified(folder, file, tolerance, device):
    expected = np.load(folder / "expected.npy")
    with wgtorch.Runner(wgtorch.load(folder / file), device) as runner:
        (result,) = runner.run(np.load(folder / "input.npy"))
    assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)


def test_needs_no_more_than_its_own_plan(folder):
    program = wgtorch.load(folder / "program-fp16.json")
    plan = compile_program(program, Target(f16=True))
    assert len(plan.dispatches) <= MOST_DISPATCHES[folder.name]
    assert plan.bytes_of("scratch", "output") <= sum(program.pools.values())
