"""Export a model of your own, with an operator of your own, and check it layer by layer.

python examples/own_model.py [FOLDER]
"""

import sys

import torch
from torch import nn

import wgtorch
from wgtorch.ops import Graph, Value, operator


@torch.library.custom_op("example::snake", mutates_args=())
def snake(x: torch.Tensor, frequency: float) -> torch.Tensor:
    return x + torch.sin(frequency * x) ** 2 / frequency


snake.register_fake(lambda x, frequency: torch.empty_like(x))


@operator("example.snake.default", "Tensor x, float frequency")
def snake_kernel(graph: Graph, x: Value, frequency: float) -> Value:
    return graph.pointwise("snake", "a + sin(a * b) * sin(a * b) / b", [x, frequency])


class KeywordSpotter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(20, 32, 5, stride=2), nn.BatchNorm1d(32))
        self.memory = nn.GRU(32, 24, batch_first=True)
        self.head = nn.Linear(24, 4)

    def forward(self, spectrum: torch.Tensor) -> dict[str, torch.Tensor]:
        _, state = self.memory(snake(self.features(spectrum), 2.0).transpose(1, 2))
        return {"probabilities": self.head(state[0]).softmax(-1), "state": state}


torch.manual_seed(0)
model, spectrum = KeywordSpotter().eval(), torch.randn(1, 20, 16)
path = wgtorch.export(model, spectrum, precision="fp16").save(
    sys.argv[1] if sys.argv[1:] else "out"
)

program = wgtorch.load(path)
with wgtorch.Runner(program) as runner:
    print(runner(spectrum)["probabilities"])
report = wgtorch.verify(program, (spectrum,), module=model)
print(report)
sys.exit(0 if report.ok else 1)
