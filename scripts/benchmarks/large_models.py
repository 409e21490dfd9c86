"""Models whose time is arithmetic, with the sizes of well-known checkpoints."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

Subject = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Denoiser(nn.Module):
    """One step of Stable Diffusion 1.5's UNet."""

    def __init__(self) -> None:
        super().__init__()
        import diffusers

        self.unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)

    def forward(self, latents: torch.Tensor, time: torch.Tensor, text: torch.Tensor) -> Any:
        return self.unet(latents, time, text, return_dict=False)[0]


class DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(n, 32, 3, padding=1) for n in (64, 96, 128, 160))
        self.last = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x: torch.Tensor) -> Any:
        features = [x]
        for layer in self.growing:
            features.append(nn.functional.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


class Residual(nn.Sequential):
    def __init__(self, factor: float, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.factor = factor

    def forward(self, input: torch.Tensor) -> Any:
        return input + self.factor * super().forward(input)


def unet() -> Subject:
    return Denoiser(), (torch.randn(1, 4, 64, 64), torch.tensor([500.0]), torch.randn(1, 77, 768))


def vae_decoder() -> Subject:
    from diffusers.models.autoencoders.vae import Decoder

    blocks = ("UpDecoderBlock2D",) * 4
    return Decoder(4, 3, blocks, (128, 256, 512, 512)), (torch.randn(1, 4, 64, 64),)


def real_esrgan() -> Subject:
    """RRDBNet, from 128 to 512 pixels a side."""

    def convolution(inputs: int = 64, outputs: int = 64) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    trunk = [Residual(0.2, *(DenseBlock() for _ in range(3))) for _ in range(23)]
    layers = [convolution(inputs=3), Residual(1, *trunk, convolution())]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2), convolution(), nn.LeakyReLU(0.2)]
    layers += [convolution(), nn.LeakyReLU(0.2), convolution(outputs=3)]
    return nn.Sequential(*layers), (torch.rand(1, 3, 128, 128),)
