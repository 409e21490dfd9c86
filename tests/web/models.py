"""Small models for the browser: SwiftShader is slow."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import wgtorch
from wgtorch.precision.float16 import to_float16
from wgtorch.verification.recorded import record_references

TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3}


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3, 2, 1), nn.BatchNorm2d(12), nn.ReLU())
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.depthwise = nn.Conv2d(12, 12, 3, padding=1, groups=12)
        self.pointwise = nn.Conv2d(12, 12, 1)
        self.wide = nn.Conv2d(24, 17, 3)
        self.head = nn.Linear(17, 11)

    def forward(self, image):
        x = self.pool(self.stem(image))
        y = x + self.pointwise(nn.functional.silu(self.depthwise(x)))
        features = self.wide(torch.cat([x, y], 1)).relu()
        return self.head(features.mean((2, 3))), features


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.norm = nn.LayerNorm(32)
        self.project = nn.Linear(32, 96)
        self.feed = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 7)

    def forward(self, tokens, mask):
        x = self.embedding(tokens)
        heads = self.project(self.norm(x)).view(1, 13, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask[:, None, None])
        x = x + mixed.transpose(1, 2).flatten(2)
        return (self.head(x + self.feed(x)).softmax(-1),)


NETWORKS = {
    "cnn": lambda: (Convolutional(), (torch.randn(1, 3, 29, 37),)),
    "transformer": lambda: (
        Transformer(),
        (torch.randint(50, (1, 13)), torch.arange(13)[None] < 9),
    ),
}


@dataclass(frozen=True)
class Exported:
    programs: list
    references: list
    inputs: list
    expected: list


def export(name):
    torch.manual_seed(0)
    module, example = NETWORKS[name]()
    inputs = [tensor.numpy() for tensor in example]
    single = wgtorch.export(module.eval(), example)
    programs = [single, to_float16(single, [tuple(inputs)])]
    references = [record_references(program, inputs) for program in programs]
    return Exported(programs, references, inputs, [y.detach().numpy() for y in module(*example)])


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64).ravel()
    assert len(actual) == len(expected)
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)
