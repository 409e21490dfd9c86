"""The program that enlarges SAM's best mask, against torch's `interpolate`."""

import functools

import numpy as np
import pytest
import torch

from wgtorch import Runner, WgtorchError
from wgtorch.tasks.outline import TILE, enlarged, enlarging, places_in

MASKS = np.random.default_rng(0).normal(size=(1, 3, 5, 7)).astype(np.float32)
SCORES = np.float32([[0.1, 0.7, 0.3]])


def resized(planes, sides):
    return torch.nn.functional.interpolate(planes, sides, mode="bilinear")


def test_a_mask_of_any_size_is_cut_from_its_frame_and_enlarged(device):
    cut = resized(torch.tensor(MASKS), (20, 28))[:, 1:2, :13, 2:]
    with Runner(enlarging(MASKS.shape, (20, 28)), device) as runner:
        assert not runner.plan.faults
        for height, width in ((1, 1), (9, 16), (TILE + 3, 21), (5, TILE + 19)):
            places = places_in(width, slice(2, 28), 28), places_in(height, slice(0, 13), 20)
            found = enlarged(functools.partial(runner.submit, MASKS, SCORES), *places)
            logits = resized(cut, (height, width))[0, 0].numpy()
            assert ((found == (logits > 0)) | (abs(logits) < 1e-5)).all()
        for given in ((MASKS * np.inf, SCORES), (MASKS, SCORES * np.nan)):
            with pytest.raises(WgtorchError, match="NaN or infinity"):
                enlarged(functools.partial(runner.submit, *given), *places)
