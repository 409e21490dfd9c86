"""Sizes in a program's file: how they are written, read back and refused."""

import json
import pickle
import re

import numpy as np
import pytest

import wgtorch
from tests.operators.variable import size
from tests.program.samples import convolution, edit, network, random
from wgtorch import Builder, WgtorchError


def signal(length):
    """With a size in a shape, in a list and alone."""
    builder = Builder()
    x = builder.input("x", (1, 2, 2 * length + 1))
    x = convolution(builder, x, random(3, 2, 3))
    x = builder.call("aten.slice_copy.Tensor", x, 2, 0, length, 3)
    x = builder.call("aten.view_copy.default", x, [3 * x.shape[2]])
    return builder.build({"y": x})


VARYING = signal(size("n", 1, 40, 7))


def of_type(document, kind):
    return [entry for entry in document["values"] if entry["type"] == kind]


def test_sizes_are_written_as_expressions(tmp_path):
    document = json.loads(VARYING.save(tmp_path).read_text())
    assert document["version"] == "2"
    assert document["sizes"] == {"n": {"min": 1, "max": 40, "example": 7}}
    assert document["values"][document["inputIds"][0]]["shape"] == [1, 2, "2*n + 1"]
    assert of_type(document, "size") == [{"type": "size", "value": "n"}]
    assert of_type(document, "list")[-1]["items"] == ["3*((n + 2)//3)"]
    assert max(pool["size"] for pool in document["memoryPlan"]["pools"]) == 4 * 3 * 81


def test_a_saved_or_pickled_program_is_the_same(tmp_path):
    written = VARYING.save(tmp_path / "first").read_bytes()
    for again in (wgtorch.load(tmp_path / "first"), pickle.loads(pickle.dumps(VARYING))):
        assert again.input_shapes == VARYING.input_shapes
        assert again.save(tmp_path / "again").read_bytes() == written


def test_any_spelling_of_a_size_is_read(tmp_path):
    written = VARYING.save(tmp_path).read_bytes()
    shape = [1, "n - n + 2", "max(n, 1) + (4*n + 3) // 4 + (2*n + 1) % 2"]
    edit(tmp_path / "program.json", lambda d: d["values"][0].update(shape=shape))
    assert wgtorch.load(tmp_path).save(tmp_path / "again").read_bytes() == written


@pytest.mark.parametrize("length", [1, 7, 40])
def test_a_specialised_program_is_version_1(tmp_path, length):
    document = json.loads(VARYING.specialise(n=length).save(tmp_path).read_text())
    assert document["version"] == "1"
    assert "sizes" not in document
    assert not of_type(document, "size")
    fixed, built = wgtorch.load(tmp_path), signal(length)
    assert (repr(fixed), fixed.pools) == (repr(built), built.pools)
    assert np.prod(fixed.tensor(fixed.output_ids[0]).shape) == 3 * -(-length // 3)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"n": 41}, "from 1 to 40, not 41"), ({"n": 2.5}, "whole number"), ({"m": 1}, "sizes are n")],
)
def test_specialise_names_a_bad_size(sizes, message):
    with pytest.raises(WgtorchError, match=message):
        VARYING.specialise(**sizes)


def test_a_fixed_program_has_no_size_to_give():
    with pytest.raises(WgtorchError, match="its shapes are fixed"):
        network().specialise(n=1)


def input_axis(text):
    return lambda d: d["values"][d["inputIds"][0]].update(shape=[1, 2, text])


def output_axis(text):
    return lambda d: d["values"][d["outputIds"][0]].update(shape=[text])


def ranged(**fields):
    return lambda d: d["sizes"]["n"].update(fields)


def declared(*names):
    return lambda d: d["sizes"].update(dict.fromkeys(names, d["sizes"]["n"]))


def stray_size(document):
    declared("m")(document)
    of_type(document, "size")[0].update(value="m")


def varying_constant(document):
    next(e for e in document["values"] if "weightsOffset" in e).update(shape=[3, 2, "n"])


FAULTS = [
    (lambda d: d.update(version="1"), "each item of 'shape' must be a whole number"),
    (lambda d: d.pop("sizes"), "each item of 'shape' must be a whole number"),
    (lambda d: d.update(sizes=[1]), "'sizes' must be an object"),
    (lambda d: d["sizes"].update(n=7), "size 'n' must be an object"),
    (lambda d: d["sizes"]["n"].pop("max"), "'max' is missing"),
    (ranged(max=4.5), "'max' must be a whole number"),
    (ranged(min=0), "must rise from 1 up, not 0..40"),
    (ranged(min=40), "must rise from 1 up, not 40..40"),
    (ranged(example=41), "is 41 in the example, outside its range"),
    (ranged(max=2**30), "the element count of"),
    (ranged(max=41), "but pool"),
    (declared("a b"), "'a b' cannot name a size"),
    (declared("min"), "'min' cannot name a size"),
    (declared(*(f"s{n}" for n in range(16))), "their number"),
    (stray_size, "no input's shape gives size 'm'"),
    (varying_constant, "a constant's shape cannot vary"),
    (input_axis("2*m + 1"), "there is no size 'm': the sizes are n"),
    (input_axis("n*n"), "size 'n' must be the length of some input's axis"),
    (input_axis("n - 2"), "whole numbers from 0 up"),
    (input_axis("n / 2"), "is not a size"),
    (input_axis("n**2"), "is not a size"),
    (input_axis("n; }"), "is not a size"),
    (input_axis("len(n)"), "is not a size"),
    (input_axis("n // 0"), "cannot divide"),
    (input_axis("9 // (n - 1)"), "narrow the range"),
    (input_axis("*".join("n" * 9)), "multiplies over 8 others"),
    (input_axis("+".join("n" * 1001)), "longer than 2000 characters"),
    (input_axis(f"n * {2**52}"), "a size is too large"),
    (output_axis(9), "declared float32 [9], but these arguments give"),
    (output_axis("n + 2"), "declared float32 [n + 2], but these arguments give"),
    (lambda d: of_type(d, "size")[0].update(value=7), "'value' must be a string"),
    (lambda d: of_type(d, "size")[0].update(value="n - 3"), "at n=2: narrow the range"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(tmp_path, fault, message):
    path = edit(VARYING.save(tmp_path), fault)
    with pytest.raises(WgtorchError, match=f"^{re.escape(str(path))}: .*{re.escape(message)}"):
        wgtorch.load(tmp_path)
