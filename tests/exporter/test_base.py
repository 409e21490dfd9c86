"""`opset="base"` writes only what the TypeScript engine runs."""

import importlib.util
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgtorch
from tests.exporter.support import Holder, convnet
from tests.marks import sweep
from wgtorch import WgtorchError
from wgtorch.exporter.lower.base_opset.narrowing import to_base
from wgtorch.exporter.sources.capture import intermediates
from wgtorch.precision.half_sums import summed_in_half
from wgtorch.program.model import Source, Tensor
from wgtorch.reference.evaluation import evaluate

# Written out again, so that the exporter's own table is not what judges it.
ENGINE = {
    *(f"aten.{name}.Tensor" for name in ("add", "sub", "mul")),
    *(f"aten.{name}.default" for name in ("relu", "sigmoid", "hardswish", "mm", "bmm", "_softmax")),
    *(
        f"aten.{name}.default"
        for name in ("convolution", "max_pool2d_with_indices", "cat", "clone")
    ),
    *(f"aten.{name}_copy.default" for name in ("split_with_sizes", "permute", "view", "unsqueeze")),
    *("aten.upsample_bilinear2d.vec", "aten.upsample_nearest2d.vec", "aten.squeeze_copy.dims"),
    *("aten.mean.dim", "aten.constant_pad_nd.default"),
    *("et_vk.conv_with_clamp.default", "et_vk.prepack.default"),
}


def assert_engine_runs(program, dtype="float32"):
    tensors = {i: entry for i, entry in enumerate(program.values) if isinstance(entry, Tensor)}
    assert {t.dtype for t in tensors.values() if t.dtype.startswith("float")} == {dtype}
    assert all(tensor.size for tensor in tensors.values())
    for call in program.chain:
        assert call.name in ENGINE
        assert call.source is not None
        x, *rest = program.arguments(call, tensors)
        if call.name.endswith(".Tensor"):
            assert isinstance(x, Tensor)
            assert isinstance(rest[0], Tensor)
        elif "conv" in call.name:
            assert len(x.shape) == 4
            assert rest[5] != ("clamp" in call.name)
            assert not rest[5] or (np.array(rest[6]) < rest[2]).all()
        elif "max_pool" in call.name:
            values, indices = (tensors[index] for index in program.writes(call))
            assert (len(x.shape), indices.dtype) == (4, "int32")
            assert len(rest[1]) > 0
            kernel, stride, padding, dilation = map(np.array, rest[:4])
            steps = (x.shape[2:] + 2 * padding - dilation * (kernel - 1) - 1) / stride
            assert values.shape[2:] == tuple((np.ceil if rest[4] else np.floor)(steps) + 1)
        elif "softmax" in call.name:
            assert x.shape
        elif "mean" in call.name:
            axes = sorted(axis % len(x.shape) for axis in rest[0])
            assert axes[-1] - axes[0] == len(axes) - 1
        elif "upsample" in call.name:
            assert (rest[0] is None) == ("nearest" in call.name)
            assert rest[0] or all(scale >= 1 and scale % 1 == 0 for scale in rest[1])
        elif "pad" in call.name:
            assert len(x.shape) <= 4
            assert min(rest[0]) >= 0


def _norm():
    return convnet()[1]


CASES = {
    "convnet": convnet,
    "scalars": lambda: lambda x: (2 - x * 3, (x + 1) / 4 - 2, -x, x.add(2, alpha=3), x.abs(), x**3),
    "activations": lambda: (
        lambda x: (
            *(F.silu(x), F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.3)),
            *(F.hardsigmoid(x * 4), x.clamp(max=0.2), F.relu6(x * 9)),
        )
    ),
    "lone layers": lambda: nn.Sequential(
        *(nn.ConvTranspose2d(3, 4, 2, 2), nn.ReLU6(), _norm(), nn.PReLU(4), nn.AvgPool2d(3, 2, 1)),
        *(nn.MaxPool2d(2), nn.Flatten(2), nn.Conv1d(4, 2, 3, 2, 1), nn.Linear(6, 3)),
    ),
    "reductions": lambda: lambda x: (x.mean((1, 3)), x.mean(), x.sum(2, keepdim=True), x.sum()),
    "resizing": lambda: (
        lambda x: (
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.interpolate(x, (18, 4)),
            F.adaptive_avg_pool2d(x, (2, 4)),
        )
    ),
    "nearest by fractions": lambda: (
        lambda x: [
            *(F.interpolate(x, scale_factor=s) for s in (0.5, 1.5, (0.3, 16), (2.5, 0.75))),
            *(F.interpolate(x, size) for size in ((1, 3), (9, 2))),
        ]
    ),
    "max pooling": lambda: (
        lambda x: (
            *(F.max_pool2d(x, 2), F.max_pool2d(x[0], 3, 1), F.max_pool1d(x[0], 3)),
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            # torch drops the last window of both sides, and then of the second alone.
            F.max_pool2d(x[..., 1:, 1:], 2, 2, 1, ceil_mode=True),
            F.max_pool2d(x[..., 1:], (3, 2), 2, (0, 1), ceil_mode=True),
        )
    ),
    "average pooling": lambda: (
        lambda x: (
            *(
                F.avg_pool2d(x, 3, 2, 1, *flags)
                for flags in itertools.product((True, False), repeat=2)
            ),
            F.avg_pool2d(x[0], (4, 3), (3, 2), ceil_mode=True, divisor_override=5),
            F.avg_pool2d(x[..., 1:, 1:], 2, 2, 1, ceil_mode=True),
            *(F.avg_pool1d(x[0], 3, ceil_mode=True), F.adaptive_avg_pool2d(x, (4, 11))),
            *(F.avg_pool1d(x[0, 0], 3, 2, 1, True, False), F.adaptive_avg_pool1d(x[0], 3)),
        )
    ),
    "what the engine throws on": lambda: lambda x: (x.mean().softmax(0), x.split([0, 3], 1)[1] * 2),
    "output padding of a stride or more": lambda: nn.Sequential(
        nn.ConvTranspose2d(3, 4, 2, (1, 2), (1, 0), (2, 3), dilation=4),
        nn.Flatten(2),
        nn.ConvTranspose1d(4, 2, 3, output_padding=1, dilation=2, groups=2),
    ),
    "views": lambda: (
        lambda x: (
            *(x[..., 1:7:4], x[:, -1], x[..., ::2, 1::2], x.transpose(1, 2), x, *x.unbind(1)),
            *(F.pad(x[None], (1, -2, 0, 3), value=2), x[:, :1].expand(2, -1, 3, -1, -1)),
            *(*x.split(4, 2), torch.stack([x, x * 2], 2), x[0, 0].t(), F.pixel_unshuffle(x, 2)),
        )
    ),
    "attention": lambda: lambda x: F.scaled_dot_product_attention(x, x * 2, -x, is_causal=True),
    "addmm": lambda: lambda x: torch.addmm(x[0, 0, 0, :6], x[0, 1], x[0, 2].t(), beta=2, alpha=3),
}


@pytest.mark.parametrize(
    "name",
    sweep(
        CASES,
        "convnet",
        "max pooling",
        "views",
        "attention",
        "average pooling",
        "what the engine throws on",
    ),
)
def test_rewrites_keep_the_function(matches, name):
    module, x = CASES[name](), torch.randn(1, 3, 6, 8)
    module = module.eval() if isinstance(module, nn.Module) else module
    program = wgtorch.export(module, x, opset="base")
    assert_engine_runs(program)
    matches(program, module, x)
    values = dict(intermediates(module, (x,)))
    for call in program.chain:
        if call.source.nodes:
            value = values[call.source.nodes[-1]]
            first = value if isinstance(value, torch.Tensor) else value[0]
            assert program.tensor(program.writes(call)[0]).shape == first.shape


def test_fp16_has_one_float_dtype(matches):
    module, x = convnet(), torch.randn(1, 3, 6, 6)
    program = wgtorch.export(module, x, opset="base", precision="fp16")
    assert_engine_runs(program, "float16")
    matches(program, module, x, tolerance=3e-3)


def _ones(layer):
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (lambda x: x.mean((2, 3)), 20 + torch.randn(1, 1, 64, 64)),
        # A float16 sum stops growing at 2,048 times its terms.
        (_ones(nn.Linear(2600, 1)), torch.full((1, 2600), 0.5)),
        (_ones(nn.Conv2d(300, 1, 3)), torch.full((2, 300, 3, 3), 0.5)),
        (lambda x: x.softmax(0), torch.full((2600,), 0.5)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*sample")
def test_fp16_is_judged_with_the_engines_float16_sums(module, x):
    with pytest.raises(WgtorchError, match="sums"):
        wgtorch.export(module, x, opset="base", precision="fp16")


@pytest.mark.parametrize(
    ("name", "shapes", "others"),
    [
        ("aten.bmm.default", [(2, 3, 5), (2, 5, 7)], []),
        ("aten.mean.dim", [(2, 30, 11, 3)], [[-2, 1], False, None]),
        ("aten._softmax.default", [(2, 5, 3)], [-2, False]),
        (
            "et_vk.conv_with_clamp.default",
            [(2, 4, 9, 7), (6, 2, 3, 2), (6,)],
            [[2, 1], [1], [1, 2], False, [0], 2, -1, 1.7976931348623157e308],
        ),
    ],
)
def test_short_float16_sums_are_close_to_torchs(name, shapes, others):
    tensors = [torch.randn(shape) for shape in shapes]
    (expected,) = evaluate(name, [*(tensor.numpy() for tensor in tensors), *others])
    np.testing.assert_allclose(summed_in_half(name, [*tensors, *others]), expected, atol=2e-2)


def test_pooling_indices_stay_int32_in_fp16_and_verify(device):
    module, x = nn.MaxPool2d(2, [2]), torch.randn(1, 3, 6, 6)
    program = wgtorch.export(module, x, opset="base", precision="fp16")
    assert_engine_runs(program, "float16")
    assert wgtorch.verify(program, (x,), module=module, device=device).ok


def test_nearest_by_an_awkward_factor_is_refused():
    with pytest.raises(WgtorchError, match="fraction whose numerator is at most 8"):
        wgtorch.export(nn.Upsample(scale_factor=1.37), torch.ones(1, 1, 40, 40), opset="base")


def small_windows():
    for length, taps, step, ceil in itertools.product(
        (4, 5, 7), (1, 2, 3), (1, 2, 3), (False, True)
    ):
        for margin in range(taps // 2 + 1):
            window = [taps, 2], [step, 3], [margin, 1], [1, 1], ceil
            yield "aten.max_pool2d_with_indices.default", (1, 1, length, 5), window
    for length, factor in itertools.product((5, 12, 97), (1 / 3, 0.4, 0.7, 1.1, 1.25, 2.05, 2.5)):
        yield "aten.upsample_nearest2d.vec", (1, 1, length, 3), (None, [factor, 1.0])


def test_small_windows_pick_torchs_elements_or_are_refused():
    refused = []
    for name, shape, arguments in small_windows():
        b, x = wgtorch.Builder(), np.random.default_rng(0).normal(size=shape).astype("f4")
        result = b.call(name, b.input("x", shape), *arguments, source=Source())
        try:
            program = to_base(b.build(result[0] if "pool" in name else result))
        except WgtorchError:
            refused.append(arguments[1][0])
            continue
        assert_engine_runs(program)
        values = {program.input_ids[0]: x}
        for call in program.chain:
            results = evaluate(call.name, program.arguments(call, values))
            values.update(zip(program.writes(call), results, strict=True))
        np.testing.assert_array_equal(
            values[program.output_ids[0]], evaluate(name, [x, *arguments])[0]
        )
    assert set(refused) == {1.1, 2.05}


def test_what_has_no_base_form_is_named():
    def forward(self, x):
        return self.norm(x).exp() / x, F.max_pool2d(x, 2, return_indices=True)[1]

    with pytest.raises(WgtorchError) as caught:
        wgtorch.export(Holder(forward, norm=nn.LayerNorm(4)), torch.ones(1, 1, 4, 4), opset="base")
    for expected in ("layer_norm", "in 'norm'", "aten.exp.default", "constant divisor", "int64"):
        assert expected in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_classifiers(matches, name):
    from scripts.sweeps.zoo_models import MODELS

    subject = MODELS[name].build()
    program = wgtorch.export(subject.module, kwargs=subject.inputs, opset="base")
    assert_engine_runs(program)
    matches(program, subject.module, **subject.unseen, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["selfie-segmentation", "depthart", "yolo26n"])
def test_modules_of_the_engines_own_programs(matches, shared, name):
    spec = importlib.util.spec_from_file_location("reference", shared / "programs/reference.py")
    reference = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reference)
    module = reference.ProgramModule(name)
    program = wgtorch.export(module, module.example, opset="base")
    assert_engine_runs(program)
    matches(program, module, module.example)


def test_image_settings_leave_it_in_the_version_that_the_engine_opens(tmp_path):
    image = {"crop": 0.875, "preparation": {"align": "floor"}}
    program = wgtorch.export(nn.ReLU(), (torch.ones(1, 3, 4, 4),), metadata={"image": image})
    for each, version in ((program, "3"), (to_base(program), "1")):
        assert json.loads(each.save(tmp_path).read_text())["version"] == version
        assert wgtorch.load(tmp_path).metadata["image"] == image
