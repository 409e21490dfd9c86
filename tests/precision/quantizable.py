"""A tiny language model with a tied table, and its programs."""

import functools

import torch
from torch import nn

import wgtorch


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(53, 64), nn.LayerNorm(64)
        self.gate, self.up = nn.Linear(64, 72), nn.Linear(64, 72, bias=False)
        self.down, self.head = nn.Linear(72, 64), nn.Linear(64, 53, bias=False)
        self.table.weight.data *= 0.1
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        normed = self.norm(x)
        return self.head(x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed)))


def sentence(length, seed=0):
    return torch.randint(53, (1, length), generator=torch.Generator().manual_seed(seed))


@functools.cache
def tied(precision="fp32", quantize=None):
    """The module, which every call makes alike, and its program for 1 to 16 tokens."""
    torch.manual_seed(0)
    module, length = Tied().eval(), torch.export.Dim("length", min=1, max=16)
    options = {"precision": precision, "quantize": quantize, "check": False}
    return module, wgtorch.export(module, sentence(5), dynamic_shapes=({1: length},), **options)
