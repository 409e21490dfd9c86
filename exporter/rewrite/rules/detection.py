"""torchvision's deformable convolution, as grid sampling and an ordinary convolution."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from wgtorch.exporter.rewrite.rules.table import rule


@rule("torchvision.deform_conv2d.default")
def _deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int
) -> Tensor:
    """Each window's samples are laid side by side, in a row that the weights then stride along."""
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, has_mask = options[6:]
    (batch, channels), (rows, columns), window = x.shape[:2], offset.shape[2:], weight.shape[2:]
    taps, images = window[0] * window[1], batch * offset_groups
    shifts = offset.reshape(images, *window, 2, rows, columns).permute(3, 0, 4, 5, 1, 2)

    def coordinates(side: int) -> Tensor:
        starts = torch.arange(offset.shape[2 + side]) * stride[side] - padding[side]
        places = starts[:, None] + torch.arange(window[side]) * dilation[side]
        places = places[:, None, :, None] if side == 0 else places[:, None, :]
        return (2 * (places + shifts[side]) + 1) / x.shape[2 + side] - 1

    grid = torch.stack((coordinates(1), coordinates(0)), -1).reshape(images, rows, -1, 2)
    planes = x.reshape(images, channels // offset_groups, *x.shape[2:])
    samples = F.grid_sample(planes, grid, align_corners=False)
    if has_mask:
        weights = mask.reshape(images, taps, rows, columns).permute(0, 2, 3, 1)
        samples = samples * weights.reshape(images, 1, rows, columns * taps)
    samples = samples.reshape(batch, channels, rows, columns * taps)
    return F.conv2d(samples, weight.flatten(2)[:, :, None], bias, (1, taps), groups=groups)
