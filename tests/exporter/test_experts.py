"""Mixtures of experts: a token reads only its own experts' weights, however they are written."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import wgtorch
from tests.exporter.support import Holder, operators, stored_elements
from tests.generation.models import greedy
from tests.operators.harness import assert_close
from wgtorch.ops import experts, quantized
from wgtorch.runtime.compiler.compilation import compile_program


def mixtral(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(
        **sizes, **heads, num_local_experts=5, initializer_range=0.2, **settings
    )
    return transformers.MixtralForCausalLM(config).eval()


@pytest.fixture(scope="module")
def block():
    """Its own way, a loop over the experts that were chosen, cannot be traced."""
    return mixtral(experts_implementation="eager").model.layers[0].mlp


@pytest.fixture(scope="module")
def program(block):
    length = torch.export.Dim("length", min=1, max=48)
    return wgtorch.export(block, torch.randn(1, 7, 64), dynamic_shapes=({1: length},))


def error(program, block, x, device):
    with wgtorch.Runner(program, device) as runner, torch.no_grad():
        return float((runner(x) - block(x)).norm() / block(x).norm())


def test_a_block_matches_at_any_length(block, program, device):
    assert block.experts.config._experts_implementation == "eager"
    with wgtorch.Runner(program, device) as runner, torch.no_grad():
        for length in (48, 1, 13):
            x = torch.randn(1, length, 64)
            assert_close(runner(x).numpy(), block(x).numpy())


def test_a_token_costs_only_its_chosen_experts(block, program, device):
    assert operators(program).count(experts.LINEAR) == 2
    assert stored_elements(program) == sum(p.numel() for p in block.parameters())
    plan = compile_program(program.specialise(length=1), device.target)
    products = [dispatch for dispatch in plan.dispatches if dispatch.family == "experts"]
    assert sum(dispatch.flops for dispatch in products) == 2 * 2 * (3 * 96 * 64)


def test_experts_are_quantised_and_verified(block, program, device):
    x = torch.randn(1, 9, 64)
    small = wgtorch.to_float16(wgtorch.quantize(program, "int8", examples=[x]), [x])
    assert operators(small).count(quantized.EXPERT_LINEAR) == 2
    assert quantized.LINEAR not in operators(small), "the router stays in floats"
    assert 1e-4 < error(small, block, x, device) < 0.02
    on_a_gpu = compile_program(small, replace(device.target, software=False))
    assert len(device.pipelines(on_a_gpu.shaders)) == len(on_a_gpu.shaders)
    report = wgtorch.verify(small, (x,), module=block, device=device)
    assert report.ok, report


def test_calibration_fits_each_expert_to_its_own_rows(block, program, device):
    mixing = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    *samples, x = (torch.randn(1, 48, 6) @ mixing / 2 for _ in range(9))
    plain = wgtorch.quantize(program, "int4")
    fitted = wgtorch.quantize(program, "int4", samples)
    assert error(fitted, block, x, device) < 0.7 * error(plain, block, x, device)


def test_grouped_and_indexed_products(device):
    def forward(self, x, choices):
        ordered, order = choices.sort(stable=True)
        ends = torch.histc(ordered.float(), 3, 0, 2).cumsum(0, dtype=torch.int32)
        grouped = F.grouped_mm(x[order], self.weight, offs=ends)
        return grouped, x[:, None] @ self.weight[choices], torch.histc(x, 5)

    module = Holder(forward, weight=torch.randn(3, 8, 12))
    program = wgtorch.export(module, (torch.randn(6, 8), torch.tensor([0, 2, 1, 1, 0, 2])))
    assert operators(program).count(experts.LINEAR) == 2
    x, choices = torch.randn(6, 8), torch.tensor([2, 0, 2, 2, 0, 2])
    with wgtorch.Runner(program, device) as runner:
        torch.testing.assert_close(runner(x, choices), module(x, choices))
        with pytest.raises(wgtorch.WgtorchError, match="out of range for a dimension of size 3"):
            runner(x, choices + 1)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_weights_larger_than_a_binding_are_cut(scheme, block, program, device, monkeypatch):
    program, x = program.specialise(length=3), np.float32(torch.randn(1, 3, 64).numpy())
    program = wgtorch.quantize(program, scheme) if scheme else program
    with wgtorch.Runner(program, device) as runner:
        (whole,) = runner.run(x)
    binding = 40_000 if scheme else 160_000
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, binding_bytes=binding))
    with wgtorch.Runner(program, device) as runner:
        assert sum(dispatch.family == "experts" for dispatch in runner.plan.dispatches) == 3
        assert_close(runner.run(x)[0], whole)


@pytest.mark.slow
def test_a_mixture_generates(device):
    model, prompt = mixtral(), list(range(5, 16))
    program = wgtorch.export_generator(model, context=32, chunk=8)
    expected = greedy(model, prompt, max_new_tokens=6)
    for variant in (program, wgtorch.quantize(program, "int8")):
        with wgtorch.Generator(variant, device) as generator:
            assert list(generator.generate(prompt, max_new_tokens=6)) == expected


def test_a_loop_over_the_chosen_experts_is_refused_with_the_remedy():
    class Experts(torch.nn.ModuleList):
        def forward(self, x):
            return sum(self[int(expert)](x) for expert in x.argmax(1).unique())

    with pytest.raises(wgtorch.WgtorchError, match=r"hands each expert[\s\S]*grouped_mm"):
        wgtorch.export(Experts([torch.nn.ReLU(), torch.nn.Tanh()]), torch.randn(3, 2))
