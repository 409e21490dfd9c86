"""Files that ExecuTorch lowered for XNNPACK, against eager torch and ExecuTorch's own runtime."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgtorch
from tests.exporter.support import Holder, convnet, operators
from tests.exporter.test_quantized_elsewhere import ao, bits, pt2e, small, torchao
from wgtorch import WgtorchError

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*stored as floats"
)
exir = pytest.importorskip("executorch.exir")
slow = pytest.mark.slow


def lowered(module, *inputs):
    import executorch.kernels.quantized  # noqa: F401 (it registers the portable operators)
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    exported = torch.export.export(module, inputs)
    manager = exir.to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    executable = manager.to_executorch()
    assert b"XnnpackBackend" in executable.buffer
    return executable


def in_executorch(executable):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(executable.buffer)
    return lambda *inputs: program.load_method("forward").execute(inputs)


@pytest.fixture(scope="module")
def plain():
    torch.manual_seed(0)
    module, x = convnet(), torch.randn(2, 3, 6, 5)
    return module, x, lowered(module, x).buffer


def test_a_file_gives_the_calls_that_its_module_does(matches, plain, tmp_path):
    module, x, data = plain
    (tmp_path / "model.pte").write_bytes(data)
    program = matches(wgtorch.export(tmp_path / "model.pte"), module, x)
    assert operators(program)[:2] == ["et_vk.conv_with_clamp.default", "aten.mean.dim"]


def test_damage_is_named(plain, tmp_path):
    (module, _, data), path = plain, tmp_path / "bad.pte"
    weight = module[-1].weight.detach().numpy().tobytes()
    for damaged, message in [
        (data.replace(b"XN01", b"XN07"), "unknown delegate version"),
        (data.replace(weight, weight[::-1]), "checksum"),
        (data.replace(b"XnnpackBackend", b"CoreMLBackend2"), "CoreMLBackend2.*XnnpackPartitioner"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(WgtorchError, match=rf"bad\.pte: .*{message}"):
            wgtorch.export(path)


@slow
def test_a_mutated_graph_exports_or_is_refused(plain, tmp_path):
    generator, path, sound, accepted = random.Random(0), tmp_path / "fuzz.pte", plain[2], 0
    start = sound.index(b"XN01")
    used = [at for at in range(start, start + 1500) if any(sound[at // 4 * 4 :][:4])]
    for at in generator.sample(used, 60):
        path.write_bytes(sound[:at] + bytes([generator.choice([0, 1, 2, 255])]) + sound[at + 1 :])
        with contextlib.suppress(WgtorchError):
            wgtorch.export(path)
            accepted += 1
    assert 0 < accepted < 60


def _every_node(self, x, rows):
    y = self.grouped(self.wide(x))
    y = self.prelu(self.up(y)) * self.gain
    pools = F.max_pool2d(y, 3, 2, 1, ceil_mode=True), F.avg_pool2d(y, 3, 2, 1, False, False)
    sized = [
        F.interpolate(p, (5, 7), mode="bilinear", align_corners=n)
        for n, p in zip((False, True), pools, strict=True)
    ]
    y = F.pad(torch.cat([*sized, sized[0] - sized[1]], 1), (1, 2, 0, 1, 2, 0), value=0.3)[:, 1:, 2:]
    size = rows.abs() + 1
    pointwise = [
        *(f(rows) for f in (torch.sin, torch.cos, torch.tanh, torch.exp, torch.ceil, torch.floor)),
        *(f(rows) for f in (F.gelu, F.hardswish, F.elu, F.leaky_relu, torch.sigmoid, torch.neg)),
        *(f(size) for f in (torch.log, torch.sqrt, torch.rsqrt, torch.square)),
        *(f(rows, size) for f in (torch.div, torch.minimum, torch.maximum)),
        rows.clamp(-0.2, 0.4),
    ]
    products = (rows @ rows.mT).softmax(-1), torch.addmm(self.gain.flatten(), rows[0], self.matrix)
    joined = torch.cat(pointwise[:5], 2), torch.cat(pointwise[5:9], 0), *pointwise[9:]
    return y.permute(0, 3, 1, 2), y.amax(2, keepdim=True), y.max(3, True)[0], *products, *joined


@slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_every_node(matches, layout):
    module = Holder(
        _every_node,
        wide=nn.Conv2d(3, 6, (3, 2), (1, 2), (2, 1), groups=3),
        grouped=nn.Conv2d(6, 4, 2, dilation=(2, 1), groups=2, bias=False),
        up=nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), groups=2),
        prelu=nn.PReLU(6),
        gain=torch.randn(6, 1, 1),
        matrix=torch.randn(5, 6),
    ).eval()
    nn.init.normal_(module.prelu.weight)
    inputs = torch.randn(2, 3, 5, 7).to(memory_format=layout), torch.randn(2, 3, 5)
    matches(wgtorch.export(lowered(module, *inputs)), module, *inputs)


@slow
@pytest.mark.parametrize(
    "options", [{}, {"is_per_channel": True}, {"is_per_channel": True, "is_dynamic": True}], ids=str
)
def test_int8_is_executorchs_own(matches, options):
    module, x = small()
    executable = lowered(pt2e(module, (x,), **options), x)
    assert bits(matches(wgtorch.export(executable), in_executorch(executable), x)) == [8]


@slow
def test_int4_weights_stay_packed(matches):
    module, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 6)), torch.randn(2, 3, 64)
    groups, rows = (
        ao.Int8DynamicActivationIntxWeightConfig(torch.int4, each)
        for each in (ao.PerGroup(32), ao.PerAxis(0))
    )
    executable = lowered(torchao(module, groups, rows), x)
    assert bits(matches(wgtorch.export(executable), in_executorch(executable), x)) == [4, 4]


def mobilenet():
    """Its norms are fitted to the input, so that every layer has a part in the result."""
    module = pytest.importorskip("torchvision").models.mobilenet_v2()
    x = torch.randn(4, 3, 224, 224)
    for layer in module.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        module(x)
    return module.eval(), x[:1].clone()


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
    layers = nn.Embedding(50, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 50)
    return nn.Sequential(*layers).eval(), torch.randint(50, (1, 12))


@slow
@pytest.mark.parametrize("make", [mobilenet, transformer])
def test_whole_models(matches, device, make):
    module, x = make()
    matches(wgtorch.export(lowered(module, x)), module, x, tolerance=1e-4)
    module = pt2e(module, (x,), is_per_channel=True)
    executable = lowered(module, x)
    with wgtorch.Runner(wgtorch.export(executable), device) as runner:
        (ours,) = runner.run(x.numpy())
    (theirs,), eager = in_executorch(executable)(x), module(x).detach()
    # A tie that falls the other way moves all that follows, in eager torch as much as here.
    level = float(theirs.unique().diff().min())
    gap, allowed = (np.abs(np.asarray(y) - theirs.numpy()).max() / level for y in (ours, eager))
    print(make.__name__, gap, allowed, float(theirs.max() - theirs.min()) / level)
    assert round(gap) <= max(1, 1.5 * round(allowed))
