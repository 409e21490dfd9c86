from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image

from tests.program.samples import doubling, random
from wgtorch import Builder, load
from wgtorch.cli.input_files import read_inputs
from wgtorch.cli.options.calibration import read_calibration
from wgtorch.ops.core.registry import OPERATORS

A, B = random(2, 3), random(2, 3, seed=1)


@pytest.fixture
def subtraction(command):
    builder = Builder()
    a, b = builder.input("a", (2, 3)), builder.input("b", (2, 3))
    builder.build({"file": builder.call("aten.sub.Tensor", a, b), "same": b}).save("sub")
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("named.npz", b=B, a=A, notes=np.zeros(1))
    np.savez_compressed("ordered.npz", A, B)
    safetensors.numpy.save_file({"b": B, "a": A}, "named.safetensors")


@pytest.mark.usefixtures("subtraction")
@pytest.mark.parametrize(
    "words",
    [
        "sub -i a.npy b.npy",
        "sub -i a.npy -i b.npy",
        "-i a.npy b.npy sub",
        "sub -i b=b.npy a=a.npy",
        "sub -i b.npy a=a.npy",
        "sub -i named.npz",
        "sub -i ordered.npz",
        "sub/program.json -i named.safetensors",
    ],
)
def test_ways_to_give_inputs(command, words):
    assert command("run", *words.split(), "-o", "new/y.npz").status == 0
    with np.load("new/y.npz") as outputs:
        np.testing.assert_array_equal(outputs["file"], A - B)
        np.testing.assert_array_equal(outputs["same"], B)


@pytest.mark.usefixtures("subtraction")
def test_safetensors_out(command):
    assert command("run", "sub", "-i", "named.npz", "-o", "y.safetensors").status == 0
    np.testing.assert_array_equal(safetensors.numpy.load_file("y.safetensors")["file"], A - B)


@pytest.mark.parametrize("form", [*map(A.astype, ("f8", ">f4", "g")), np.asfortranarray(A)])
def test_arrays_as_users_save_them(command, form):
    doubling((2, 3)).save("my modèle")
    np.save("lr=0.1 é.npy", form)
    report = command("run", "my modèle", "-i", "lr=0.1 é.npy", "-o", "y.npy", "--json").json
    np.testing.assert_array_equal(np.load("y.npy"), 2 * A)
    assert report["outputs"][0]["max"] == 2 * A.max()


@pytest.mark.usefixtures("subtraction")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no file for the input a. Give -i for: a (float32 [2, 3]), b (float32 [2, 3])"),
        ("-i a.npy", "no file for the input b"),
        ("-i a.npy b.npy a.npy", "more inputs came than the program takes"),
        ("-i a.npy c=b.npy", "there is no input 'c'"),
        ("-i named.npz a=a.npy", "the input a is given twice"),
        ("-i strangers.npz", "strangers.npz holds ['p', 'q'], but the inputs are: a"),
        ("-i a.npy absent.npy", "absent.npy: no such file"),
        ("-i a.npy wrong.npy", "[2, 3], not [3, 2]"),
        ("-i a.npy pickled.npy", "pickled.npy: cannot read it as .npy: Object arrays"),
        ("-i a.npy cut.npy", "cut.npy: cannot read it as .npy"),
        ("-i cut.npz", "cut.npz: cannot read it as .npz"),
        ("-i cut.safetensors", "cut.safetensors: cannot read it as .safetensors"),
        ("-i named.npz -o y.npy", ".npy holds one array, and there are 2"),
        ("-i named.npz -o y.txt", "outputs are written as .npy, .npz or .safetensors"),
        ("-i named.npz -o a.npy/y.npz", "cannot write a.npy/y.npz"),
        ("-i named.npz --mean red", "--mean takes numbers"),
        ("-i named.npz --device abacus", "no adapter matches 'abacus'"),
    ],
)
def test_bad_input_is_explained(command, words, message):
    np.savez("strangers.npz", p=A, q=B)
    np.save("wrong.npy", A.T)
    np.save("pickled.npy", np.array([{}]), allow_pickle=True)
    for whole in map(Path, ("a.npy", "named.npz", "named.safetensors")):
        whole.with_stem("cut").write_bytes(whole.read_bytes()[:-5])
    finished = command("run", "sub", *words.split())
    assert (finished.status, finished.out) == (2, "")
    assert message in finished.err


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "BF16"), (torch.float8_e4m3fn, "F8_E4M3")]
)
def test_a_dtype_that_numpy_lacks_is_named(command, dtype, name):
    doubling((2,)).save("p")
    safetensors.torch.save_file({"x": torch.ones(2, dtype=dtype)}, "x.safetensors")
    finished = command("run", "p", "-i", "x.safetensors")
    assert finished.status == 2
    assert f"x.safetensors: 'x' is {name}, which numpy has no type for" in finished.err


@pytest.mark.parametrize("dtype", ["g", ">g", ">f8"])
def test_every_command_gets_arrays_in_a_type_that_torch_has(tmp_path, dtype):
    np.save(tmp_path / "x.npy", A.astype(dtype))
    np.savez(tmp_path / "x.npz", A.astype(dtype))
    for array in read_inputs([tmp_path / "x.npy", tmp_path / "x.npz"], None):
        assert torch.equal(torch.from_numpy(array), torch.from_numpy(A).double())


@pytest.mark.skipif(np.finfo("g").maxexp <= 1024, reason="long double is float64 here")
def test_a_long_double_does_not_become_infinite(command):
    doubling((1,)).save("p")
    np.save("x.npy", np.array(["1e400"], "g"))
    assert "x.npy: it holds 1e+400, beyond float64" in command("run", "p", "-i", "x.npy").err


def test_an_archive_cannot_unpack_to_far_more_than_the_inputs(command):
    doubling((2,)).save("p")
    np.savez_compressed("x.npz", x=np.zeros(2**26 + 999, np.uint8))
    assert "x.npz: its unpacked size is" in command("run", "p", "-i", "x.npz").err


def classifier(batch):
    """Scores each channel's mean."""
    builder = Builder()
    scores = builder.call("aten.mean.dim", builder.input("image", (batch, 3, 4, 4)), [2, 3])
    metadata = {
        "image": {"mean": [0.5], "std": [0.25, 0.5, 0.5]},
        "labels": ["[bold]red\x1b[2J", "green", "blue"],
    }
    builder.build({"scores": scores}, metadata=metadata).save("p")
    Image.new("RGB", (9, 7), (255, 0, 51)).save("red.png")
    Image.new("RGB", (5, 5), (0, 255, 0)).save("green.png")


def test_an_image_is_prepared_as_the_program_says_and_labelled(command):
    classifier(batch=1)
    (top,) = command("run", "p", "-i", "red.png", "--json").json["outputs"][0]["top"]
    logits = np.array([2, -0.6, -1])
    assert [entry["index"] for entry in top] == [0, 2, 1]
    assert [entry["score"] for entry in top] == pytest.approx(logits)
    assert top[0]["probability"] == pytest.approx(np.exp(2) / np.exp(logits).sum())
    text = command("run", "p", "-i", "red.png", "--top", "2").out
    assert r"89.0%  [bold]red\x1b[2J" in text
    assert "green" not in text


def test_calibration_reads_a_folders_heic_files(command):
    classifier(batch=1)
    Path("IMG_1.HEIC").write_bytes(
        (Path(__file__).parents[1] / "program/pictures/turned.heic").read_bytes()
    )
    assert len(read_calibration([Path()], load("p"))) == 3


def test_flags_override_the_programs_image_settings(command):
    classifier(batch=1)
    command("run", "p", "-i", "red.png", "--mean", "0,0,-1", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), [[4, 0, 2.4]], atol=1e-6)


def test_several_images_make_a_batch(command):
    classifier(batch=2)
    rows = command("run", "p", "-i", "green.png", "red.png", "--json").json["outputs"][0]["top"]
    assert [row[0]["index"] for row in rows] == [1, 0]
    assert "a batch of 2 images, but 1 came" in command("run", "p", "-i", "red.png").err


def test_results_that_are_not_finite_are_pointed_out(command):
    doubling((3,)).save("p")
    np.save("x.npy", np.array([1, 3e38, np.nan], np.float32))
    assert "2 infinite or NaN" in command("run", "p", "-i", "x.npy").out
    assert command("run", "p", "-i", "x.npy", "--json").json["outputs"][0]["nonFinite"] == 2


REGISTRATION = """
from wgtorch.ops import operator

@operator("mine.thrice.default", "Tensor x")
def thrice(graph, x):
    return graph.pointwise("thrice", "3.0 * a", [x])
"""


def test_import_registers_an_operator(command, tmp_path):
    builder = Builder()
    builder.build([builder.call("aten.neg.default", builder.input("x", (2,)))]).save("p")
    text = (tmp_path / "p/program.json").read_text()
    (tmp_path / "p/program.json").write_text(text.replace("aten.neg", "mine.thrice"))
    (tmp_path / "mine.py").write_text(REGISTRATION)
    np.save("x.npy", np.float32([1, 2]))
    assert "--import" in command("run", "p", "-i", "x.npy").err
    try:
        assert command("--import", "mine.py", "run", "p", "-i", "x.npy", "-o", "y.npy").status == 0
    finally:
        OPERATORS.pop("mine.thrice.default", None)
    assert np.load("y.npy").tolist() == [3, 6]
    assert command("--import", "no.such.module", "devices").status == 2
