"""Models that PT2E, torchao or fake quantisation made, and their ExecuTorch files."""

import copy
import warnings

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.export import Dim

import wgtorch
from tests.exporter.support import Holder, constants, operators
from tests.verification.models import with_argument
from wgtorch.ops.quantized import EMBEDDING, LINEAR

ao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
slow = pytest.mark.slow


def language():
    """With a row that ends inside a group."""
    layers = nn.Embedding(20, 64), nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 6, bias=False)
    return nn.Sequential(*layers).eval(), torch.randint(20, (2, 3))


def torchao(module, *configs):
    for name, config in enumerate(configs):
        if config:
            ao.quantize_(module, config, lambda _, path, name=name: path == str(name))
    return module


def int4(group=32, **options):
    granularity = ao.PerGroup(group) if group else ao.PerAxis(0)
    return ao.IntxWeightOnlyConfig(torch.int4, granularity, **options)


def bits(program):
    calls = (call for call in program.chain if call.name in (LINEAR, EMBEDDING))
    return [program.values[call.args[3 + (call.name == LINEAR)]].value for call in calls]


def test_torchao_weights_stay_packed_and_verify_holds_them_to_the_module(matches, device, tmp_path):
    module, ids = language()
    lopsided = int4(mapping_type=ao.MappingType.ASYMMETRIC)
    torchao(module, int4(), lopsided, None, ao.Int8WeightOnlyConfig())
    with warnings.catch_warnings(action="error", category=UserWarning):
        program = wgtorch.load(wgtorch.export(module, ids).save(tmp_path))
    assert bits(matches(program, module, ids)) == [4, 8, 8]
    assert max(each.size for each in constants(program) if each.dtype.kind == "f") == 80
    assert wgtorch.verify(program, ids, module=module, device=device)
    position = operators(program).index(LINEAR)
    stale = with_argument(program, position, 2, lambda scales: scales * 1.02)
    assert wgtorch.verify(stale, ids, module=module, device=device).first_failure.index == position


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchao_with_dynamic_activations_varying_sizes_and_fp16(matches, device, dtype):
    module, ids = language()
    dynamic = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    torchao(module.to(dtype), int4(0), dynamic, None, int4(0))
    shapes = ({1: Dim("length", min=1, max=9)},)
    program = wgtorch.export(module, ids, dynamic_shapes=shapes)
    assert bits(program) == [4, 4, 4]
    tolerance = 1e-5 if dtype == torch.float32 else 3e-2
    matches(program, module, ids[:, :2], tolerance=tolerance)
    half = wgtorch.to_float16(program, [ids])
    matches(half, module, ids, tolerance=max(tolerance, 1e-2))
    assert wgtorch.verify(half, ids, module=module if tolerance < 1e-3 else None, device=device)


def test_weights_that_cannot_stay_packed_are_named(matches):
    module, ids = language()
    with pytest.warns(UserWarning, match="1 quantised weight is stored as floats.*multiple of 32"):
        program = wgtorch.export(torchao(module, None, int4(16)), ids)
    assert not matches(program, module, ids).is_quantized


def _faked(self, x):
    scale, zero = torch.tensor([0.1]), torch.tensor([3], dtype=torch.int32)
    weight = torch.fake_quantize_per_channel_affine(self.weight, self.scales, self.zeros, 0, -8, 7)
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
        torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255),
        torch.fake_quantize_per_channel_affine(x, self.scales, self.zeros + 2, 0, -8, 7),
        torch.fake_quantize_per_channel_affine(x, self.scales, self.zeros + 0.3, 0, -8, 7),
        x @ weight.T,
    )


def test_fake_quantisation(exports):
    scales, zeros = torch.tensor([0.1, 0.25, 0.3]), torch.zeros(3, dtype=torch.int32)
    module = Holder(_faked, weight=torch.randn(3, 40), scales=scales, zeros=zeros)
    x = torch.randn(3, 40)
    x[1] = torch.arange(-20, 20) / 8  # Every other one is a tie.
    assert bits(exports(module, x)) == [4]


def test_fake_quantisation_gives_nan_the_lowest_level(exports, matches):
    module = Holder(lambda _, x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7))
    matches(exports(module, torch.randn(3)), module, torch.tensor([torch.nan, torch.inf, 0.2]))


def test_rows_near_zero_get_torchs_zero_points(exports):
    choose = torch.ops.quantized_decomposed.choose_qparams_per_token_asymmetric
    x = torch.tensor([[0, 0], [-2e-6, 1e-6], [-1e-6, 3e-6], [-1, 3], [2, 5], [-7, -1]])
    exports(Holder(lambda _, x: choose(x, torch.int8)), x)


def test_scales_that_could_be_for_rows_or_columns_are_refused():
    def dequantised(_, levels, scales, zeros):
        operator = torch.ops.quantized_decomposed.dequantize_per_token
        return operator(levels, scales, zeros, -128, 127, torch.int8, torch.float32)

    inputs = torch.ones(3, 3, dtype=torch.int8), torch.rand(3), torch.zeros(3, dtype=torch.int64)
    with pytest.raises(wgtorch.WgtorchError, match="scales could be for rows or for columns"):
        wgtorch.export(Holder(dequantised), inputs)


def pt2e(module, inputs, quantizer=None, **options):
    """As ExecuTorch's recipe for XNNPACK quantises it, unless there is another quantizer."""
    pytest.importorskip("executorch")
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as recipe
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = recipe.get_symmetric_quantization_config(**options)
    quantizer = quantizer or recipe.XNNPACKQuantizer().set_global(config)
    graph = torch.export.export(copy.deepcopy(module).eval(), inputs).module()
    prepared = prepare_pt2e(graph, quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared)


def _small(self, x):
    y = self.first(x).relu()
    y = self.depthwise(y) + y
    return self.head(self.up(y).flatten(1))


def small():
    layers = {
        "first": nn.Conv2d(3, 8, (3, 2), padding=1),
        "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8),
        "up": nn.ConvTranspose2d(8, 4, 2, 2),
        "head": nn.Linear(4 * 8 * 10, 6),
    }
    return Holder(_small, **layers).eval(), torch.randn(1, 3, 4, 4)


@pytest.mark.filterwarnings("ignore:.*stored as floats")
@pytest.mark.parametrize(
    "options",
    [
        {"is_per_channel": True},
        pytest.param({}, marks=slow),
        pytest.param({"is_per_channel": True, "is_dynamic": True}, marks=slow),
    ],
    ids=str,
)
def test_pt2e(matches, device, options):
    module, x = small()
    module = pt2e(module, (x,), **options)
    program = matches(wgtorch.export(module, x), module, x)
    assert bits(program) == [8]
    report = wgtorch.verify(program, x, module=module, device=device)
    assert report, report


def _vulkan(module, *inputs):
    from tests.exporter.test_executorch import edge

    module.eval = lambda: module  # A converted graph refuses to change its mode.
    data = edge(module, *inputs, vulkan={}).to_executorch()
    return wgtorch.export(data), data.buffer


@slow
def test_vulkans_int4_operators(matches):
    module, ids = language()
    module.append(nn.Linear(6, 64)).append(nn.Linear(64, 8)).append(nn.Linear(8, 3))
    dynamic = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    torchao(module, int4(), int4(), None, None, None, dynamic)
    program, data = _vulkan(module, ids)
    for name in (b"embedding_q4gsw", b".linear_q4gsw", b"linear_dq8ca_q4gsw"):
        assert name in data
    assert bits(matches(program, module, ids)) == [4, 4, 4]


@slow
@pytest.mark.filterwarnings("ignore:.*stored as floats")
def test_vulkans_int8_operators(matches):
    module, x = small()
    module = pt2e(module, (x,), is_per_channel=True)
    program, data = _vulkan(module, x)
    for name in (b"conv2d.", b"conv2d_dw", b"conv2d_transposed", b"add", b"linear"):
        assert b"q8ta_" + name in data
    assert bits(matches(program, module, x)) == [8]


@slow
@pytest.mark.parametrize(("count", "name"), [(8, b"_weight_int8pack_mm"), (4, b"linear_qcs4w")])
def test_vulkans_weights_with_a_scale_for_each_row(matches, count, name):
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as recipe

    config = recipe.get_symmetric_quantization_config(weight_bits=count)
    x = torch.randn(2, 40)
    module = pt2e(nn.Linear(40, 6), (x,), recipe.VulkanQuantizer().set_global(config))
    program, data = _vulkan(module, x)
    assert name in data
    assert bits(matches(program, module, x)) == [count]
