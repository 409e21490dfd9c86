"""A Model of several programs: its connections, its files, and running it with no torch."""

import json
import pickle

import numpy as np
import pytest

import wgtorch
from tests.operators.variable import size
from wgtorch import Builder, Model, WgtorchError
from wgtorch.program import saving
from wgtorch.runtime.gpu import resident

TABLE = np.random.default_rng(0).standard_normal((50, 16), np.float32)
IDS = np.array([[3, 49, 0]])
EXPECTED = np.tanh(TABLE[IDS]) @ TABLE.T


def encoder():
    builder = Builder()
    ids = builder.input("ids", (1, size("length", 1, 8, 3)), "int64")
    rows = builder.call("aten.embedding.default", builder.constant(TABLE), ids)
    return builder.build({"states": builder.call("aten.tanh.default", rows)})


def head(width=16):
    builder = Builder()
    states = builder.input("states", (1, size("length", 1, 8, 3), width))
    weight = builder.constant(TABLE[:, :width].copy())
    return builder.build({"scores": builder.call("aten.linear.default", states, weight, None)})


def tied():
    programs = {"encoder": encoder(), "head": head()}
    return Model(programs, {"head.states": "encoder.states"}, {"note": "tied"})


def test_tensors_pass_between_programs_on_the_gpu(device, monkeypatch):
    sizes, read = [], resident.GpuTensor.numpy
    monkeypatch.setattr(resident.GpuTensor, "numpy", lambda t: sizes.append(t.nbytes) or read(t))
    with wgtorch.Runner(tied(), device) as runner:
        assert {each.device for each in runner.programs.values()} == {device}
        np.testing.assert_allclose(runner.run(IDS)[0], EXPECTED, atol=1e-5)
        assert sizes == [EXPECTED.nbytes]
        (short,) = runner.run({"encoder.ids": IDS[:, :1]})
        np.testing.assert_allclose(short, EXPECTED[:, :1], atol=1e-5)
    with pytest.raises(WgtorchError, match="closed"):
        runner.run(IDS)


def test_a_fault_in_the_first_program_reaches_the_caller(device):
    with wgtorch.Runner(tied(), device) as runner:
        with pytest.raises(WgtorchError, match="embedding"):
            runner.run(np.array([[50]]))
        with pytest.raises(WgtorchError, match=r"program 'encoder': .*axis 1 must be length"):
            runner.run(np.zeros((1, 9), int))
        np.testing.assert_allclose(runner.run(IDS)[0], EXPECTED, atol=1e-5)


def test_shared_weights_are_stored_once(tmp_path, device):
    path = tied().save(tmp_path)
    assert json.loads(path.read_bytes())["version"] == "3"
    assert (tmp_path / "weights.bin").stat().st_size == TABLE.nbytes
    # The second load finds the files known to be sound.
    for model in (wgtorch.load(tmp_path), wgtorch.load(path), pickle.loads(pickle.dumps(tied()))):
        assert (list(model.programs), model.metadata) == (["encoder", "head"], {"note": "tied"})
        with wgtorch.Runner(model, device) as runner:
            np.testing.assert_allclose(runner.run(IDS)[0], EXPECTED, atol=1e-5)


def test_a_failed_save_leaves_what_was_there(tmp_path, monkeypatch):
    head().save(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(saving.limits, "JSON_BYTES", 100)
        with pytest.raises(WgtorchError, match="over the limit"):
            tied().save(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    tied().save(tmp_path)
    assert isinstance(wgtorch.load(tmp_path), Model)


def test_an_input_can_feed_several_programs(device):
    model = Model({"a": encoder(), "b": encoder()}, {"b.ids": "a.ids"})
    assert (list(model.inputs), list(model.outputs)) == (["a.ids"], ["a.states", "b.states"])
    with wgtorch.Runner(model.specialise(length=3), device) as runner:
        np.testing.assert_allclose(runner.run(IDS), [np.tanh(TABLE[IDS])] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("programs", "connections", "message"),
    [
        ({}, {}, "at least one"),
        ({"a.b": head}, {}, "letters, digits"),
        ({"a": dict}, {}, "program 'a': expected a Program"),
        (
            {"a": encoder, "b": head},
            {"b.x": "a.states"},
            r"no input .*b\.x.*only a\.ids",
        ),
        ({"b": head, "a": encoder}, {"b.states": "a.states"}, "before it have: nothing"),
        ({"a": encoder, "b": head}, {"b.states": "a.ids"}, r"but 'a\.ids' is int64"),
        ({"a": encoder, "b": lambda: head(8)}, {"b.states": "a.states"}, r"\[1, length, 16\]"),
    ],
)
def test_what_does_not_fit_is_refused(programs, connections, message):
    with pytest.raises(WgtorchError, match=message):
        Model({name: make() for name, make in programs.items()}, connections)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["programs"].update(head=[]), "program 'head': a program must be an object"),
        (lambda d: d["programs"]["head"].update(outputIds=[99]), "program 'head': outputIds"),
        (lambda d: d["connections"].update({"head.states": 1}), "cannot come from 1"),
        (lambda d: d.update(metadata={"labels": 3}), "metadata.labels"),
    ],
)
def test_a_damaged_file_is_refused_by_place(damage, message, tmp_path):
    path = tied().save(tmp_path)
    damage(document := json.loads(path.read_bytes()))
    path.write_text(json.dumps(document))
    with pytest.raises(WgtorchError, match=message):
        wgtorch.load(tmp_path)
