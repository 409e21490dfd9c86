"""One row's products take their RMS norm and their gate along, on every kernel."""

import dataclasses

import numpy as np
import pytest

from tests.operators.harness import assert_close
from tests.operators.test_quantized import weight
from tests.operators.variable import poison, size
from tests.runtime.programs import Net, noise
from wgtorch import Runner
from wgtorch.ops.quantized import LINEAR
from wgtorch.runtime.compiler.compilation import compile_program

EPS = 1e-2


def layer(bits, width=160, rows=1, gain=True, norms=1, bias=False):
    """A gated layer after a norm, and the same in float64. Its `norms` each take part of a row."""
    net, count = Net(), 37
    net.input("unread", (size("length", 1, 4),))  # Float weights lie in rows only if sizes vary.
    gains = noise(width, seed=5) if gain else np.ones(width)
    x = net.op("view_copy", net.input("x", (rows, width)), [rows * norms, -1])
    x = net.op("view_copy", net.op("rms_norm", x, [width // norms], None, EPS), [rows, width])
    x = net.op("mul.Tensor", net.constant(gains), x) if gain else x
    added = net.constant(np.ones(count, np.float32)) if bias else None
    products, matrices = [], []
    for seed in (0, 1):
        words, scales, floats = weight(count, -(-width // 32) * 32, bits or 8, seed)
        matrices.append(floats[:, :width])
        if bits:
            products.append(net.call(LINEAR, x, *map(net.constant, (words, scales)), added, bits))
        else:
            products.append(net.op("linear", x, net.constant(np.float32(matrices[-1])), added))

    def expected(x):
        parts = x.astype(float).reshape(rows * norms, -1)
        normed = (parts / np.sqrt(np.mean(parts**2, -1, keepdims=True) + EPS)).reshape(x.shape)
        gate, up = (normed * gains @ matrix.T + bias for matrix in matrices)
        return gate / (1 + np.exp(-gate)) * up

    return net.build([net.op("mul.Tensor", net.op("silu", products[0]), products[1])]), expected


def check(program, expected, device, choices):
    with Runner(program, device, choices=choices) as runner:
        for scale in (1e-3, 50):
            x = scale * noise(*program.input_shapes["x"])
            poison(runner)
            assert_close(runner.run([0.0], x)[0], expected(x), label=str(choices))


@pytest.mark.parametrize(
    ("bits", "width", "gain"),
    [
        (4, 150, True),
        pytest.param(4, 4416, False, marks=pytest.mark.slow),
        pytest.param(8, 2210, True, marks=pytest.mark.slow),
        pytest.param(None, 1318, True, marks=pytest.mark.slow),
        (None, 150, False),
    ],
)
def test_a_norm_and_a_gate_are_one_dispatch(bits, width, gain, device):
    program, expected = layer(bits, width, gain=gain)
    (dispatch,) = compile_program(program, device.target).dispatches
    for name in dispatch.candidates:
        check(program, expected, device, {dispatch.family: name})


@pytest.mark.parametrize(
    ("options", "families"),
    [
        ({"rows": 2}, ["rows", "quantized", "quantized"]),
        ({"norms": 2}, ["rows", "quantized"]),
        ({"bias": True}, ["quantized", "quantized"]),
    ],
)
def test_what_one_kernel_cannot_do_stays_apart(options, families, device):
    program, expected = layer(8, **options)
    plan = compile_program(program, device.target)
    assert [each.family for each in plan.dispatches] == families
    check(program, expected, device, {})


def test_a_long_norm_in_another_order_is_not_taken_along(device):
    net, x = Net(), noise(300, 500)
    net.input("unread", (size("length", 1, 4),))
    turned = net.op("permute_copy", net.input("x", x.shape), [1, 0])
    normed = net.op("permute_copy", net.op("rms_norm", turned, [500, 300], None, EPS), [1, 0])
    matrix = noise(4, x.size, seed=1)
    program = net.build(
        [net.op("linear", net.op("view_copy", normed, [1, -1]), net.constant(matrix))]
    )
    with Runner(program, device) as runner:
        expected = matrix @ x.ravel().astype(float) / np.sqrt(np.mean(x**2.0) + EPS)
        assert_close(runner.run([0.0], x)[0][0], expected)


def test_a_state_that_is_normed_is_still_written_in_place():
    net, (words, scales, _) = Net(), weight(8, 32, 8)
    state = net.state("rows", noise(50, 32))
    normed = net.op("rms_norm", net.op("slice_copy.Tensor", state, 0, 3, 4, 1), [32], None, EPS)
    net.update(state, net.op("slice_scatter", state, net.input("x", (1, 32)), 0, 3, 4, 1))
    product = net.call(LINEAR, normed, *map(net.constant, (words, scales)), None, 8)
    plan = compile_program(net.build([product]))
    assert [each.family for each in plan.dispatches] == ["rows", "pointwise", "quantized"]


def test_a_large_product_leaves_its_norm_a_dispatch(device):
    program, _ = layer(4, 8192)
    plan = compile_program(program, dataclasses.replace(device.target, cores=1))
    assert [each.family for each in plan.dispatches] == ["rows", "quantized"]
