"""The examples run as written. Some download their models."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("own_model", "tensor([["),
        ("two_networks", "<Model of backbone, head"),
        ("sentence_embeddings", "Store a loaf"),
        ("train_classifier", "step 10: the loss"),
        ("detect_objects", "cup"),
    ],
)
@pytest.mark.slow
def test_example(tmp_path, name, expected):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert expected in (done.stdout if name == "detect_objects" else done.stdout.splitlines()[0])
