"""Modules that differentiate, joint graphs, and training with the parameters as state."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export.experimental import _export_forward_backward

import wgtorch
from tests.exporter.support import Holder
from wgtorch.exporter.rewrite import backward

aten = torch.ops.aten


def _gradients(self, x):
    """It counts on its caller to leave autograd on."""
    x = x.requires_grad_() if x.is_floating_point() else x
    y = self.net(x)
    return torch.autograd.grad(y.sin().sum(), [*self.parameters(), *[x] * x.requires_grad])


def _training_step(self, x, labels):
    with torch.enable_grad():
        loss = F.cross_entropy(self.net(x), labels)
        gradients = torch.autograd.grad(loss, list(self.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(self.parameters(), gradients, strict=True):
            parameter -= 0.1 * gradient
    return loss.detach()


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(float(wanted.detach().abs().max()), 0.1)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5 * scale)


def _attend(self, x):
    return F.scaled_dot_product_attention(
        x, x[:, :2].cos(), x[:, 2:], is_causal=True, enable_gqa=True
    )


def _encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(9, 8, padding_idx=0), layer, nn.RMSNorm(8))


NETS = {
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(4, 6, 3, 2, 1, groups=2),
            nn.GroupNorm(2, 6),
            nn.ConvTranspose2d(6, 3, 3, 2, 1, 1),
            nn.BatchNorm2d(3).eval(),
            nn.MaxPool2d(3, 2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.AvgPool2d(2),
            nn.Tanh(),
            nn.InstanceNorm2d(3, affine=True),
            nn.AdaptiveAvgPool2d(2),
        ),
        lambda: torch.randn(2, 4, 9, 8),
    ),
    "encoder": lambda: (_encoder(), lambda: torch.randint(0, 9, (2, 5))),
    "attention": lambda: (Holder(_attend), lambda: torch.randn(1, 4, 5, 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETS)
def test_a_module_may_return_gradients(name, device):
    net, draw = NETS[name]()
    module, x = Holder(_gradients, net=net), draw()
    program = wgtorch.export(module, draw())
    with wgtorch.Runner(program, device) as runner:
        assert_same(runner(x), module(x.clone()))
    for variant in (program, wgtorch.to_float16(program, [x])):
        report = wgtorch.verify(variant, (x,), module=module, device=device)
        assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("name", NETS)
def test_joint_graphs_of_every_kind(name, device):
    net, draw = NETS[name]()
    module = Holder(
        lambda m, x: m.net(x * m.gain if name == "attention" else x).sin().sum(), net=net
    )
    if name == "attention":
        module.gain = nn.Parameter(torch.ones(8))
    x, joint = draw(), _export_forward_backward(torch.export.export(module, (draw(),)))
    with wgtorch.Runner(wgtorch.export(joint), device) as runner:
        actual = runner(x)["gradients"].values()
    assert_same(actual, torch.autograd.grad(module(x), list(module.parameters())))


def test_a_joint_graph_returns_its_gradients_by_name(device):
    module = Holder(lambda m, x: m.net(x).tanh().sum(), net=nn.Linear(6, 3))
    program = wgtorch.export(
        _export_forward_backward(torch.export.export(module, (torch.randn(4, 6),)))
    )
    assert program.output_names == ("output", "gradients.net.weight", "gradients.net.bias")
    loss = module(x := torch.randn(4, 6))
    with wgtorch.Runner(program, device) as runner:
        actual = map(torch.tensor, runner.run(x.numpy()))
    assert_same(actual, [loss, *torch.autograd.grad(loss, list(module.parameters()))])


@pytest.mark.slow
def test_gradients_of_a_batch_that_varies(device):
    module = Holder(_gradients, net=nn.Conv2d(2, 3, 3, 2, 1))
    axes = {0: torch.export.Dim("batch", min=1, max=5)}
    program = wgtorch.export(module, torch.randn(2, 2, 6, 5), dynamic_shapes=((axes,),))
    with wgtorch.Runner(program, device) as runner:
        for x in (torch.randn(5, 2, 6, 5), torch.randn(1, 2, 6, 5)):
            assert_same(runner(x), module(x.clone()))


def test_training_follows_torch_and_leaves_the_module_alone(device):
    net = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))
    module, batch = Holder(_training_step, net=net), (torch.randn(8, 5), torch.arange(8) % 3)
    before = copy.deepcopy(module.state_dict())
    program = wgtorch.export(module, batch)
    report = wgtorch.verify(program, batch, module=module, device=device)
    assert report.ok, report
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    with wgtorch.Runner(program, device) as runner:
        losses = np.array([(runner(*batch), module(*batch)) for _ in range(10)])
    np.testing.assert_allclose(*losses.T, rtol=1e-4)
    assert losses[-1, 0] < 0.9 * losses[0, 0]


def test_backward_is_refused_by_name():
    def forward(self, x):
        self.net(x).sum().backward()
        return self.net.weight.grad

    with pytest.raises(wgtorch.WgtorchError, match=r"backward\(\).*torch\.autograd\.grad"):
        wgtorch.export(Holder(forward, net=nn.Linear(2, 2)), torch.ones(2))


def _attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("forward", "shapes"),
    [
        (lambda x, w, b: F.conv2d(x, w, b, (3, 2), (2, 0), (1, 2), 2), "2,4,9,8 6,2,3,2 6"),
        (lambda x, w: F.conv1d(x, w, None, 4, 3, groups=3), "1,3,10 3,1,2"),
        (lambda x, w: F.conv3d(x, w, padding=1), "1,2,3,4,5 3,2,2,3,1"),
        (lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 1), 1, 1, 2, (1, 3)), "2,4,5,4 4,3,3,2 6"),
        (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), "3,8,7"),
        (lambda x: F.max_pool3d(x, 2, 1), "1,2,3,4,5"),
        (lambda x: F.adaptive_max_pool2d(x, (3, 2)), "1,2,7,5"),
        (lambda x: F.avg_pool2d(x, (3, 2), 2, 1, True, False), "1,2,8,7"),
        (lambda x: F.avg_pool2d(x, 3, 2, 1, True), "1,2,8,7"),
        (lambda x: F.avg_pool3d(x, 2, divisor_override=3), "1,2,4,5,3"),
        (lambda x: F.adaptive_avg_pool3d(x, (2, 5, 3)), "1,2,5,3,7"),
        (lambda x: F.interpolate(x, scale_factor=(1.7, 0.6)), "1,2,5,7"),
        (lambda x: F.interpolate(x, 9, mode="nearest-exact"), "1,2,4"),
        (lambda x: F.interpolate(x, scale_factor=1.7, mode="trilinear"), "1,1,3,4,2"),
        (lambda x: F.interpolate(x, (7, 3), mode="bicubic", align_corners=True), "1,2,4,5"),
        (_attention(is_causal=True), "2,4,5,8 2,2,6,8 2,2,6,8"),
        (_attention(attn_mask=torch.eye(3).double(), scale=0.7), "1,1,3,4 1,1,3,4 1,1,3,4"),
    ],
)
def test_our_backward_rules_give_what_torchs_kernels_do(forward, shapes):
    used = []

    class Ours(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            used.append(operator in backward.DECOMPOSITIONS)
            result = backward.DECOMPOSITIONS.get(operator, operator)(*args, **(kwargs or {}))
            return tuple(result) if used[-1] and isinstance(result, list) else result

    sizes = ([int(n) for n in shape.split(",")] for shape in shapes.split())
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    loss = forward(*inputs).sin().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    with Ours():
        actual = torch.autograd.grad(loss, inputs)
    assert any(used)
    torch.testing.assert_close(actual, expected)
