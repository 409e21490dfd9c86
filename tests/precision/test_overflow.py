"""A finite value that overflows its float16 store is a fault. A mask or an infinity is not."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import wgtorch
from tests.generation.models import decoder
from tests.runtime.programs import noise
from tests.verification.models import build
from wgtorch import WgtorchError
from wgtorch.ops.core.target import Target
from wgtorch.program.steps import Row, step_inputs
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu import faults, native

HALF = {"dtype": "float16"}


@pytest.fixture(autouse=True)
def stores_halves(device):
    if not device.target.f16:
        pytest.skip("without shader-f16, activations are float32")


@pytest.fixture(scope="module")
def layers():
    torch.manual_seed(0)
    named = {name: nn.Linear(8, 8) for name in ("first", "second", "third")}
    module = nn.Sequential(OrderedDict(**named, last=nn.Sigmoid())).eval()
    return module, wgtorch.export(module, (torch.tensor(noise(4, 8)),), precision="fp16")


def stored(width, before=lambda c, x: c("neg", x, **HALF)):
    """Stores `before(x)` as float16, since a product reads it."""
    x = np.zeros((2, width), "float32")
    return build(lambda c, x: c("cumsum", before(c, x), 0, dtype="float32"), x), x


def test_the_first_layer_to_overflow_is_named_with_the_remedy(layers, device):
    module, program = layers
    x, named = noise(4, 8), r"in first\): float16 overflows.*--calibration.*--keep-float32"
    with wgtorch.Runner(program, device) as runner:
        with pytest.raises(WgtorchError, match=named):
            runner.run(x * 1e6)
        good = runner.submit(x)[0].numpy()
        with pytest.raises(WgtorchError, match=named):
            runner.submit(x * 1e6)[0].numpy()
        np.testing.assert_array_equal(runner.run(x)[0], good)
    np.testing.assert_allclose(good, module(torch.tensor(x)).detach(), atol=2e-3)


@pytest.mark.parametrize("tolerance", [None, wgtorch.Tolerance(atol=1e30)])
def test_verify_still_reports(layers, tolerance, device):
    module, program = layers
    x = torch.tensor(noise(4, 8)) * 1e6
    report = wgtorch.verify(program, (x,), module=module, device=device, tolerance=tolerance)
    assert report.first_failure.module == "first"
    assert "Float16 overflows" in report.verdict


@pytest.mark.parametrize("width", [3, 8])
def test_the_limit_is_exact_and_an_infinity_hides_nothing(width, device):
    program, x = stored(width)
    x[0, :2] = np.inf, np.nan
    with wgtorch.Runner(program, device) as runner:
        for sign in (1, -1):
            x[0, -1] = sign * np.nextafter(np.float32(65520), 0)
            assert runner.run(x)[0][0, -1] == -sign * 65504
            for beyond in (65520, 3e38):
                x[0, -1] = sign * beyond
                with pytest.raises(WgtorchError, match=r"call 0 .*float16 overflows"):
                    runner.run(x)


def test_a_cast_overflows_like_any_store(device):
    program, x = stored(4, lambda c, x: c("_to_copy", x, **HALF))
    with wgtorch.Runner(program, device) as runner, pytest.raises(WgtorchError, match="overflows"):
        runner.run(x + 7e4)


def test_like_layers_share_a_shader_and_keep_their_names(device):
    def chain(c, x):
        for _ in range(5):
            x = c("mm", x, 16 * np.eye(4, dtype="float16"), **HALF)
        return x

    x = np.ones((4, 4), "float32")
    with wgtorch.Runner(build(chain, x), device) as runner:
        assert len({dispatch.shader for dispatch in runner.plan.dispatches[1:4]}) == 1
        for call in range(4):
            with pytest.raises(WgtorchError, match=f"^call {call} "):
                runner.run(x * 16.0 ** (3 - call))


MASKS = {
    "filled": lambda c, x, m: c(
        "where.self", c("lt.Scalar", m, 0), np.array(-3e38, "float32"), x, **HALF
    ),
    "scaled": lambda c, x, m: c("add.Tensor", x, c("mul.Scalar", c("sign", m), 65504.0), **HALF),
    "constant": lambda c, x, m: c("add.Tensor", x, np.array([0, 0, 0, -65504], "float16"), **HALF),
    "given": lambda c, x, m: c("add.Tensor", x, m, **HALF),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_is_no_overflow(mask, device):
    x, m = np.full((1, 4), -99, "float32"), np.array([[0, 0, 0, -65504]], "float32")
    program = build(lambda c, x, m: c("_softmax", mask(c, x, m), 1, False, **HALF), x, m)
    with wgtorch.Runner(program, device) as runner:
        np.testing.assert_allclose(runner.run(x, m)[0], [[1 / 3, 1 / 3, 1 / 3, 0]], atol=1e-3)


def test_the_status_takes_one_of_the_bindings():
    def total(c, first, *others):
        for other in others:
            first = c("add.Tensor", first, other, **HALF)
        return c("cumsum", first, 0)

    program = build(total, *[np.ones(4, "float32")] * 7)
    assert max(len(d.bindings) for d in compile_program(program, Target(f16=True)).dispatches) == 8


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.mix, self.head = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.register_buffer("cache", torch.zeros(4096, 8))
        self.register_buffer("runs", torch.zeros(()))

    def forward(self, x, gain):
        self.cache[2:3] = self.keys(x)
        self.runs += 1
        return self.head(self.mix(self.cache[:4]) * gain)


def test_a_cache_is_written_in_place_and_put_back_after_an_overflow(device):
    torch.manual_seed(0)
    x, one = noise(1, 8), np.ones(1, "float32")
    program = wgtorch.export(Cached().eval(), (torch.tensor(x), torch.ones(1)), precision="fp16")
    with wgtorch.Runner(program, device) as runner:
        assert "float16" in {port.storage for port in runner.plan.state}
        assert sum(dispatch.bytes for dispatch in runner.plan.dispatches) < 4096
        runner.run(x, one)
        before = runner.state()
        for inputs, layer in (((x * 1e7, one), "keys"), ((-x, one * 1e8), "mix")):
            with pytest.raises(WgtorchError, match=f"in {layer}"):
                runner.run(*inputs)
            np.testing.assert_equal(runner.state(), before)
        runner.run(-x, one)
        np.testing.assert_equal(runner.state(), {"cache": -before["cache"], "runs": 2})


def test_each_submitted_run_keeps_its_own_verdict(device, monkeypatch):
    program, x = stored(4)
    with wgtorch.Runner(program, device) as runner:
        outs = [wgtorch.GpuTensor.from_numpy(x, device) for _ in range(faults.SLOTS + 9)]
        bad = {1, 5, faults.SLOTS + 2}
        for n, out in enumerate(outs):
            if n == 4:  # As Ctrl-C would.
                monkeypatch.setattr(native, "submit", lambda *_: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    runner.submit(x)
                monkeypatch.undo()
            runner.submit(x + 1e5 * (n in bad), out=[out])
        for n, out in enumerate(outs):
            if n in bad:
                with pytest.raises(WgtorchError, match="overflows"):
                    out.numpy()
            else:
                assert not out.numpy().any()


def test_a_generator_names_the_layer_and_goes_on_afterwards(device):
    model = decoder(layers=1)
    model.model.embed_tokens.weight.data[257] *= 1e6
    program = wgtorch.export_generator(model, context=32)
    tokens, names = np.array([[5, 9, 30, 7]]), program.input_names
    samples = [step_inputs(names, tokens, [Row.alone(past, 4)], 32, past + 4) for past in (0, 4)]
    with wgtorch.Generator(wgtorch.to_float16(program, samples), device) as generator:
        first = list(generator.generate([5, 9], max_new_tokens=4))
        with pytest.raises(WgtorchError, match=r"in model\..*float16 overflows"):
            list(generator.generate([5, 9, 3, 257, 4], max_new_tokens=4))
        assert list(generator.generate([5, 9], max_new_tokens=4)) == first
