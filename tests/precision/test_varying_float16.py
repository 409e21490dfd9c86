import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import wgtorch
from tests.operators.variable import size
from tests.precision.test_float16 import error, said
from tests.verification.models import Fn
from wgtorch import WgtorchError, to_float16
from wgtorch.precision.sized import stretched
from wgtorch.program.builder import Builder
from wgtorch.reference.evaluation import evaluate_call
from wgtorch.reference.flow import Flow
from wgtorch.reference.samples import flatten_inputs, synthetic_inputs

LENGTH = {1: Dim("length", min=1, max=2000)}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Buffer(1 / 100 ** (torch.arange(8) / 8))
        self.places, self.mix = nn.Embedding(2000, 8), nn.Linear(8, 8)

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        angles = positions[:, None].float() * self.frequencies
        return self.mix((x + self.places(positions)) * angles.cos())


def sentence(length):
    return (torch.randn(1, length, 8),)


@pytest.fixture(scope="module")
def rotary():
    module = Rotary()
    return module, wgtorch.export(module, sentence(4), dynamic_shapes=(LENGTH,))


def test_a_flow_is_walked_at_the_sizes_of_its_inputs(rotary):
    module, program = rotary
    for inputs in map(sentence, (7, 1)):
        arrays = flatten_inputs(Flow(program), inputs)
        flow = Flow(program).at(arrays)
        tensors = flow.start(arrays)
        for position, call in enumerate(program.chain):
            results = evaluate_call(flow.program, position, tensors)
            tensors.update(zip(program.writes(call), results, strict=True))
        np.testing.assert_allclose(
            tensors[program.output_ids[0]], module(*inputs).detach(), atol=1e-5
        )


def test_angles_are_as_precise_as_when_they_are_folded(rotary, device):
    module, program = rotary
    half, inputs = to_float16(program, [sentence(3), sentence(5)]), sentence(1999)
    folded = wgtorch.export(module, inputs, precision="fp16", check=False)
    # Unfused, both round every value. Fusion spares each program other roundings.
    errors = [error(each, module, inputs, device, fuse=False) for each in (half, folded)]
    assert errors[0] < 1.1 * errors[1] < 1e-3
    weights = {array.shape: array.dtype.name for array in Flow(half).constants.values()}
    assert weights[2000, 8] == "float16"
    assert "arithmetic on the sizes" in said(half)
    assert "2 samples" in said(half)


def test_a_sum_has_room_for_sizes_beyond_the_samples(device):
    module = Fn(lambda x: (x.sum(1).sum(1) + 1).log())
    sides = {1: Dim("height", min=1, max=300), 2: Dim("width", min=1, max=300)}
    example = (torch.rand(1, 3, 4) + 1,)
    half = wgtorch.export(module, example, dynamic_shapes=((sides,),), precision="fp16")
    assert error(half, module, (torch.rand(1, 300, 300) + 1,), device) < 1e-3


def test_sizes_that_do_not_multiply_are_stretched_one_at_a_time():
    builder = Builder()
    x = builder.input("x", (size("batch", 1, 9), size("length", 1, 50)), "float32")
    program = builder.build([builder.call("aten.sum.dim_IntList", x, [1])])
    sample = synthetic_inputs(program, sizes={"batch": 2, "length": 3})
    made = [arrays[0] for arrays in stretched(Flow(program), [sample])]
    assert [array.shape for array in made] == [(9, 3), (2, 50)]
    np.testing.assert_array_equal(made[1][:, 3:6], sample[0])
    longest = synthetic_inputs(program, sizes={"batch": 1, "length": 50})
    assert [s[0].shape for s in stretched(Flow(program), [sample, longest])] == [(9, 3)]


@pytest.mark.parametrize("combine", [torch.add, torch.mul])
def test_rescaling_leaves_a_size_as_it_is(combine, device):
    class Hot(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)
            self.up.weight.data *= 1e4
            self.down.weight.data /= 100

        def forward(self, x):
            return self.down(combine(self.up(x).relu(), x.shape[1] * 50))

    module = Hot()
    half = wgtorch.export(module, sentence(4), dynamic_shapes=(LENGTH,), precision="fp16")
    assert error(half, module, sentence(1500), device) < 2e-3


def test_what_conversion_refuses(rotary):
    _, program = rotary
    with pytest.raises(WgtorchError, match=r"'x'.*axis 1 must be length, from 1 to 2000"):
        to_float16(program, [sentence(2001)])
    with pytest.raises(WgtorchError, match="base operator set has fixed shapes"):
        to_float16(program, [sentence(2)], opset="base")
