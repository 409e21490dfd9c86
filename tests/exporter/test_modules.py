"""Modules as users hold them, and what they are told when one cannot be exported."""

import copy
import dataclasses
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import wgtorch
from tests.exporter.support import Holder, constants, convnet
from wgtorch import WgtorchError

Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict
    label: str = "cat"


class Structured(nn.Module):
    def forward(self, x, batch, unused, *, scale=1.0, shift=None):
        y = x * scale + batch["pair"].low + shift
        return Result(y, {"pair": Pair(y - 1, batch["pair"].high * 2), 3: [None, y.relu()]})


def test_nested_and_keyword_inputs_and_results(exports, device):
    x, low, high, unused, shift = torch.randn(5, 2, 3)
    args, kwargs = (x, {"pair": Pair(low, high)}, unused), {"scale": 3.0, "shift": shift}
    program = exports(Structured(), *args, **kwargs)
    assert program.input_names == ("x", "batch.pair.low", "batch.pair.high", "unused", "shift")
    assert program.output_names == ("scores", "extras.pair.low", "extras.pair.high", "extras.3.1")
    with wgtorch.Runner(program, device) as runner:
        result = runner(*args, shift=shift)
    assert (type(result), result.label, result.extras[3][0]) == (Result, "cat", None)
    torch.testing.assert_close(result.extras["pair"].high, high * 2)


def test_one_tensor_given_twice_is_still_two_inputs(matches):
    x = torch.randn(3)
    program = wgtorch.export(lambda a, b: a - 2 * b, (x, x))
    matches(program, lambda a, b: a - 2 * b, x, torch.randn(3))


def test_numpy_inputs_and_other_methods(matches):
    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(3, 2)

        def encode(self, x):
            return self.encoder(x)

    module, x = Codec(), torch.randn(4, 3)
    program = wgtorch.export(module, np.asfortranarray(x.numpy()), method="encode")
    assert program.chain[0].source.module == "encoder"
    matches(program, module.encode, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_checkpoint_runs_in_float32(matches, dtype):
    module, x = convnet().to(dtype), torch.randn(1, 3, 5, 5).to(dtype)
    program = wgtorch.export(module, x)
    assert {data.dtype.name for data in constants(program)} == {"float32"}
    assert module[0].weight.dtype == dtype
    matches(program, module.float(), x.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_that_is_there_to_round_does(device, dtype):
    def model(x):
        return x.to(dtype).float() - x, (x * 3).to(dtype)

    x = torch.randn(99)
    report = wgtorch.assert_verifies(model, (x,), device=device)
    assert [output.error.largest for output in report.outputs] == [0, 0]


def test_channels_last(exports):
    module, x = convnet(), torch.randn(2, 3, 5, 5)
    exports(module.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda(matches):
    def forward(self, x):
        return self.memory(self.net(x) + torch.arange(5, device=x.device))[0]

    module, x = Holder(forward, net=convnet(), memory=nn.LSTM(5, 4)).eval(), torch.randn(2, 3, 5, 5)
    on_gpu = copy.deepcopy(module).cuda()
    matches(wgtorch.export(on_gpu, x.cuda()), module, x)
    assert on_gpu.net[0].weight.is_cuda


def test_the_module_is_left_as_it_was(matches):
    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        if self.grid is None:
            self.grid = torch.arange(3.0)
        self.last = self.layer(x) + self.grid
        return self.last

    module = Holder(forward, calls=0, seen=[], grid=None, layer=nn.Linear(3, 3))
    weight, x = module.layer.weight, torch.randn(3)
    program = wgtorch.export(module, x)
    assert (module.calls, module.seen, module.grid, module.training) == (0, [], None, True)
    assert not hasattr(module, "last")
    assert module.layer.weight is weight
    assert weight.requires_grad
    matches(program, module, x)


def test_a_function_may_close_over_modules(exports):
    layer, norm, x = nn.Linear(3, 3), nn.BatchNorm1d(3), torch.randn(2, 3)
    with pytest.raises(WgtorchError, match=r"training mode.*module 'norm'"):
        wgtorch.export(lambda x: norm(x), x)
    assert norm.num_batches_tracked == 0
    assert exports(lambda x: layer(x) @ layer.weight.data, x).chain[0].source.module == "layer"


def test_inference_mode(matches):
    with torch.inference_mode():
        module, x = nn.Linear(3, 2), torch.randn(3)
        inside = wgtorch.export(module, x)
    matches(inside, module, x)
    matches(wgtorch.export(module, x), module, x)


def test_an_input_changed_in_place_is_reported_and_the_example_is_spared(matches):
    x = torch.tensor([-1.0, 2.0])
    with pytest.warns(UserWarning, match="changes its input 'input' in place"):
        program = wgtorch.export(nn.ReLU(inplace=True), x)
    assert x[0] == -1
    matches(program, nn.ReLU(), x)


def test_a_transformers_cache_is_left_out_with_a_warning():
    from transformers import DynamicCache

    with pytest.warns(UserWarning, match="use_cache=False"):
        program = wgtorch.export(lambda x: (x + 1, DynamicCache()), torch.ones(2))
    assert program.structure["items"][1] == {"kind": "constant", "value": None}


class Branches(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(2, 4)

    def forward(self, x):
        self.hidden = self.hidden + x
        return self.hidden


def _recur(self, x):
    y, self.hidden = self.memory(x, self.hidden)
    return y


def _count(self, x):
    self.step += 1
    return x * self.step


REFUSED = {
    "state that starts as None": (
        lambda: Holder(_recur, memory=nn.LSTM(4, 2), hidden=None),
        r"state \('hidden'",
    ),
    "counter": (lambda: Holder(_count, step=0), r"state \('step'\)"),
    "dropout": (lambda: nn.Sequential(nn.Dropout()), r"training mode.*module '0'[\s\S]*\.eval\(\)"),
    "batch norm": (lambda: nn.BatchNorm1d(4), r"training mode[\s\S]*\.eval\(\)"),
    "attention dropout": (lambda: nn.TransformerEncoderLayer(4, 2, 4), "training mode"),
    "branch": (Branches, r"control flow.*\n.*test_modules.py:\d+: return x \+ 1 if[\s\S]*where"),
    "cond": (lambda: lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "control flow"),
    "item": (lambda: lambda x: x * x.max().item(), r"\.item\(\)"),
    "number result": (lambda: lambda x: x.max().item(), r"\.item\(\)"),
    "attribute": (Remembers, r"state \('hidden'\)"),
    "noise": (lambda: lambda x: x + torch.randn(4), "random numbers"),
    "wrong shape": (lambda: nn.Linear(3, 3), "could not trace"),
    "too few inputs": (lambda: nn.Bilinear(4, 4, 1), r"do not fit forward\(input1, input2\)"),
    "odd result": (lambda: lambda x: {"a": object()}, r"result\[a\] is a object"),
    "no result": (lambda: lambda x: None, "returns no tensors"),
    "int16": (lambda: lambda x: x.short(), "int16 tensors are not supported"),
    "bitcast": (lambda: lambda x: x.view(torch.int32), "reinterpreting bits"),
    "meta weights": (lambda: Holder(lambda m, x: m.w * 2, w=torch.ones(2, device="meta")), "meta"),
    "class": (lambda: nn.ReLU, "not its class"),
    "not a module": (lambda: 3, "expected a module, not int"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_say_what_to_do(name, capfd):
    make, message = REFUSED[name]
    with pytest.raises(WgtorchError, match=message):
        wgtorch.export(make(), torch.randn(2, 4))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "precision must be"),
        ({"opset": "tiny"}, "opset must be"),
        ({"budget": 0.1}, "only to precision='fp16'"),
        ({"method": "encode"}, "no method 'encode'"),
        ({"args": None}, "give example inputs"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(WgtorchError, match=message):
        wgtorch.export(nn.ReLU(), **{"args": torch.ones(2), **options})


def test_exported_programs_and_pt2_files(matches, tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = convnet()

        def forward(self, x, times, *, shift):
            return {"y": self.net(x) * times + shift, "none": None}

    module, x, shift = Scaled(), torch.randn(2, 3, 5, 5), torch.randn(5)
    exported = torch.export.export(module, (x, 3), {"shift": shift})
    before = str(exported.graph)
    torch.export.save(exported, tmp_path / "model.pt2")
    for model in (exported, tmp_path / "model.pt2"):
        program = matches(wgtorch.export(model), module, x, 3, shift=shift)
        assert (program.input_names, program.output_names) == (("x", "shift"), ("y",))
        assert program.chain[0].source.module == "net.0"
    assert str(exported.graph) == before
    with pytest.raises(WgtorchError, match=r"exported for inputs of \[\[2, 3, 5, 5\], \[5\]\]"):
        wgtorch.export(exported, x[:1])
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "model.pt2").read_bytes()[:999])
    with pytest.raises(WgtorchError, match=r"cut\.pt2"):
        wgtorch.export(tmp_path / "cut.pt2")


def test_dynamic_shapes_are_fixed_by_example_inputs(matches):
    module, x = nn.Linear(4, 2), torch.randn(5, 4)
    batch = {"input": {0: torch.export.Dim("batch")}}
    exported = torch.export.export(module, (x[:2],), dynamic_shapes=batch)
    fixed = wgtorch.export(exported, x)
    assert not fixed.sizes
    matches(fixed, module, x)
    with pytest.warns(UserWarning, match="has no max"):
        matches(wgtorch.export(exported), module, x)


def _smoothed(self, x):
    self.state = x if self.state is None else 0.9 * self.state + 0.1 * x
    return self.state


def _difference(self, x):
    before, self.state = x if self.state is None else self.state, x
    return x - before


@pytest.mark.parametrize("function", [_smoothed, _difference])
def test_a_state_that_the_same_input_leaves_unmoved(function):
    module = Holder(function, state=None)
    with pytest.raises(WgtorchError, match=r"mutates its own state \('state'\)"):
        wgtorch.export(module, torch.zeros(2, 3))
    assert module.state is None


def test_random_numbers_from_outside_torch():
    with pytest.raises(WgtorchError, match="random numbers outside torch"):
        wgtorch.export(Holder(lambda _, x: x + random.random()), torch.ones(3))
    unused = Holder(lambda _, x: x + (random.random() > 2))
    assert wgtorch.export(unused, torch.ones(3)).output_ids


def test_shifts_and_a_random_relu_at_rest(device):
    module = Holder(lambda s, x, i: (s.relu(x), i >> 2, i << (i % 3)), relu=nn.RReLU()).eval()
    wgtorch.assert_verifies(module, (torch.randn(9), torch.arange(-4, 5)), device=device)


def test_interpolating_bytes_is_refused():
    module = nn.Upsample(scale_factor=2, mode="bilinear")
    with pytest.raises(WgtorchError, match=r"Call \.float\(\) first"):
        wgtorch.export(module, torch.zeros(1, 3, 4, 4, dtype=torch.uint8))


def test_errors_say_only_what_applies_and_name_the_module():
    x, layer = torch.randn(3, 4), nn.TransformerEncoderLayer(4, 1, 4)
    with pytest.raises(WgtorchError, match="branch on a mask unless they are told is_causal"):
        wgtorch.export(nn.TransformerEncoder(layer, 1, None, False).eval(), (x, torch.zeros(3, 3)))
    with pytest.raises(WgtorchError, match=r"branches on a tensor's values(?s:.*)separately\.$"):
        wgtorch.export(lambda x: x if x.sum() > 0 else -x, x)
    huge = Holder(lambda self, x: x + self.offset, offset=torch.tensor([2**40]))
    with pytest.raises(WgtorchError, match=r"a constant of call 0 \(aten.add.Tensor in inner\)"):
        wgtorch.export(Holder(lambda self, x: self.inner(x), inner=huge), x.long(), check=False)


def test_hooks_that_a_first_run_adds_are_not_added_twice():
    """As transformers collects hidden states."""

    class Collecting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.hooked = nn.ReLU(), False

        def forward(self, x):
            if not self.hooked:
                self.layer.register_forward_hook(lambda *call: seen.append(call[2]))
                self.hooked = True
            seen.clear()
            self.layer(x)
            return tuple(seen)

    module, seen = Collecting(), []
    assert len(wgtorch.export(module, (torch.randn(3),)).outputs) == 1
    assert len(module(torch.randn(3))) == 1
