import torch
from torch import nn

from wgtorch.program.model import Tensor


class Holder(nn.Module):
    """A module whose forward pass is `function(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def convnet():
    norm = nn.BatchNorm2d(4)
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        nn.init.uniform_(tensor, 0.5, 1.5)
    layers = nn.Conv2d(3, 4, 3), norm, nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 5)).eval()


def operators(program):
    return [call.name for call in program.chain]


def constants(program):
    return [e.data for e in program.values if isinstance(e, Tensor) and e.data is not None]


def stored_elements(program):
    return sum(data.size for data in constants(program))
