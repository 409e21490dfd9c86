import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

import wgtorch
from tests.verification.models import subject, with_argument
from wgtorch.cli import main
from wgtorch.program.model import Tensor

MODEL = "tests.verification.test_commands:transformer"


def transformer():
    return subject("transformer").module


@pytest.fixture
def wgtorch_(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_verify_says_that_all_is_well(wgtorch_):
    model = subject("transformer")
    model.program.save("good")
    np.save("ids.npy", model.inputs[0])
    status, out, _ = wgtorch_(f"verify good --model {MODEL} -i ids.npy --save-references saved")
    assert status == 0
    assert "match eager torch and the module" in out
    assert out.count(" ok") == 4
    status, out, _ = wgtorch_("verify good --references saved --json -")
    assert len(json.loads(out)["rows"]) == len(model.program.chain)
    assert wgtorch_("verify good --all")[1].count(" ok") == len(model.program.chain)
    assert wgtorch_("verify good --references saved -i ids.npy")[0] == 2
    assert wgtorch_("verify good --rtol 0")[0] == 1


def test_verify_names_the_guilty_call_everywhere(wgtorch_, tmp_path):
    model = subject("transformer", "fp16")
    position = model.find("up")
    with_argument(model.program, position, 1, lambda weight: weight * 1.02).save("bad")
    line = f"verify bad --model {MODEL} --json r.json --html r.html --save-failure one"
    status, out, _ = wgtorch_(line)
    report = json.loads((tmp_path / "r.json").read_text())
    assert status == 1
    assert ["made up" in note for note in report["notes"]] == [True]
    assert f"FAILED: call {position} (aten.linear.default in up (Linear), models.py:" in out
    assert (report["ok"], report["first_failure"]["index"]) == (False, position)
    assert report["first_failure"]["error"]["relative"] == pytest.approx(0.02, rel=0.1)
    assert f"call {position} (aten.linear.default in up" in (tmp_path / "r.html").read_text()
    assert len(wgtorch.load("one").chain) == 1


def test_an_inconclusive_report_has_status_1(wgtorch_):
    builder = wgtorch.Builder()
    builder.build([builder.call("aten.neg.default", builder.input("x", (2,)))]).save("p")
    np.save("x.npy", np.full(2, np.nan, np.float32))
    status, out, _ = wgtorch_("verify p -i x.npy")
    assert (status, "INCONCLUSIVE" in out) == (1, True)


def float_dtypes(folder):
    entries = wgtorch.load(folder).values
    return {e.dtype for e in entries if isinstance(e, Tensor) and e.dtype.startswith("float")}


def test_convert_calibrates_on_a_folder_of_images(wgtorch_, tmp_path):
    subject("cnn").program.save("wide")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "notes.txt").write_text("not a sample")
    for seed in range(3):
        pixels = np.random.default_rng(seed).integers(0, 256, (20, 30, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{seed}.png")
    status, out, err = wgtorch_("convert wide --fp16 -o narrow --calibration photos")
    assert (status, "3 samples" in out, "made-up" in err) == (0, True, False)
    assert os.path.getsize("narrow/weights.bin") < 0.51 * os.path.getsize("wide/weights.bin")
    status, out, _ = wgtorch_("convert wide --fp16 -o hot --calibration photos --std 1e-5")
    assert "65504" in out


def test_convert_to_the_base_opset(wgtorch_):
    subject("cnn").program.save("wide")
    status, _, err = wgtorch_("convert wide --fp16 --opset base -o base")
    assert (status, "made-up" in err) == (0, True)
    assert float_dtypes("base") == {"float16"}
    np.save("hot.npy", np.full((1, 3, 16, 16), 1e6, "float32"))
    status, _, err = wgtorch_("convert wide --fp16 --opset base -o refused -i hot.npy")
    assert (status, "input 'x': it reaches 1e+06" in err) == (2, True)
    assert not os.path.exists("refused")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "say what to convert to"),
        ("--fp16 --calibration nowhere", "nowhere: no such file"),
        ("--fp16 --calibration wide", "holds no images"),
        ("--fp16 --calibration small.npy", "small.npy: input 'x' must have shape"),
        ("--fp16 --keep-float32 neck", "module 'neck'"),
    ],
)
def test_convert_refuses(options, words, wgtorch_):
    subject("cnn").program.save("wide")
    np.save("small.npy", np.zeros((1, 3, 4, 4), "float32"))
    status, _, err = wgtorch_(f"convert wide -o out {options}")
    assert (status, words in err) == (2, True), err


def half_checkpoint():
    torch.manual_seed(0)
    return torch.nn.Conv2d(3, 4, 3).bfloat16()


def test_shapes_alone_serve_a_half_checkpoint_and_a_dynamic_pt2(wgtorch_):
    model = f"{__name__}:half_checkpoint"
    assert wgtorch_(f"export {model} --input 1x3x8x8 -o half")[0] == 0
    assert wgtorch_(f"verify half --model {model}")[0] == 0
    dynamic = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(torch.nn.Tanh(), (torch.ones(2, 3),), dynamic_shapes=dynamic)
    torch.export.save(exported, "dynamic.pt2")
    assert "float32 [5, 3]" in wgtorch_("export dynamic.pt2 --input 5x3 -o fixed")[1]


def test_convert_never_replaces_its_original(wgtorch_):
    subject("transformer").program.save("model")
    status, _, err = wgtorch_("convert model --fp16 -o model")
    assert (status, "program-fp16.json" in err) == (2, True)
    assert "float16" not in wgtorch.load("model").metadata
