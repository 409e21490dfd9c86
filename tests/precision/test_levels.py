import numpy as np
import pytest
import torch

import wgtorch
from wgtorch.ops.quantized import unpack
from wgtorch.precision.levels import Inputs, pack
from wgtorch.reference.evaluation import to_torch


def restored(matrix, bits, inputs=None):
    packed = pack(matrix, bits, inputs)
    floats = unpack(torch, to_torch(packed.words), to_torch(packed.scales, "float64"), bits)
    return floats.numpy()[:, : matrix.shape[1]], packed


def relative(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected.astype(np.float64))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.085), (8, 0.0055)])
@pytest.mark.parametrize(
    ("size", "scales"), [(0.02, "float16"), (1e-6, "float32"), (1e25, "float32")]
)
def test_weights_of_any_size_keep_their_precision(bits, limit, size, scales):
    matrix = normal(40, 203) * np.float32(size)
    matrix[3] = matrix[5, :32] = 0
    floats, packed = restored(matrix, bits)
    assert relative(floats, matrix) < limit
    assert not floats[matrix == 0].any()
    assert packed.scales.dtype == scales
    assert np.abs(packed.scales).min() >= np.finfo(scales).smallest_normal


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.12), (8, 0.008)])
@pytest.mark.parametrize("factor", [1 / 20, 1 / 2000, 1e-9])
@pytest.mark.parametrize("part", [np.s_[7], np.s_[7, 32:64]], ids=["row", "group"])
def test_small_weights_among_larger_ones_keep_their_precision(bits, limit, factor, part):
    matrix = normal(40, 96) * np.float32(0.05)
    matrix[part] *= factor
    allowed = limit * (8 if isinstance(part, tuple) and factor > 0.01 else 1)
    assert relative(restored(matrix, bits)[0][part], matrix[part]) < allowed


def test_weights_that_are_already_on_levels_stay_there():
    levels = np.random.default_rng(0).integers(-8, 8, (8, 64))
    levels[:, ::32] = -8
    exact = (levels * np.array([0.25, -0.5]).repeat(32)).astype(np.float32)
    np.testing.assert_array_equal(restored(exact, 4)[0], exact)


@pytest.mark.parametrize("bits", [4, 8])
def test_moments_lower_the_error_on_inputs_that_were_not_seen(bits):
    matrix, mixing = normal(48, 150), normal(150, 150, seed=1) * 0.97 ** np.arange(150)[:, None]
    seen, unseen = ((normal(600, 150, seed=seed) @ mixing).astype("f4") for seed in (2, 3))
    seen[0, 0], seen[:, 7] = np.nan, 0
    inputs = Inputs.of([torch.from_numpy(part) for part in np.split(seen, 3)], 150)
    plain, fitted = (
        relative(unseen @ restored(matrix, bits, each)[0].T, unseen @ matrix.T)
        for each in (None, inputs)
    )
    assert fitted < 0.75 * plain


def test_one_sample_does_no_harm():
    matrix, unseen = normal(48, 128), normal(200, 128, seed=1)
    inputs = Inputs.of([torch.from_numpy(normal(1, 128, seed=2))], 128)
    plain, fitted = (
        relative(unseen @ restored(matrix, 4, each)[0].T, unseen @ matrix.T)
        for each in (None, inputs)
    )
    assert fitted < 1.03 * plain
    assert Inputs.of([torch.zeros(3, 128)], 128) is None


def test_a_small_row_survives_quantising_and_then_fp16(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 64), torch.nn.LayerNorm(64, eps=1e-12))
    model[0].weight.data *= 0.05
    model[0].weight.data[7] *= 5e-4
    program = wgtorch.export(model.eval(), (torch.tensor([1]),), quantize="int8")
    for each in (program, wgtorch.to_float16(program, [torch.tensor([1])])):
        with wgtorch.Runner(each, device) as runner:
            (row,) = runner.run(np.array([7]))
        assert relative(row, model(torch.tensor([7])).detach().numpy()) < 0.008
