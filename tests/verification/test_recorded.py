import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import wgtorch
from tests.verification.models import build, subject, with_argument
from wgtorch.reference.distance import distance
from wgtorch.verification.recorded import load_references

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from wgtorch.cli import main
print([main(["verify", *arguments.split()]) for arguments in sys.argv[1:]])
"""


def test_verify_needs_no_torch_given_references(tmp_path):
    model = subject("transformer", "fp16")
    position = model.find("up")
    model.program.save(tmp_path / "good")
    with_argument(model.program, position, 1, lambda weight: weight * 1.02).save(tmp_path / "bad")
    references = wgtorch.record_references(model.program, model.inputs, module=model.module)
    references.save(tmp_path / "saved")
    runs = ["good --references saved", "bad --references saved", "good"]
    command = [sys.executable, "-c", WITHOUT_TORCH, *runs]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert finished.stdout.endswith("[0, 1, 2]\n")
    assert "against the module" in finished.stdout
    assert f"FAILED: call {position} (aten.linear.default in up" in finished.stdout
    assert "--save-references" in finished.stderr


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_drift_holds_a_right_run_and_not_a_weight_off_by_two_percent(name, precision, device):
    model = subject(name, precision)
    references = wgtorch.record_references(model.program, model.inputs)

    def too_far(program):
        with wgtorch.Runner(program, device) as runner:
            seen = [
                item for _, values in runner.trace(*references.inputs) for item in values.items()
            ]
        return [
            index
            for index, array in seen
            if index in references.values
            and distance(array, references.values[index]).relative > references.drift[index]
        ]

    position = model.find("depthwise" if name == "cnn" else "qkv")
    stale = with_argument(model.program, position, 1, lambda weight: weight * 1.02)
    assert too_far(model.program) == []
    assert model.program.chain[position].args[-1] in too_far(stale)


@pytest.mark.parametrize(("runner_up", "judged"), [(1.0, True), (np.float32(1.9999999), False)])
def test_what_follows_a_near_tie_has_no_drift_limit(runner_up, judged):
    x = np.float32([[0, runner_up, 2]])

    def function(call, x):
        scores = call("exp", x)
        return scores, call("gather", x, 1, call("argmax", scores, 1, True))

    program = build(function, x)
    drift = wgtorch.record_references(program, (x,)).drift
    assert [index in drift for index in program.output_ids] == [True, judged]


def test_other_files_are_refused(tmp_path):
    model, path = subject("transformer"), tmp_path / "saved.safetensors"

    def refused(words, program=model.program):
        with pytest.raises(wgtorch.WgtorchError, match=f"saved.safetensors: .*{words}"):
            load_references(path, program)

    refused("cannot read")
    wgtorch.record_references(model.program, model.inputs).save(path)
    refused("another precision", subject("transformer", "fp16").program)
    whole = path.read_bytes()
    path.write_bytes(whole[:-10])
    refused("cannot read")
    path.write_bytes(whole.replace(b'"wgtorch_references":"1"', b'"wgtorch_references":"7"'))
    refused("version is '7'")
    safetensors.numpy.save_file({"x": np.zeros(3)}, path)
    refused("holds no references")
