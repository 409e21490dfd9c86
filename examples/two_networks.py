"""A backbone and a head as one Model. The features between them stay on the GPU.

python examples/two_networks.py
wgtorch verify out/two --model examples/two_networks.py:build
wgtorch bundle out/two -o site
"""

import torch
from torch import nn

import wgtorch


def build() -> nn.ModuleDict:
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))
    return nn.ModuleDict({"backbone": backbone, "head": head}).eval()


def export(modules: nn.ModuleDict, picture: torch.Tensor) -> wgtorch.Model:
    backbone = wgtorch.export(modules["backbone"], (picture,))
    head = wgtorch.export(modules["head"], (modules["backbone"](picture).detach(),))
    return wgtorch.Model(
        {"backbone": backbone, "head": head},
        connections={"head.input": "backbone.output"},
        metadata={"task": {"answer": "labels"}, "labels": ["red", "green", "blue"]},
    )


if __name__ == "__main__":
    modules, picture = build(), torch.rand(1, 3, 32, 32)
    export(modules, picture).save("out/two")

    model = wgtorch.load("out/two")
    print(model)
    with wgtorch.Runner(model) as runner:
        print(runner.run(picture.numpy()))
    print(wgtorch.verify(model, (picture,), module=modules))
