"""A pooled row and its small products share a dispatch, where that is right and repays."""

import numpy as np
import pytest

from tests.operators.harness import assert_close
from tests.runtime.programs import Net, eager, noise
from tests.runtime.test_shader_reuse import shared_plan
from wgtorch import Runner, verify
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu import runner


def pooled(net, shape):
    """The means of an image that lies channels-last, as it does after a convolution."""
    image = net.op("permute_copy", net.input("x", shape), [0, 3, 1, 2])
    return net.op("mean.dim", image, [2, 3], True)


def block(shape, hidden, outputs=None, between=lambda net, x: net.op("silu", x)):
    net = Net()
    squeezed = between(net, net.conv(pooled(net, shape), hidden))
    return net.build([net.op("sigmoid", net.conv(squeezed, outputs or shape[-1]))])


def batch_norm(net, x):
    count = x.shape[1]
    terms = (net.weight(count), net.weight(count), net.weight(count), net.constant(np.ones(count)))
    return net.op("relu", net.op("_native_batch_norm_legit_no_training", x, *terms, 0.1, 1e-5)[0])


def two_sources(net, x):
    return net.op("mul.Tensor", x, net.op("cos", x))


def families(program, target=None):
    return [each.family for each in compile_program(program, target or Target()).dispatches]


def check(program, device, x=None):
    x = noise(*program.input_shapes["x"]) + 1 if x is None else x
    values = eager(program, x)
    with Runner(program, device) as running:
        for actual, index in zip(running.run(x), program.output_ids, strict=True):
            assert_close(actual, values[index])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("shape", "hidden", "outputs"),
    [((3, 7, 5, 13), 6, 13), ((1, 3, 3, 1100), 5, 2101), ((1, 19, 23, 4), 1, 3)],
)
def test_three_stages_are_one_dispatch(shape, hidden, outputs, shared, device, monkeypatch):
    program = block(shape, hidden, outputs)
    assert families(program, device.target) == ["excitation"]
    if shared:
        monkeypatch.setattr(runner, "plan_for", shared_plan)
    check(program, device)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (block((1, 20, 20, 200), 8), ["reduce", "excitation"]),
        (block((1, 2, 2, 1284), 8), ["reduce", "excitation"]),
        (block((1, 2, 2, 300), 300), ["excitation", "matmul"]),
        (block((17, 2, 2, 8), 4), ["reduce", "matmul", "matmul"]),
        (block((2, 3, 3, 8), 6, between=batch_norm), ["excitation"]),
        (
            block((2, 3, 3, 8), 6, between=lambda net, x: batch_norm(net, batch_norm(net, x))),
            ["excitation", "matmul"],
        ),
        (
            block((2, 3, 3, 8), 6, between=lambda net, x: net.op("flip", x, [1])),
            ["excitation", "matmul"],
        ),
        (block((2, 3, 3, 8), 6, between=two_sources), ["excitation", "matmul"]),
    ],
    ids=["image", "width", "weights", "rows", "norm", "bindings", "order", "two sources"],
)
def test_a_dispatch_takes_the_stages_that_suit_it(program, expected, device):
    assert families(program) == expected
    check(program, device)


@pytest.mark.parametrize("repeated", [False, True])
def test_a_stage_that_others_read_is_computed_once(repeated, device):
    """These means cancel, so a second order of adding would give other ones."""
    net, x = Net(), noise(2, 50, 16)
    given = net.input("x", x.shape)
    means = net.op("mean.dim", given, [1], False)
    product = net.op("linear", means, net.weight(16, 16), None)
    program = net.build([product, net.op("mean.dim", given, [1], False) if repeated else means])
    assert families(program) == ["reduce", "matmul"]
    assert verify(program, (x - x.mean(1, keepdims=True),), device=device).ok


def test_a_very_wide_result_stays_within_a_software_adapters_loops(device):
    program = block((1, 3, 3, 2), 2, 250_000)
    assert families(program, device.target) == ["excitation"]
    check(program, device)


def test_a_nan_reaches_its_own_image_only(device):
    x = noise(2, 3, 3, 10)
    x[0, -1, -1, -1] = np.nan
    check(block(x.shape, 3), device, x)


def test_a_state_that_is_pooled_is_still_written_in_place(device):
    net, weight, rows = Net(), noise(4, 8, seed=1), noise(1, 50, 8)
    state = net.state("rows", rows)
    means = net.op("mean.dim", state, [1], False)
    net.update(state, net.op("slice_scatter", state, net.input("x", (1, 1, 8)), 1, 3, 4, 1))
    program = net.build([net.op("linear", means, net.constant(weight), None)])
    assert families(program) == ["reduce", "pointwise", "matmul"]
    with Runner(program, device) as running:
        (actual,) = running.run(np.full((1, 1, 8), 100, np.float32))
    assert_close(actual, rows.mean(1, float) @ weight.T)


def test_blocks_of_different_shapes_share_a_quick_shader():
    blocks = block((1, 7, 7, 96), 4), block((1, 5, 3, 240), 12)
    first, second = (shared_plan(each, Target()).shaders for each in blocks)
    assert first == second
