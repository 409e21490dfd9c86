"""Train a small classifier on the GPU, beside torch's own optimiser on the CPU.

One run of the program is one step: the forward pass, the backward pass and the update. The
weights and their momentum are the program's state, so only batches go in and a loss comes out.

python examples/train_classifier.py
"""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

import wgtorch

STEPS, RATE, MOMENTUM = 50, 0.1, 0.9


class TrainingStep(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        for number, weight in enumerate(model.parameters()):
            self.register_buffer(f"velocity{number}", torch.zeros_like(weight))

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        weights, velocities = list(self.model.parameters()), self.buffers(recurse=False)
        loss = F.cross_entropy(self.model(images), labels)
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                weight -= RATE * velocity.mul_(MOMENTUM).add_(gradient)
        return loss.detach()


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images of stripes, each labelled with one of four directions."""
    labels = torch.randint(4, (count,))
    angles, phases = labels.view(-1, 1, 1, 1) * torch.pi / 4, 7 * torch.rand(count, 1, 1, 1)
    steps = torch.arange(12)
    waves = torch.sin(steps * angles.cos() + steps[:, None] * angles.sin() + phases)
    return waves + torch.randn(count, 1, 12, 12), labels


torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.AvgPool2d(2)),
    *(nn.Conv2d(8, 16, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
)
twin = copy.deepcopy(model)
optimiser = torch.optim.SGD(twin.parameters(), RATE, MOMENTUM)

step, gaps = TrainingStep(model), []
with wgtorch.Runner(wgtorch.export(step, stripes(32))) as runner:
    for number in range(1, STEPS + 1):
        images, labels = stripes(32)
        loss = runner(images, labels).item()

        optimiser.zero_grad()
        expected = F.cross_entropy(twin(images), labels)
        expected.backward()
        optimiser.step()
        gaps.append(abs(loss / expected.item() - 1))
        if number % 10 == 0:
            print(f"step {number}: the loss is {loss:.6f}, and torch's {expected.item():.6f}")
    step.load_state_dict({name: torch.tensor(array) for name, array in runner.state().items()})

images, labels = stripes(1000)
right = (model.eval()(images).argmax(1) == labels).float().mean()
print(
    f"The losses differ by at most {max(gaps):.1e}. {right:.0%} of new images are labelled rightly."
)
sys.exit(0 if all(gap < 1e-3 for gap in gaps) else 1)
