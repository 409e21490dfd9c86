"""Shaders with their shapes left blank give what those written for one shape do."""

import dataclasses

import numpy as np
import pytest

from tests.operators import test_varying_cases as varying
from tests.operators.harness import Case, all_cases, assert_close, floats, image, weights
from wgtorch import Builder, Runner
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler.compilation import Compilation
from wgtorch.runtime.gpu import runner


def shared_plan(program, target, **ignored):
    target = dataclasses.replace(target, software=False)
    compilation = Compilation(program, target, fuse=True, on_shader=lambda source: None)
    return compilation.shared(compilation.plan())


def check(case, device, monkeypatch):
    monkeypatch.setattr(runner, "plan_for", shared_plan)
    program, inputs, arrays = case.build(case.precisions[0])
    with Runner(program, device) as running:
        actual = running.run(*inputs)
    for index, got, wanted in zip(program.output_ids, actual, case.expected(arrays), strict=True):
        storage = "float16" if program.tensor(index).dtype == "float16" else "float32"
        assert_close(got, wanted, storage, case.floor, repr(case))


def convolution(x, weight, stride, padding, groups=1, transposed=False):
    settings = [stride] * 2, [padding] * 2, [1, 1], transposed, [0, 0], groups
    return Case("convolution", x, weight, None, *settings)


@pytest.mark.parametrize(
    "case",
    [
        convolution(floats(2, 3, 11, 7), weights(5, 3, 3, 3), 2, 1),
        convolution(image(1, 8, 7, 5), weights(8, 1, 3, 3), 2, 1, groups=8),
        convolution(image(1, 4, 3, 5), weights(4, 6, 3, 3), 2, 1, transposed=True),
        convolution(image(1, 8, 7, 5), weights(12, 8, 1, 1), 2, 0),
        Case("bmm", floats(3, 19, 7), floats(3, 7, 37)),
        Case("upsample_bilinear2d.vec", image(1, 4, 3, 5), [7, 4], False, None),
        Case("mean.dim", floats(3, 37, 5), [1], False),
        Case("_softmax", floats(5, 67), 1, False),
    ],
    ids=repr,
)
def test_each_kind_of_kernel(case, device, monkeypatch):
    check(case, device, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("case", all_cases(), ids=repr)
def test_every_operator_case(case, device, monkeypatch):
    check(case, device, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("case", all_cases()[::7], ids=repr)
def test_blanks_beside_sizes_that_vary(case, device, monkeypatch):
    monkeypatch.setattr(runner, "plan_for", shared_plan)
    varying.check(case, device, lambda *ignored: [{}])


def test_layers_of_different_shapes_share_a_shader():
    b = Builder()
    x = b.input("x", (1, 8, 33, 31))
    for before, after, side, stride in [(8, 8, 3, 1), (8, 16, 3, 2), (16, 40, 5, 1), (40, 8, 3, 2)]:
        weight = b.constant(np.ones((after, before, side, side), np.float32))
        settings = [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
        x = b.call("aten.convolution.default", x, weight, None, *settings)
    plan = shared_plan(b.build([b.call("aten.mean.dim", x, [2, 3])]), Target())
    shaders = [each.shader for each in plan.dispatches if each.family == "convolution"]
    assert (len(shaders), len(set(shaders))) == (4, 1)
