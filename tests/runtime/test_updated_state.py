"""Kernels that change a state themselves: in place where that is safe, and right everywhere."""

import numpy as np
import pytest
import torch

import wgtorch
from wgtorch.exporter.custom_ops.scans import causal_convolution, gated_delta_rule


class Mixer(torch.nn.Module):
    """A gated delta layer. With `looks_back`, it also reads its old state after the new is made."""

    def __init__(self, looks_back):
        super().__init__()
        self.looks_back, self.taps = looks_back, torch.nn.Parameter(torch.randn(4, 96))
        self.window = torch.nn.Buffer(torch.zeros(3, 3, 96))
        self.matrix = torch.nn.Buffer(torch.zeros(3, 1, 32, 32))

    def forward(self, x, gates, rows):
        mixed, window = causal_convolution(x, self.taps, None, self.window, rows)
        query, key, value = torch.nn.functional.silu(mixed)[:, None].chunk(3, -1)
        decay, beta = -torch.nn.functional.softplus(gates[..., :1]), gates[..., 1:].sigmoid()
        y, matrix = gated_delta_rule(query, key, value, decay[..., None], beta, self.matrix, rows)
        y = y + self.matrix[0, 0, 0] if self.looks_back else y
        self.window.copy_(window)
        self.matrix.copy_(matrix)
        return y


def inputs(tokens, *rows):
    return torch.randn(tokens, 96), torch.randn(tokens, 2), torch.tensor(rows)


@pytest.mark.parametrize("looks_back", [False, True])
def test_rows_go_on_from_their_slots(looks_back, device):
    torch.manual_seed(0)
    runs = [
        inputs(13, (-1, 0, 11, 0), (-1, 1, 2, 11)),
        inputs(2, (1, 1, 1, 0), (0, 2, 1, 1)),
        inputs(5, (0, 0, 0, 0), (2, -1, 5, 0)),
        inputs(1, (2, 2, 1, 0), (0, 0, 0, 1)),
    ]
    module, length = Mixer(looks_back).eval(), torch.export.Dim("length", min=1, max=16)
    shapes = {"x": {0: length}, "gates": {0: length}, "rows": None}
    program = wgtorch.export(module, runs[0], dynamic_shapes=shapes)
    assert wgtorch.verify(program, runs[0], device=device).ok
    with wgtorch.Runner(program, device) as runner, torch.no_grad():
        for given in runs:
            np.testing.assert_allclose(runner(*given), module(*given), 1e-4, 1e-6)
        np.testing.assert_allclose(runner.state()["matrix"], module.matrix, 1e-4, 1e-6)
        families = [dispatch.family for dispatch in runner.plan.smaller[0].dispatches]
    assert (families == ["causal_convolution", "delta_rule"]) != looks_back
