"""Branches and sizes that depend only on constants, and indexing that only looks data-dependent."""

import pytest
import torch
import torchvision
from torch import nn

import wgtorch
from tests.exporter.support import Holder
from wgtorch import WgtorchError


def _on_constants(self, x):
    table = x.new_zeros(4)
    table[1:3] += self.count  # A write through a view.
    count = int(table.sum()) // 2
    y = x[:, :count] * (2 if self.scale.min() > 0 else 3)
    for row in (table > 0).nonzero().flatten().tolist():
        y = y + x[row, :count]
    chosen = x[:, self.keep]
    same = torch.equal(self.scale, self.scale.abs())
    return y, chosen / len(chosen.T), x.view(self.count, -1).split(self.count), x + same


def _constants():
    keep = torch.tensor([1, 0, 1, 1, 0, 1]).bool()
    return {"count": torch.tensor(3), "scale": nn.Parameter(torch.rand(3) + 1), "keep": keep}


def _selections(self, x, whole):
    y, z = x + 1, x.clone()
    y[y < 0] *= 0.1
    z[x > 0] = x[x > 0].log() * y[x > 0] + 1
    z[:, x[0] > 0] /= 2
    z[x[:, 0] > 0] += self.shift
    quotient = whole.clone()
    quotient[whole != 0] = 12 * whole[whole != 0] // whole[whole != 0] ** 2
    y[:, x[0].argmax()] = 3
    y[x[:, 0].argmin() - 4].mul_(2)
    return y, z, quotient, x[:, x[1].argmax()], torch.distributions.Normal(x, x.exp()).log_prob(y)


def test_branches_and_sizes_may_depend_on_constants(matches):
    module = Holder(_on_constants, **_constants())
    matches(wgtorch.export(module, torch.randn(4, 6)), module, torch.randn(4, 6))


def test_masked_updates_and_indices_that_are_tensors(matches):
    def inputs():
        return torch.randn(4, 6), torch.randint(-2, 3, (9,))

    module = Holder(_selections, shift=torch.randn(6))
    matches(wgtorch.export(module, inputs()), module, *inputs())
    assert torch.distributions.Distribution._validate_args


def test_what_a_mask_leaves_out_cannot_fault(exports):
    def forward(x, whole):
        y, z, chosen = whole.clone(), whole.clone(), whole > 1
        y[chosen] = 7 // (whole[chosen] - 1)
        z[chosen] = (x[chosen] * 10).long()
        return y, z

    exports(forward, torch.tensor([torch.inf, 1e20, 0.5, 2]), torch.arange(4))


def test_state_is_not_taken_for_a_constant(device):
    def ring(self, x):
        self.memory[self.place] = x * (2 if self.gain > 0 else 1)
        self.place.add_(1).remainder_(3)
        return self.memory.sum(0)

    module = Holder(ring, memory=torch.zeros(3, 2), place=torch.tensor(0), gain=torch.tensor(1.0))
    with wgtorch.Runner(wgtorch.export(module, torch.randn(2)), device) as runner:
        for x in torch.randn(5, 2):
            torch.testing.assert_close(runner(x), module(x))


def _branch_then_count(self, x):
    y = x * 2 if self.count > 4 else x
    self.count += 1
    return y


def _through_a_view(self, x):
    table = torch.ones(4)
    table[:2].copy_(x[0, :2])
    return x * 2 if table.sum() > 0 else x


def _another_mask(self, x):
    y = x.clone()
    y[x > 0] = x.flip(0)[x.flip(0) > 0]
    return y


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (_branch_then_count, "data-dependent control flow"),
        (_through_a_view, "data-dependent control flow"),
        (lambda self, x: x * 2 if torch.rand(()) > 0.5 else x, "data-dependent control flow"),
        (_another_mask, "data-dependent shape"),
    ],
)
def test_what_only_looks_constant_is_refused(forward, message):
    with pytest.raises(WgtorchError, match=message):
        wgtorch.export(Holder(forward, **_constants()), torch.randn(4, 6), check=False)


@pytest.mark.slow
def test_libraries_that_test_their_constants(matches):
    def forward(self, source, target, image):
        mask = self.model.generate_square_subsequent_mask(4)
        return self.model(source, target, tgt_mask=mask), self.normalise(image)

    def inputs(batch):
        return torch.randn(batch, 5, 8), torch.randn(batch, 4, 8), torch.rand(batch, 3, 4, 4)

    normalise = torchvision.transforms.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    module = Holder(forward, model=model, normalise=normalise).eval()
    axes = {0: torch.export.Dim("batch", min=1, max=4)}
    matches(wgtorch.export(module, inputs(2), dynamic_shapes=((axes,) * 3,)), module, *inputs(3))
