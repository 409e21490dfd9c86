"""Export's shortcuts for a large model find what the long way finds."""

import pytest
import torch

import wgtorch
from tests.generation.models import decoder, hybrid, with_rope
from wgtorch.errors import WgtorchError
from wgtorch.exporter.generation import fidelity
from wgtorch.exporter.generation.step import PackedStep, eager_attention
from wgtorch.precision import sized
from wgtorch.precision.ranges import measure
from wgtorch.precision.simulation import in_a_row
from wgtorch.program.state import opened
from wgtorch.program.steps import Row, step_inputs
from wgtorch.reference.flow import Flow


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(fidelity, "_LARGE", 1024)
    model = with_rope("llama", rope_type="default")
    with eager_attention(model):
        yield model


def compare(model):
    fidelity.require_same_logits(PackedStep(model, 64, 32, 64).eval(), 64, None)


def test_whole_weights_read_only_the_short_prompt(large):
    layer, counts = large.model.layers[0].mlp.up_proj, {True: [], False: []}

    def count(module, given, result):
        whole = torch.allclose(result, given[0] @ module.weight.T, atol=1e-4)
        counts[whole].append(result.shape[1])

    layer.register_forward_hook(count)
    assert fidelity.try_packing(large, 64) == (64, True)
    assert not counts[True]
    compare(large)
    assert max(counts[True]) < 10 < 32 < max(counts[False])


@pytest.mark.parametrize("feature", [0, 31])
def test_a_fault_that_needs_a_long_prompt_is_found(large, feature):
    def disturb(module, given):
        x = given[0].clone()
        x[:, 36:, feature] += 0.1  # It counts from the start of the step, not of the text.
        return (x,)

    large.model.layers[0].mlp.up_proj.register_forward_pre_hook(disturb)
    with pytest.raises(WgtorchError, match=r"other logits .* past a chunk"):
        compare(large)


def test_a_layer_that_mixes_tokens_is_found(large):
    layer = large.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda module, given, y: y + 0.01 * y.cumsum(1))
    with pytest.raises(WgtorchError, match="other logits"):
        fidelity.try_packing(large, 64)


def test_folded_layers_neither_refuse_a_model_nor_leave_anything_in_it(large):
    def spoil(module, given, result):
        if not torch.allclose(result, given[0] @ module.weight.T, atol=1e-4):
            module.spoiled = True
            return result * torch.nan
        return result

    large.lm_head.register_forward_hook(spoil)
    assert fidelity.try_packing(large, 64) == (64, True)
    compare(large)
    assert not hasattr(large.lm_head, "spoiled")


def flow_and_samples(model):
    program = wgtorch.export_generator(model, context=32, chunk=32, check=False)
    sample = step_inputs(program.input_names, [*range(3, 11)], [Row.alone(0, 8)], 32)
    return Flow(opened(program)), list(in_a_row(program, [sample]))


def test_repeating_a_steps_tokens_would_show_no_larger_value(monkeypatch):
    flow, samples = flow_and_samples(decoder())
    assert not list(sized.stretched(flow, samples))
    short, _ = measure(flow, samples)
    monkeypatch.setattr(sized, "is_packed", lambda program: False)
    assert list(sized.stretched(flow, samples))
    long, _ = measure(flow, samples)
    peaks = {index: each.peak for index, each in long.items()}
    assert {index: each.peak for index, each in short.items()} == pytest.approx(peaks, rel=1e-4)


@pytest.mark.slow
def test_a_recurrent_state_is_measured_over_a_whole_chunk():
    assert max(sample[0].size for sample in sized.stretched(*flow_and_samples(hybrid()))) == 32
