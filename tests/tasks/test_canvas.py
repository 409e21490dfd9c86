"""Resizing and cutting on the GPU and on the host, against torch's own resizing."""

import numpy as np
import pytest
import torch
from PIL import Image

from wgtorch.exporter.sources.processors import sharp_picture
from wgtorch.program.metadata import ImageSettings
from wgtorch.runtime.gpu.device import open_device
from wgtorch.tasks.inputs.canvas import GpuCanvas, resized
from wgtorch.tasks.inputs.images import strips_of


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("own", [(1, 1), (3, 700), (35, 21), (35, 90), (401, 127)])
def test_every_pixel_is_torchs(own, interpolation, device):
    mean, std = [0.4, 0.5, 0.6], [0.3, 0.2, 0.1]
    settings = ImageSettings(mean, std, interpolation=interpolation, resampler="torch")
    picture, sizes = sharp_picture(*own), [(50, 19), (35, 21)]
    levels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None]
    for sides in sizes:
        levels = torch.nn.functional.interpolate(
            levels, sides[::-1], mode=interpolation, antialias=True
        )
    squares = levels.reshape(3, 3, 7, 5, 7).permute(1, 3, 0, 2, 4).flatten(0, 1)[2:13]
    expected = (squares / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[
        :, None, None
    ]
    for place in (None, open_device(device)):
        canvas = resized(picture, sizes, settings, place)
        assert isinstance(canvas, GpuCanvas) == bool(place)
        np.testing.assert_allclose(canvas.squares(7, 2, 11), expected, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (301, 500), (70_000, 3)])
def test_strips_hold_every_pixel_once(size):
    levels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    joined = b"".join(map(bytes, strips_of(Image.fromarray(levels))))
    assert (np.frombuffer(joined, np.uint8).reshape(*size[::-1], 4)[..., :3] == levels).all()
