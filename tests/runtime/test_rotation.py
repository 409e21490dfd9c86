"""RoPE on part of each head is one step, and whatever only resembles it keeps its own answer."""

import numpy as np
import pytest
import torch

import wgtorch
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler.compilation import compile_program


class Partial(torch.nn.Module):
    def __init__(self, width, start=0, rest=None, sign=1):
        super().__init__()
        self.head, self.rest, self.sign = slice(start, start + width), rest or width, sign

    def forward(self, x, cos, sin):
        x = x.transpose(0, 1)
        head = x[..., self.head]
        left, right = head[..., : head.shape[-1] // 2], head[..., head.shape[-1] // 2 :]
        rotated = torch.cat([-right, left] if self.sign > 0 else [right, -left], -1)
        return torch.cat([head * cos + sin * rotated, x[..., self.rest :]], -1)


@pytest.mark.parametrize(
    ("width", "options", "fused"),
    [
        (8, {}, True),
        (6, {}, True),
        (10, {}, False),
        (8, {"start": 8}, False),
        (8, {"rest": 16}, False),
        (8, {"sign": -1}, False),
    ],
)
def test_partial_rotation(width, options, fused, device):
    torch.manual_seed(0)
    module, given = Partial(width, **options), (torch.randn(5, 3, 24), *torch.randn(2, 5, width))
    given[0][0, 0, -1] = torch.inf
    with wgtorch.Runner(wgtorch.export(module, given), device) as runner:
        np.testing.assert_allclose(runner(*given), module(*given), 1e-5, 1e-6)
        assert any("select(a, a * c" in shader for shader in runner.plan.shaders) == fused


class Whole(torch.nn.Module):
    """As a language model has it: the heads are a transposed slice of a wider result."""

    def forward(self, x, cos, sin):
        x = x[:, :24].unflatten(1, (3, 8)).transpose(0, 1)
        return (x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin).transpose(0, 1)


def test_rotation_of_several_tokens_is_one_dispatch(device):
    torch.manual_seed(0)
    module, given = Whole(), (torch.randn(5, 40), *torch.randn(2, 5, 8))
    program = wgtorch.export(module, given)
    assert len(compile_program(program, Target()).dispatches) == 1
    with wgtorch.Runner(program, device) as runner:
        np.testing.assert_allclose(runner(*given), module(*given), 1e-5, 1e-6)
