import pickle

import numpy as np
import pytest

import wgtorch
from tests.program.samples import constants, network, random, weights_of
from wgtorch import Builder, WgtorchError
from wgtorch.program.model import Null, Scalar


def test_a_program_written_by_hand_runs(device):
    builder = Builder()
    x, weight = random(5, 3), random(3, 7, seed=1)
    y = builder.call("aten.mm.default", builder.input("x", x.shape), builder.constant(weight))
    assert (y.shape, y.dtype) == ((5, 7), "float32")
    program = builder.build({"y": builder.call("aten.relu.default", y)})
    with wgtorch.Runner(program, device) as runner:
        np.testing.assert_allclose(runner.run(x=x)[0], np.maximum(x @ weight, 0), atol=1e-5)


def test_defaults_are_written_out():
    builder = Builder()
    x = builder.input("x", (2, 3))
    mean = builder.call("aten.mean.dim", builder.call("aten.add.Tensor", x, x, None), [1])
    program = builder.build(mean)
    add, mean = ([program.values[i] for i in call.args] for call in program.chain)
    assert add[2] == Scalar(1)
    assert mean[2:4] == [Scalar(False), Null()]


@pytest.mark.parametrize(
    ("left", "right", "declared", "expected"),
    [
        ("float16", "float16", None, "float16"),
        ("float16", "float32", None, "float32"),
        ("float32", "float32", "float16", "float16"),
        ("int32", "float16", None, "float16"),
        ("int64", "int64", None, "int64"),
    ],
)
def test_result_dtypes(left, right, declared, expected):
    builder = Builder()
    a, b = builder.input("a", (2,), left), builder.input("b", (2,), right)
    assert builder.call("aten.add.Tensor", a, b, dtype=declared).dtype == expected


def test_only_identical_constants_are_shared():
    builder, large = Builder(), random(300, 300)
    nudged = large.copy()
    nudged[0, 1] += 1
    first = builder.constant(large)
    assert builder.constant(np.asfortranarray(large)) == first
    assert builder.constant(large.astype(">f4")) == first
    others = [nudged, large.reshape(-1), np.float32(0.0), np.float32(-0.0), np.int32(0)]
    assert len({first, *map(builder.constant, others)}) == 6


def test_one_and_one_point_zero_stay_distinct():
    builder = Builder()
    x = builder.input("x", (2,), "int32")
    program = builder.build([builder.call("aten.mul.Tensor", x, one) for one in (1, 1.0)])
    assert [program.tensor(i).dtype for i in program.output_ids] == ["int32", "float32"]


def test_a_program_does_not_change_with_the_array_it_was_built_from():
    builder, weight = Builder(), np.ones(3, np.float32)
    program = builder.build(builder.constant(weight))
    weight += 1
    assert constants(program)[0].tolist() == [1, 1, 1]
    assert not constants(program)[0].flags.writeable


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.call("aten.nonsense.default", x), "unknown operator"),
        (lambda b, x: b.call("aten.mm.default", x, x), r"aten.mm.default: .*\[2, 3\]"),
        (lambda b, x: b.call("aten.mm.default", x), "is missing"),
        (lambda b, x: b.call("aten.add.Tensor", x, np.ones(3)), r"ndarray .*constant\(\)"),
        (lambda b, x: b.call("aten.relu.default", Builder().input("x", ())), "another Builder"),
        (lambda b, x: b.call("aten.mean.dim", x, [0], dtype="bool"), "aten.mean.dim"),
        (lambda b, x: b.input("x", (1,)), "name is taken"),
        (lambda b, x: b.input("y", (-1, 3)), "whole numbers"),
        (lambda b, x: b.input("y", (1,), "bfloat16"), "not one of"),
        (lambda b, x: b.constant(np.ones(2, np.complex64)), "complex64"),
        (lambda b, x: b.build(b.constant(np.array([2**31]))), "held in 32 bits"),
        (lambda b, x: b.build([]), "at least one output"),
        (lambda b, x: b.build([x], structure=1), "structure"),
        (lambda b, x: b.build([x], metadata={"made": object()}), "metadata: .*JSON"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    builder = Builder()
    with pytest.raises(WgtorchError, match=message):
        mistake(builder, builder.input("x", (2, 3)))


def test_a_loaded_program_survives_pickling(tmp_path, device):
    program = wgtorch.load(network().save(tmp_path))
    copy = pickle.loads(pickle.dumps(program))
    assert (copy.chain, copy.metadata) == (program.chain, program.metadata)
    assert weights_of(copy) == weights_of(program)
    image = random(1, 3, 6, 6)
    with wgtorch.Runner(program, device) as first, wgtorch.Runner(copy, device) as second:
        np.testing.assert_array_equal(first.run(image), second.run(image))
