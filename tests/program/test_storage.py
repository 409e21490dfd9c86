"""Sound programs, in the forms that users and other writers give them."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import wgtorch
from tests.program.samples import constants, doubling, edit, network, random, weights_of
from wgtorch import Builder, WgtorchError
from wgtorch.ops.core.value import DTYPES
from wgtorch.program.model import Scalar, Source
from wgtorch.runtime.compiler.compilation import compile_program

VERSION_1 = Path(__file__).parent / "version-1"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_round_trip_changes_no_byte(tmp_path):
    program = wgtorch.load(network().save(tmp_path / "first"))
    program.save(tmp_path / "second")
    assert contents(tmp_path / "first").keys() == {"program.json", "weights.bin"}
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert program.chain[0].source == Source("stem", ("conv",), "net.py:7")
    assert (program.input_names, program.output_names) == (("image",), ("scores",))
    assert (program.structure, program.metadata) == (0, {"labels": ["a", "b", "c"]})


def test_constants_of_every_dtype_are_aligned_views_of_one_buffer(tmp_path):
    shapes = [(3,), (), (0, 2)]
    arrays = [(random(*shape) ** 2 * 9).astype(dtype) for dtype in DTYPES for shape in shapes]
    builder = Builder()
    path = builder.build([builder.constant(array) for array in arrays]).save(tmp_path)
    loaded = constants(wgtorch.load(path))
    for got, expected in zip(loaded, arrays, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.base is loaded[0].base
        assert got.flags.aligned
        assert not got.flags.writeable
    assert all(v["weightsOffset"] % 4 == 0 for v in json.loads(path.read_text())["values"])


@pytest.mark.parametrize(
    ("number", "spelling"),
    [
        (math.inf, "1.7976931348623157e+308"),
        (-math.inf, "-1.7976931348623157e+308"),
        (math.nan, '"nan"'),
        (-0.0, "-0.0"),
        (1e-13, "1e-13"),
        (2.0, "2.0"),
    ],
)
def test_numbers_are_strict_json_and_exact(tmp_path, number, spelling):
    builder = Builder()
    y = builder.call("aten.mul.Tensor", builder.input("x", (2,)), number)
    path = builder.build(y).save(tmp_path)
    assert f'"value": {spelling}}}' in path.read_text()
    assert repr(Scalar(number)) in map(repr, wgtorch.load(path).values)


def reordered(node):
    if isinstance(node, dict):
        return {"comment": "é"} | {key: reordered(node[key]) for key in sorted(node)}
    return [reordered(item) for item in node] if isinstance(node, list) else node


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(reordered(json.loads(text)), ensure_ascii=False).encode(),
        lambda text: text.replace('"shape": [1, 3]', '"shape": [1.0, 3e0]').encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "other keys in another order", "whole floats"],
)
def test_json_as_editors_leave_it(tmp_path, rewrite):
    original = network()
    path = original.save(tmp_path / "my modèle 模型")
    path.write_bytes(rewrite(path.read_text()))
    loaded = wgtorch.load(str(path.parent))
    assert loaded.chain == original.chain
    assert repr(loaded.values) == repr(original.values)
    assert weights_of(loaded) == weights_of(original)


def test_a_folder_with_several_programs_says_which_to_choose(tmp_path):
    half = network(dtype="float16").save(tmp_path / "program-fp16.json")
    assert (tmp_path / "weights-fp16.bin").exists()
    assert wgtorch.load(tmp_path).tensor(0).dtype == "float16"
    full = network().save(tmp_path)
    with pytest.raises(WgtorchError, match="Choose one") as refusal:
        wgtorch.load(tmp_path)
    assert str(refusal.value).split("\n  ")[1:] == [str(half), str(full)]
    assert wgtorch.load(full).tensor(0).dtype == "float32"


def test_paths_that_lead_to_no_program(tmp_path):
    with pytest.raises(WgtorchError, match="no such file or folder"):
        wgtorch.load(tmp_path / "absent")
    with pytest.raises(WgtorchError, match=r"has no program\.json"):
        wgtorch.load(tmp_path)
    with pytest.raises(WgtorchError, match="expected a path"):
        wgtorch.load(None)
    network().save(tmp_path)
    with pytest.raises(WgtorchError, match=r"a file named program\.json"):
        wgtorch.load(tmp_path / "weights.bin")
    with pytest.raises(WgtorchError, match=r"a file named program\.json"):
        network().save(tmp_path / "model.json")
    with pytest.raises(WgtorchError, match="cannot save"):
        network().save(tmp_path / "weights.bin" / "inside")


def test_the_liberties_that_other_writers_take(tmp_path, device):
    def tensor(*shape, dtype="float16"):
        return {"type": "tensor", "shape": shape, "dtype": dtype}

    document = {
        "version": "1",
        "chain": [
            {"name": "aten.max_pool2d_with_indices.default", "args": [0, 1, 1, 2, 3, 4, 7]},
            {"name": "aten.add.Tensor", "args": [5, 5, 8]},
            {"name": "aten.mul.Tensor", "args": [8, 9, 10]},
        ],
        "values": [
            tensor(1, 1, 2, 4),
            *({"type": "list", "items": [n]} for n in (2, 0, 1)),  # One item for both sides.
            {"type": "scalar", "value": False},
            tensor(1, 1, 1, 2),
            tensor(1, 1, 1, 2),  # Unread indices, declared as floats.
            {"type": "tensorlist", "items": [5, 6]},
            tensor(1, 1, 1, 2, dtype="float32"),
            {"type": "scalar", "value": 3},
            tensor(1, 1, 1, 2),
        ],
        "inputIds": [0, 9],  # The second is a scalar, whose stored value holds.
        "outputIds": [10],
        "memoryPlan": {"pools": []},
    }
    (tmp_path / "program.json").write_text(json.dumps(document))
    with wgtorch.Runner(wgtorch.load(tmp_path), device) as runner:
        (y,) = runner.run(input0=np.arange(8.0).reshape(1, 1, 2, 4))
    assert y.ravel().tolist() == [30, 42]


@pytest.mark.parametrize("name", ["selfie-segmentation", "depthart", "yolo26n"])
def test_another_writers_program_is_written_back_as_it_was(shared, tmp_path, name):
    path = Path(shutil.copy(shared / "programs" / name / "program-fp16.json", tmp_path))
    theirs = json.loads(path.read_text())
    size = max(v.get("weightsOffset", 0) + v.get("weightsLength", 0) for v in theirs["values"])
    (tmp_path / "weights-fp16.bin").write_bytes(bytes(size))
    ours = json.loads(wgtorch.load(path).save(tmp_path / "ours").read_text())
    assert {key: ours[key] for key in theirs} == theirs


def test_no_text_from_a_file_reaches_a_shader(tmp_path):
    def mark(document):
        document.update(inputNames=["MARKED in"], outputNames=["MARKED {{ out }}"])
        for call in document["chain"]:
            call["source"] = {"module": "MARKED", "nodes": ["MARKED"], "line": "MARKED"}

    shaders = compile_program(wgtorch.load(edit(network().save(tmp_path), mark))).shaders
    assert shaders == compile_program(network()).shaders


def test_a_program_without_weights_needs_no_weights_file(tmp_path):
    path = doubling((2,)).save(tmp_path)
    (tmp_path / "weights.bin").unlink()
    assert len(wgtorch.load(path).chain) == 1


def test_a_version_1_file_still_gives_its_answer(device):
    """Never rewrite these files. Eager torch made expected.npy."""
    program = wgtorch.load(VERSION_1)
    with wgtorch.Runner(program, device) as runner:
        (scores,) = runner.run(image=np.load(VERSION_1 / "input.npy"))
    np.testing.assert_allclose(scores, np.load(VERSION_1 / "expected.npy"), atol=1e-5)
    assert program.metadata["labels"] == ["a", "b", "c"]
    assert program.chain[0].source.module == "stem"
