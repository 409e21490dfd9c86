"""A module that was changed after export. The layer that changed is blamed, and no other."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional

import wgtorch
from tests.marks import sweep


def cnn():
    torch.manual_seed(0)
    layers = OrderedDict(
        stem=nn.Conv2d(3, 4, 3, padding=1),
        norm=nn.BatchNorm2d(4),
        act=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        conv=nn.Conv2d(4, 4, 3, padding=1),
        squash=nn.Tanh(),
        gap=nn.AdaptiveAvgPool2d(2),
        flat=nn.Flatten(),
        fc1=nn.Linear(16, 8),
        act1=nn.ReLU(),
        spare=nn.Identity(),
        fc2=nn.Linear(8, 8),
        act2=nn.ReLU(),
        ln=nn.LayerNorm(8),
        fc3=nn.Linear(8, 8),
        last=nn.ReLU(),
    )
    layers["norm"].running_var += 1
    return nn.Sequential(layers).eval(), (torch.randn(2, 3, 8, 8),)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(9, 8), nn.Embedding(6, 8)
        self.offset = nn.Parameter(torch.randn(1, 8, 8))
        self.register_buffer("gain", torch.rand(8) + 1)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.activations, self.base = [functional.relu] * 4, 100.0

    def forward(self, ids):
        places = torch.arange(ids.shape[1])
        x = self.words(ids) + self.positions(places)
        x = (x + self.offset[:, :5]) * self.gain.sqrt()
        x = x + (places[:, None] / self.base ** (torch.arange(8) / 8)).sin()
        for layer, activation in zip(self.layers, self.activations, strict=True):
            x = activation(layer(x))
        return x


def encoder():
    torch.manual_seed(0)
    return Encoder().eval(), (torch.randint(9, (2, 5)),)


def put(path, value):
    def change(module):
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, value)

    return change


def doubled(name):
    return lambda module: module.state_dict()[name].mul_(2)


SECOND_IS_GELU = [functional.relu, functional.gelu, functional.relu, functional.relu]
# The change, the operator that is blamed, and what the verdict must name.
CHANGES = {
    "relu to gelu": (cnn, put("act1", nn.GELU()), "relu", "gelu in act1 (GELU)"),
    "fused relu to gelu": (cnn, put("act", nn.GELU()), "conv_with_clamp", "gelu in act (GELU)"),
    "last relu to mish": (cnn, put("last", nn.Mish()), "relu", "in last (Mish)"),
    "tanh to relu": (cnn, put("squash", nn.ReLU()), "tanh", "relu in squash (ReLU)"),
    "max to average": (cnn, put("pool", nn.AvgPool2d(2)), "max_pool", "in pool (AvgPool2d)"),
    "epsilon": (cnn, put("ln.eps", 0.1), "layer_norm", "in ln (LayerNorm)"),
    "folded epsilon": (cnn, put("norm.eps", 0.5), "conv_with_clamp", "norm (BatchNorm2d)"),
    "padding mode": (cnn, put("conv.padding_mode", "reflect"), "convolution", "in conv"),
    "activation removed": (cnn, put("act1", nn.Identity()), "relu", "in act1"),
    "norm removed": (cnn, put("norm", nn.Identity()), "conv_with_clamp", "in stem"),
    "linear removed": (cnn, put("fc2", nn.Identity()), "linear", "in fc2"),
    "layer added": (cnn, put("spare", nn.Sigmoid()), "linear", "of the module: sigmoid in spare"),
    "linear added": (
        cnn,
        put("spare", nn.Linear(8, 8)),
        "linear",
        "of the module: linear in spare",
    ),
    "function": (encoder, put("activations", SECOND_IS_GELU), "relu", "has gelu there"),
    "position embedding": (encoder, doubled("positions.weight"), "add", "'positions.weight'"),
    "sliced parameter": (encoder, doubled("offset"), "add", "from 'offset'"),
    "buffer": (encoder, doubled("gain"), "mul", "from 'gain'"),
    "computed constant": (encoder, put("base", 9.0), "add", "from sin"),
    "bias": (encoder, doubled("layers.1.bias"), "linear", "from 'layers.1.bias'."),
}
QUICK = "relu to gelu", "fused relu to gelu", "max to average", "linear added", "position embedding"


@pytest.fixture(scope="module")
def verified(device):
    exported = {}

    def verify(make, change):
        if make not in exported:
            module, inputs = make()
            exported[make] = module, inputs, wgtorch.export(module, inputs)
        module, inputs, program = exported[make]
        change(module := copy.deepcopy(module))
        return wgtorch.verify(program, inputs, module=module.eval(), device=device, repeats=1)

    return verify


@pytest.mark.parametrize("name", sweep(CHANGES, *QUICK))
def test_only_the_changed_layer_is_blamed(name, verified):
    make, change, operator, named = CHANGES[name]
    report = verified(make, change)
    (row,) = report.failures
    assert (operator in row.op, row.failure.check) == (True, "module"), report
    assert named in report.verdict


@pytest.mark.parametrize(
    ("path", "value"),
    [("conv.stride", (2, 2)), pytest.param("stem.padding", (0, 0), marks=pytest.mark.slow)],
)
def test_a_change_of_shape_is_blamed_where_it_starts(path, value, verified):
    report = verified(cnn, put(path, value))
    assert report.first_failure.module == path.partition(".")[0]
    assert "shape" in report.verdict


def test_a_call_with_no_counterpart_is_not_called_right(verified):
    report = verified(cnn, put("act1", nn.ReLU6()))  # No value reaches 6.
    (row,) = (row for row in report.rows if row.result != "ok")
    assert (row.module, row.result, report.failed) == ("act1", "no counterpart", False)
    assert "is right" not in row.describe()


def test_a_change_is_found_where_sizes_vary(device):
    module, inputs = encoder()
    batch = ({0: torch.export.Dim("batch", min=1, max=4)},)
    program = wgtorch.export(module, inputs, dynamic_shapes=batch)
    module.activations = SECOND_IS_GELU
    report = wgtorch.verify(program, inputs, module=module, device=device, repeats=1)
    assert [row.short_op for row in report.failures] == ["relu"]
    assert "has gelu there" in report.verdict
