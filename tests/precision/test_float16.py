from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgtorch
from tests.marks import slow, sweep
from tests.verification.models import Fn, build, relative_error, subject
from wgtorch import WgtorchError, to_float16
from wgtorch.precision.float16 import describe
from wgtorch.precision.ranges import measure
from wgtorch.precision.rescaling import rescale
from wgtorch.program.model import Tensor
from wgtorch.reference.flow import Flow

pytestmark = pytest.mark.filterwarnings("ignore:every sample is constant")
randn = torch.randn


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def error(program, module, inputs, device, fuse=True):
    with wgtorch.Runner(program, device, fuse=fuse) as runner, torch.no_grad():
        return relative_error(runner.run(*(x.numpy() for x in inputs))[0], module(*inputs))


def weight_bytes(program):
    return sum(e.data.nbytes for e in program.values if getattr(e, "data", None) is not None)


def wide(program):
    """The operators, other than the last, whose results are float32."""
    calls = program.chain[:-1]
    return [c.name for c in calls if program.tensor(program.writes(c)[0]).dtype == "float32"]


def said(program):
    return "\n".join(describe(program))


def spelled_out_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


def masked_softmax(x, keep):
    return (x + (1 - keep) * torch.finfo(torch.float32).min).softmax(-1)


def decoder(gain, activation=nn.ReLU):
    """Hidden activations are `gain` times their usual size, and the output is not."""
    net = nn.Sequential(nn.Conv2d(4, 16, 3), activation(), nn.Conv2d(16, 1, 1))
    net[0].weight.data *= gain
    net[0].bias.data *= gain
    net[2].weight.data /= gain
    return net, (randn(1, 4, 12, 12),)


def hot_decoder():
    net = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Conv2d(16, 1, 1))
    net[0].weight.data *= 2000
    net[2].weight.data /= 50
    return net, (randn(1, 4, 12, 12) * 60,)


TRAPS = {
    "square overflows": lambda: (Fn(spelled_out_layer_norm), (randn(4, 96) * 400,)),
    "square vanishes": lambda: (
        Fn(lambda x: x / x.pow(2).mean(-1, True).sqrt()),
        (randn(4, 96) * 1e-4,),
    ),
    "pooled sum overflows": lambda: (nn.AdaptiveAvgPool2d(1), (randn(1, 8, 112, 112) + 20,)),
    "instance norm of a large plane": lambda: (
        nn.InstanceNorm2d(4),
        (randn(1, 4, 128, 128) * 30 + 10,),
    ),
    "positions past 2048": lambda: (nn.ConvTranspose1d(2, 2, 4, 2, 1), (randn(1, 2, 3000),)),
    "phases past 2048": lambda: (
        Fn(lambda i: i.float().cumsum(0).sin()),
        (torch.ones(3000).long(),),
    ),
    "hot decoder": hot_decoder,
    "cold decoder": lambda: decoder(1e-8),
    "hot through gelu": lambda: decoder(1e6, nn.GELU),
    "mask of float32's minimum": lambda: (Fn(masked_softmax), (randn(2, 6), torch.eye(2, 6))),
    "epsilon below float16": lambda: (nn.LayerNorm(8, eps=1e-12), (torch.zeros(2, 8),)),
    "small differences of large values": lambda: (
        Fn(lambda x: F.layer_norm((x + 900).cumsum(0), [32])),
        (randn(4, 32),),
    ),
    "a threshold that gradients miss": lambda: (
        Fn(lambda x: ((x.cumsum(0) + 1000).cumsum(1) > 1000).float()[:, :1] - 0.5),
        (randn(64, 2) * 0.05,),
    ),
}


@pytest.mark.parametrize(
    "name", sweep(TRAPS, "square overflows", "phases past 2048", "hot decoder")
)
def test_a_trap_is_within_half_a_percent(name, device):
    module, inputs = TRAPS[name]()
    program = wgtorch.export(module.eval(), inputs, precision="fp16")
    assert error(program, module, inputs, device) <= 5e-3, said(program)


def test_an_ordinary_model_is_all_float16(device):
    model, narrow = subject("cnn"), subject("cnn", "fp16").program
    assert weight_bytes(narrow) * 2 == weight_bytes(model.program)
    assert wide(narrow) == []
    assert 0 < error(narrow, model.module, (randn(1, 3, 16, 16),), device) < 3e-3
    assert {e.dtype for e in model.program.values if isinstance(e, Tensor)} == {"float32", "int64"}


class Residual(nn.Module):
    """Hot tensors joined by a sum, a concatenation, pooling, a gate and a clamp."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.Linear(8, 3)
        self.first.weight.data *= 3e5
        self.first.bias.data *= 3e5
        self.last.weight.data /= 3e5

    def forward(self, x):
        hot = self.first(x).clamp(0, 4e5)
        hot = hot + self.second(hot).relu() * x.sigmoid() + 1e4
        return self.last(torch.cat([hot, F.max_pool2d(hot, 3, 1, 1)], 1).mean((2, 3)))


HOT = {
    "hot": hot_decoder,
    "cold": lambda: decoder(1e-8),
    "weights past the limit": lambda: decoder(1e7),
    "residual": lambda: (Residual(), (randn(1, 4, 6, 6),)),
}


@pytest.mark.parametrize("opset", ["full", slow("base")])
@pytest.mark.parametrize("make", HOT.values(), ids=HOT)
def test_rescaling_keeps_the_function_and_needs_no_float32(make, opset, device):
    module, inputs = make()
    program, sample = wgtorch.export(module, inputs, opset=opset), [inputs[0].numpy()]
    ranges, (before,) = measure(Flow(program), [sample])
    _, (after,) = measure(Flow(rescale(Flow(program), ranges, set()).program), [sample])
    np.testing.assert_array_equal(after[0], before[0])

    narrow = to_float16(program, [inputs], opset=opset)
    assert "Scaled the result of call" in said(narrow)
    assert "Kept" not in said(narrow)
    assert weight_bytes(narrow) * 2 <= weight_bytes(program) + 8
    if opset == "base":
        # The integers are max-pool's indices, which nothing reads.
        assert {e.dtype for e in narrow.values if isinstance(e, Tensor)} <= {"float16", "int32"}
    assert error(narrow, module, (inputs[0] * 4,), device) < 3e-3
    report = wgtorch.verify(narrow, inputs, module=module, device=device, repeats=1)
    assert report.ok, report


def test_a_shared_weight_is_scaled_only_for_the_layer_that_needs_it(device):
    x, weight = np.float32([[3e3, 1e3]]), np.float32([[40, 1], [2, 30]])

    def function(call, x):
        hot = call("mm", call("relu", call("mm", x, weight)), weight / 1e4)
        return call("add.Tensor", hot, call("mm", call("tanh", x), weight))

    program = to_float16(build(function, x), [(x,)])
    with wgtorch.Runner(program, device) as runner:
        expected = x @ weight @ weight / 1e4 + np.tanh(x) @ weight
        assert relative_error(runner.run(x)[0], expected) < 2e-3
    assert "Scaled" in said(program)


def test_what_cannot_be_rescaled_is_kept_or_refused():
    module, inputs = decoder(1e6, nn.Hardswish)
    program = wgtorch.export(module, inputs)
    narrow = to_float16(program, [inputs])
    first = narrow.tensor(narrow.chain[0].args[1]).data
    np.testing.assert_array_equal(first, module[0].weight.detach())
    assert wide(narrow) == ["aten.convolution.default", "aten.hardswish.default"]
    assert "Kept a weight of call 0 (aten.convolution.default in 0) in float32: it reaches" in said(
        narrow
    )
    with pytest.raises(WgtorchError, match=r"(?s)base opset.*result of call 0 .*65504"):
        to_float16(program, [inputs], opset="base")


def test_headroom_is_kept_for_unseen_inputs(device):
    module, x = Fn(lambda x: x.cumsum(0).cumsum(1).tanh()), torch.full((8, 8), 300.0)
    program = wgtorch.export(module, (x,), precision="fp16")
    assert "within 8 times" in said(program)
    assert wgtorch.verify(program, (x * 7,), device=device).ok


def test_squares_get_the_square_of_that_headroom():
    program = wgtorch.export(Fn(spelled_out_layer_norm), (randn(4, 96) * 50,), precision="fp16")
    assert wide(program)[:3] == ["aten.pow.Tensor_Scalar", "aten.mean.dim", "aten.add.Tensor"]
    assert "within 64 times" in said(program)


def test_a_mask_that_the_samples_leave_open_is_still_kept():
    program = wgtorch.export(Fn(masked_softmax), (randn(2, 6), torch.ones(2, 6)), precision="fp16")
    assert wide(program) == ["aten.mul.Tensor", "aten.add.Tensor"]


def test_every_sample_counts():
    module, (x,) = decoder(1)
    program = wgtorch.export(module, (x,))
    assert "Scaled" not in said(to_float16(program, [(x,)]))
    assert "Scaled" in said(to_float16(program, [(x,), {"input": x * 1e5}, x.numpy()]))


def test_modules_can_be_pinned():
    model = subject("transformer")
    program = to_float16(model.program, [model.inputs], keep_float32=["up", "emb*"])
    tensors = [(call.source.module, program.reads(call)) for call in program.chain]
    pinned = {
        module
        for module, reads in tensors
        if any(getattr(program.tensor(i).data, "dtype", None) == np.float32 for i in reads)
    }
    assert pinned == {"embed", "up"}
    assert wide(program) == ["aten.embedding.default", "aten.linear.default"]
    with pytest.raises(WgtorchError, match=r"module 'upp'.*embed, norm"):
        to_float16(model.program, [model.inputs], keep_float32=["upp"])


def test_weights_whose_rounding_spoils_the_outputs_stay_wide_by_default(device):
    layer, x = nn.Linear(128, 128, bias=False), randn(4, 128)
    layer.weight.data = 1 + 1e-3 * randn(128, 128)  # Only what is beyond the 1 reaches the output.
    x = (x - x.mean(1, keepdim=True),)
    assert error(wgtorch.export(layer, x, precision="fp16"), layer, x, device) < 2e-2


@pytest.mark.parametrize("budget", [1e-4, 0])
def test_a_budget_is_met(budget, device):
    model, narrow = subject("transformer"), subject("transformer", "fp16").program
    assert narrow.metadata["float16"]["error"] > 1e-4
    program = to_float16(model.program, [model.inputs], budget=budget)
    assert program.metadata["float16"]["error"] <= budget
    assert error(program, model.module, model.inputs, device) <= 1.5 * budget + 1e-6
    assert (weight_bytes(program) < 0.99 * weight_bytes(model.program)) == (budget > 0)


def test_only_the_sensitive_tensor_is_kept():
    module = Fn(lambda x: (x.tanh().cumsum(0) + 900).softmax(0).cumsum(1).exp().cumsum(0))
    program = wgtorch.export(module, (randn(3, 16),), precision="fp16", budget=5e-3)
    assert wide(program) == ["aten.add.Tensor"]
    assert "sensitive" in said(program)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"samples": []}, "at least one sample"),
        ({"samples": [(np.zeros(3, "float32"),)]}, "must have shape"),
        ({"budget": -1}, "0 or more"),
        ({"opset": "half"}, "'full' or 'base'"),
        ({"opset": "base", "keep_float32": ["stem"]}, "cannot keep"),
        ({"opset": "base", "budget": 1e-6}, "the budget is 1e-06"),
    ],
)
def test_bad_requests_are_refused(options, words):
    model = subject("cnn")
    with pytest.raises(WgtorchError, match=words):
        to_float16(model.program, **{"samples": [model.inputs], **options})


def test_damaged_metadata_is_an_error():
    with pytest.raises(WgtorchError, match=r"metadata\.float16"):
        describe(replace(subject("cnn").program, metadata={"float16": {"scales": 3}}))


GUARDED = {
    "normalize": F.normalize,
    "cosine": lambda x: F.cosine_similarity(x, x.flip(1)),
    "added": lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-12),
    "rsqrt": lambda x: x * (x.square().mean(1, keepdim=True) + 1e-12).rsqrt(),
}


@pytest.mark.parametrize("name", GUARDED)
def test_an_epsilon_still_guards_a_row_of_zeros(device, name):
    module, x = Fn(GUARDED[name]), randn(4, 6)
    program = wgtorch.export(module, (x,), precision="fp16")
    assert error(program, module, [x * torch.tensor([[1], [0], [1], [1]])], device) < 5e-3


def test_an_additive_mask_that_was_all_zeros(device):
    module, x = Fn(lambda x, mask: (x * 2 + mask).softmax(-1).cumsum(-1)), randn(3, 5)
    program = wgtorch.export(module, (x, torch.zeros(3, 5)), precision="fp16")
    mask = torch.full((3, 5), -1e9).triu()
    assert error(program, module, [x, mask], device) < 5e-3


@pytest.mark.parametrize("fill", [0.0, 1.0, torch.nan])
def test_constant_samples_get_a_warning(fill):
    with pytest.warns(UserWarning, match="every sample is constant"):
        wgtorch.export(nn.Linear(4, 4), torch.full((2, 4), fill), precision="fp16")


@pytest.mark.parametrize(
    "options",
    [
        {"calibration": "photos/"},
        {"calibration": 3},
        {"budget": "a"},
        {"keep_float32": [nn.ReLU()]},
    ],
)
def test_options_of_the_wrong_type(options):
    with pytest.raises(WgtorchError, match=next(iter(options))):
        wgtorch.export(nn.Linear(4, 4), randn(2, 4), precision="fp16", **options)
