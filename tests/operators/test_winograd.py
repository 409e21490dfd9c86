"""Winograd's convolution: each variant, its pieces, and the inputs that a transform would spoil."""

import copy
import dataclasses

import numpy as np
import pytest
import torch

import wgtorch
from tests.marks import slow
from tests.operators.harness import assert_close
from tests.operators.variable import poison, size
from tests.runtime.test_shader_reuse import shared_plan
from wgtorch import Builder, Runner
from wgtorch.ops import winograd
from wgtorch.ops.core.target import Fragment, Target
from wgtorch.runtime.compiler.compilation import compile_program

WIDE = Target(f16=True, cores=128, workgroup_bytes=49_152)
KERNELS = ["tile", "row"]
FORCED = {"winograd": "tile"}


def noise(*shape, dtype="float16"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def convolved(builder, x, weight, bias=None, padding=(1, 1), stride=1, **options):
    constants = builder.constant(weight), None if bias is None else builder.constant(bias)
    settings = [stride] * 2, [*padding], [1, 1], False, [0, 0], 1
    return builder.call("aten.convolution.default", x, *constants, *settings, **options)


def layer(shape, weight, **options):
    """Its result is not rounded, so that only the kernels' own error shows."""
    builder = Builder()
    x = builder.input("x", shape, weight.dtype)
    return builder.build(convolved(builder, x, weight, dtype="float32", **options))


def in_torch(x, weight, bias=None, padding=(1, 1)):
    arrays = (a if a is None else torch.from_numpy(a).double() for a in (x, weight, bias))
    return torch.nn.functional.conv2d(*arrays, padding=padding).numpy()


def forced(program, device, kernel="row"):
    runner = Runner(program, device, choices={"winograd": kernel})
    assert kernel in {dispatch.kernel for dispatch in runner.plan.dispatches}
    poison(runner)
    return runner


def families(program, target):
    return [dispatch.family for dispatch in compile_program(program, target).dispatches]


@pytest.mark.parametrize(
    ("kernel", "shape", "outputs", "padding"),
    [
        ("tile", (2, 7, 11, 5), 5, (0, 2)),
        *(slow(kernel, (3, 35, 13, 16), 23, (1, 0)) for kernel in KERNELS),
        *(slow(kernel, (1, 4, 1, 4), 8, (4, 1)) for kernel in KERNELS),
    ],
)
def test_each_kernel_matches_torch(device, kernel, shape, outputs, padding):
    x, weight, bias = noise(*shape), noise(outputs, shape[1], 3, 3), noise(outputs)
    with forced(layer(shape, weight, bias=bias, padding=padding), device, kernel) as runner:
        assert_close(runner.run(x)[0], in_torch(x, weight, bias, padding))


@pytest.mark.parametrize("kernel", [slow("tile"), "row"])
def test_no_pixel_spoils_results_whose_windows_lack_it(device, kernel):
    weight = noise(8, 32, 3, 3)
    weight[4:, 3] = 0
    weight[0] = np.arange(32 * 9).reshape(32, 3, 3) == 4  # It copies the first channel.
    faint = noise(1, 32, 10, 11) / 256
    with forced(layer(faint.shape, weight), device, kernel) as runner:
        for spike in (1, 4, 8, 16, 64, 65_504, np.inf, -np.inf, np.nan):
            for place in ((0, 3, 5, 6), (0, 0, 4, 3), (0, 0, 9, 9)):
                x = faint.copy()
                x[place] = spike
                (actual,), expected = runner.run(x), in_torch(x, weight)
                for output, usual in enumerate(in_torch(faint, weight)[0].std((1, 2))):
                    pair = actual[0, output], expected[0, output]
                    np.testing.assert_allclose(*pair, 1e-5, 2**-11 * usual)
        x = np.where(np.arange(11) < 5, faint * 256, 0).astype("float16")
        assert not runner.run(x)[0][..., 6:].any()


def with_shader_changed(device, old, new):
    faulty = copy.copy(device)
    faulty._compiling = lambda text: device._compiling(text.replace(old, new))
    return faulty


def test_ordinary_activations_are_not_computed_directly(device):
    """That way is right too, so nothing else would show that it was always taken."""
    x, weight = np.maximum(noise(1, 32, 10, 11), 0), noise(8, 32, 3, 3)
    faulty = with_shader_changed(device, "+= taps *", "-= taps *")
    with forced(layer(x.shape, weight), faulty) as runner:
        assert_close(runner.run(x)[0], in_torch(x, weight))
        x[0, 0, 5, 5] = 60_000
        assert not np.allclose(runner.run(x)[0], in_torch(x, weight), 0.1)


def residual(shape, weight, then=lambda builder, y: y):
    builder = Builder()
    x = builder.input("x", shape, "float16")
    x = builder.call("aten.permute_copy.default", x, [0, 3, 1, 2])
    y = convolved(builder, x, weight, noise(len(weight)))
    y = builder.call("aten.mul.Tensor", y, builder.call("aten.sigmoid.default", y))
    return builder.build(then(builder, builder.call("aten.add.Tensor", x, y)))


def centred(builder, y):
    return builder.call("aten.sub.Tensor", y, builder.call("aten.mean.dim", y, [2, 3], True))


@pytest.mark.parametrize(
    ("room", "count", "plan_for"), [(168, 2, None), slow(96, 3, None), slow(84, 6, shared_plan)]
)
def test_pieces_fit_their_room_and_keep_their_epilogue(device, monkeypatch, room, count, plan_for):
    monkeypatch.setattr(winograd, "MOST_BYTES", 4 * winograd.POSITIONS * room)
    if plan_for:
        monkeypatch.setattr("wgtorch.runtime.gpu.runner.plan_for", plan_for)
    x, weight = noise(2, 5, 4, 10), noise(10, 10, 3, 3) / 8
    planes = x.transpose(0, 3, 1, 2)
    y = in_torch(planes, weight, noise(10))
    expected = planes + y / (1 + np.exp(-y))
    with forced(residual(x.shape, weight, centred), device) as runner:
        assert_close(runner.run(x)[0], expected - expected.mean((2, 3), keepdims=True), "float16")
        kinds = [dispatch.family for dispatch in runner.plan.dispatches]
    assert kinds[: 3 * count + 1] == ["winograd", "matmul", "winograd"] * count + ["reduce"]


def test_pieces_share_their_shaders_for_a_quick_start():
    plan = shared_plan(residual((1, 512, 512, 128), noise(128, 128, 3, 3)), Target(f16=True))
    shaders = [each.shader for each in plan.dispatches if each.family == "winograd"]
    assert (len(shaders), len(set(shaders))) == (6, 2)


def test_a_large_image_stays_within_the_default_limits():
    program = residual((1, 512, 512, 128), noise(128, 128, 3, 3))
    plan = compile_program(program, Target(f16=True))
    assert [dispatch.family for dispatch in plan.dispatches].count("matmul") == 3
    assert max(buffer.size for buffer in plan.buffers) <= Target().binding_bytes
    assert plan.bytes_of("weights") < 2.01 * 9 * 128 * 128


def test_it_is_chosen_only_for_wide_float16_layers_without_matrix_units():
    shape, weight = (1, 256, 64, 64), noise(256, 256, 3, 3)
    wide = layer(shape, weight)
    assert all("winograd" in families(wide, target) for target in (WIDE, Target()))
    others = [
        (layer(shape, weight.astype("float32")), dataclasses.replace(WIDE, choices=FORCED)),
        (layer((1, 256, size("side", 32, 64), 64), weight), WIDE),
        (layer(shape, weight, stride=2), WIDE),
        (layer((1, 64, 14, 14), noise(64, 64, 3, 3)), WIDE),
        (wide, dataclasses.replace(WIDE, subgroups=True, fragment=Fragment(16, 16, 16, 32))),
        (wide, dataclasses.replace(WIDE, choices={"winograd": "off"})),
    ]
    assert not any("winograd" in families(*pair) for pair in others)


@pytest.mark.slow
def test_verify_allows_for_mixed_tiles_and_no_more(device, monkeypatch):
    monkeypatch.setattr("wgtorch.runtime.gpu.tuning_file.load", lambda adapter: FORCED)
    x, weight = noise(1, 32, 24, 24), noise(8, 32, 3, 3)
    x[0, 0, 5, 6] = 2000
    program = layer(x.shape, weight)
    assert wgtorch.verify(program, [x], device=device).ok
    faulty = with_shader_changed(device, "var sum1_1 = ", "var sum1_1 = 1.02 * ")
    assert not wgtorch.verify(program, [x], device=faulty).ok
