"""The generator behind `rand` and `randn`, and their use in a module."""

import numpy as np
import pytest
import torch

import wgtorch
from wgtorch.ops.seeded import normal, philox, uniform


def test_the_generator_is_philox():
    """Random123's known answers."""
    assert np.ravel(philox([0], np.array([0]))).tolist() == [
        *(0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ]
    seed = [0xA4093822, 0x299F31D0, 0x85A308D3, 0x13198A2E, 0x03707344]
    assert np.ravel(philox(seed, np.array([0x243F6A88]))).tolist() == [
        *(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)
    ]


def test_the_distributions():
    shares = [0.025, 0.25, 0.5, 0.841]
    assert np.quantile(uniform([1], [10**5]), shares) == pytest.approx(shares, abs=0.005)
    assert np.quantile(normal([1], [10**5]), shares) == pytest.approx(
        [-1.96, -0.67, 0, 1], abs=0.03
    )


def test_a_module_draws_the_same_numbers_on_the_gpu(device):
    def noisy(x, seed):
        return x + wgtorch.randn(seed, x.shape), wgtorch.rand(seed + 1, x.shape)

    axes = ({1: torch.export.Dim("length", min=2, max=64)}, None)
    program = wgtorch.export(noisy, (torch.ones(2, 8), torch.tensor([1, 2])), dynamic_shapes=axes)
    x, seed = torch.zeros(2, 37), torch.tensor([2**31 - 2, 9])
    with wgtorch.Runner(program, device) as runner:
        gaussian, even = runner.run(x.numpy(), seed.numpy())
    np.testing.assert_allclose(gaussian, noisy(x, seed)[0], atol=1e-5)
    np.testing.assert_array_equal(even, noisy(x, seed)[1])
    with pytest.raises(wgtorch.WgtorchError, match="1 to 5 integers"):
        wgtorch.rand(x, [3])
