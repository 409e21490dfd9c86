"""The module is called as it was at export, and only its own differences count against it."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import wgtorch
from tests.exporter.support import Holder
from tests.verification.models import Fn
from wgtorch import Tolerance, WgtorchError

randn = torch.randn


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, a, b=None, c=None, *, times=1):
        return self.linear(a) * times + (0 if b is None else b) - (0 if c is None else c)

    def encode(self, batch):
        return self.linear(batch["left"]).tanh() - batch["right"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_plain_inputs_go_back_to_their_places(device, tmp_path):
    module, a, c = Options(), randn(2, 4), randn(2, 4)
    wgtorch.export(module, (a,), kwargs={"c": c, "times": 3}).save(tmp_path)
    program = wgtorch.load(tmp_path)
    for inputs in (None, (a, c), {"c": c, "a": a}):
        assert wgtorch.verify(program, inputs, module=module, device=device).ok
    other = {"c": c, "times": 2}
    assert not wgtorch.verify(program, (a,), kwargs=other, module=module, device=device).ok
    with wgtorch.Runner(program, device) as runner:
        torch.testing.assert_close(runner(a, c=c, times=3), module(a, c=c, times=3))
        for times in (2, None):
            with pytest.raises(WgtorchError, match="fixed at 3"):
                runner(a, c=c, times=times)


def test_the_exported_method_is_the_one_compared(device):
    module, batch = Options(), {"left": randn(2, 4), "right": randn(2, 4)}
    program = wgtorch.export(module, (batch,), method="encode")
    turned = dict(reversed(batch.items()))
    for inputs, model in ((None, module), ((turned,), module), ((batch,), module.encode)):
        assert wgtorch.verify(program, inputs, module=model, device=device).ok


def test_a_key_that_ends_another_path_does_not_swap_inputs(device):
    module, inner, outer = Fn(lambda batch: batch["a"]["b"] - batch["b"]), randn(3), randn(3)
    program = wgtorch.export(module, ({"a": {"b": inner}, "b": outer},))
    turned = {"b": outer, "a": {"b": inner}}
    assert wgtorch.verify(program, (turned,), module=module, device=device).ok


@pytest.mark.parametrize("origin", [3, {"method": 1}, {"arguments": {"kind": "dict", "items": 9}}])
def test_a_damaged_record_is_an_error(device, origin):
    program = replace(wgtorch.export(nn.Tanh(), randn(3)), metadata={"origin": origin})
    with pytest.raises(WgtorchError, match=r"metadata\.origin|neither"):
        wgtorch.verify(program, module=nn.Tanh(), device=device)


def _autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.t()).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_rms_norms_default_epsilon(device, dtype):
    wgtorch.assert_verifies(nn.RMSNorm(6).to(dtype), (randn(4, 6).to(dtype) * 1e-4,), device=device)


def test_eager_shortcuts_raise_no_false_alarm(device):
    wgtorch.assert_verifies(Fn(_autocast), (randn(8, 8),), device=device)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padding = {"src_key_padding_mask": torch.arange(5)[None] > 2}
    wgtorch.assert_verifies(encoder, (randn(1, 5, 8),), padding, device=device)


def test_verifying_leaves_the_module_as_it_was(device):
    def remember(self, x):
        self.seen = x
        self.count += 1
        return x.tanh()

    module = Holder(remember, seen=None, count=torch.zeros(()))
    wgtorch.record_references(wgtorch.export(nn.Tanh(), randn(3)), module=module)
    assert (module.seen, module.count) == (None, 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_that_the_program_lacks_is_laid_at_its_end(device, precision):
    layers, x = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)), randn(2, 6)
    program = wgtorch.export(layers, x, precision=precision)
    longer = nn.Sequential(*layers, Fn(lambda y: y * 1.015))
    report = wgtorch.verify(program, x, module=longer, device=device)
    assert report.first_failure.index == len(program.chain) - 1
    assert "steps that the program lacks" in report.verdict


def test_a_tie_excuses_only_what_it_explains(device):
    module = Holder(lambda s, x: s.linear(x.gather(1, x.topk(18)[1])), linear=nn.Linear(18, 3))
    x = randn(2, 20).relu()
    program = wgtorch.export(module, x)
    assert wgtorch.verify(program, x, module=module, device=device).ok
    module.linear.reset_parameters()
    references = wgtorch.record_references(program, x, module=module)
    assert not wgtorch.verify(program, references=references, device=device).ok


def test_a_limit_that_the_user_sets_is_never_waived(device):
    module, x = Fn(lambda x: x.topk(18)[1].float()), torch.zeros(2, 20)
    program = wgtorch.export(module, x)
    lenient = wgtorch.verify(program, x, module=module, device=device)
    assert (lenient.ok, lenient.outputs[0].limit) == (True, None)
    strict = Tolerance(outputs=1e-3)
    assert not wgtorch.verify(program, x, module=module, device=device, tolerance=strict).ok
