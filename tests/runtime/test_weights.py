"""However often and whichever way a weight is used, the device holds it once."""

import dataclasses

import numpy as np
import pytest

from tests.runtime.programs import Net, eager, noise
from wgtorch import Runner, WgtorchError
from wgtorch.program.model import Tensor
from wgtorch.runtime.gpu import uploading


def recurrent(net):
    state, weight = net.input("x", (2, 64)), net.weight(64, 64)
    for _ in range(20):
        state = net.op("tanh", net.op("linear", state, weight))
    return state


def shared_convolution(net):
    x, weight = net.input("x", (1, 16, 5, 5)), net.weight(16, 16, 3, 3)
    for _ in range(3):
        x = net.op("convolution", x, weight, None, [1], [1], [1], False, [0], 1)
    return x


def tied_embedding(net):
    table = net.weight(301, 24)
    return net.op("linear", net.op("embedding", table, net.input("ids", (5,), "int64")), table)


def tied_autoencoder(net):
    weight = net.weight(61, 130)
    return net.op("mm", net.op("linear", net.input("x", (3, 130)), weight), weight)


def whole_and_in_slices(net):
    x, weight = net.input("x", (3, 40)), net.weight(120, 40)
    whole = net.op("linear", x, weight)
    thirds = [net.op("linear", x, part) for part in net.op("split_copy.Tensor", weight, 40, 0)]
    return net.op("mul.Tensor", whole, net.op("cat", thirds[::-1], 1))


def check(model, device):
    net = Net()
    program = net.build([model(net)])
    port = program.tensor(program.input_ids[0])
    x = np.array([0, 300, 7, 167, 168]) if port.dtype == "int64" else noise(*port.shape)
    stored = sum(
        v.data.nbytes for v in program.values if isinstance(v, Tensor) and v.data is not None
    )
    with Runner(program, device) as runner:
        assert runner.plan.bytes_of("weights") <= 1.15 * stored
        expected = eager(program, x)[program.output_ids[0]]
        np.testing.assert_allclose(runner.run(x)[0], expected, rtol=1e-5, atol=1e-5)
    return program


@pytest.mark.parametrize(
    "model", [recurrent, shared_convolution, tied_embedding, tied_autoencoder, whole_and_in_slices]
)
def test_each_weight_is_on_the_device_once(model, device):
    check(model, device)


def test_a_tied_table_past_the_binding_limit_is_cut_once(device, monkeypatch):
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, binding_bytes=8192))
    with Runner(check(tied_embedding, device), device) as runner:
        assert max(b.size for d in runner.plan.dispatches for b in d.bindings) <= 8192
        with pytest.raises(WgtorchError, match="out of range for a dimension of size 301"):
            runner.run(np.array([0, 1, 301, 2, 3]))


def joined_rows(net):
    x = net.op("embedding", net.weight(301, 24), net.input("x", (5,), "int64"))
    return net.op("cat", [net.op("linear", x, net.weight(rows, 24)) for rows in (64, 32, 96)], 1)


@pytest.mark.parametrize("model", [joined_rows, whole_and_in_slices])
def test_weights_larger_than_a_staging_buffer_go_in_turns(model, device, monkeypatch):
    monkeypatch.setattr(uploading, "STAGING_BYTES", 4000)
    monkeypatch.setattr(uploading, "_SHARE_BYTES", 1500)
    check(model, device)
