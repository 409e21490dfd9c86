"""A generator's export finds planted faults, and measures its ranges on enough tokens."""

import pytest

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
def llama():
    model = with_rope("llama", rope_type="default")
    with eager_attention(model):
        yield model


def compare(model):
    fidelity.require_same_logits(PackedStep(model, 64, 32, 64).eval(), 64, None)


@pytest.mark.parametrize("feature", [0, 31])
def test_a_fault_that_needs_a_long_prompt_is_found(llama, feature):
    def disturb(module, given):
        x = given[0].clone()
        x[:, 36:, feature] += 0.1  # It counts from the start of the step, not of the text.
        return (x,)

    llama.model.layers[0].mlp.up_proj.register_forward_pre_hook(disturb)
    with pytest.raises(WgtorchError, match=r"other logits .* past a chunk"):
        compare(llama)


def test_a_layer_that_mixes_tokens_is_found(llama):
    layer = llama.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda module, given, y: y + 0.01 * y.cumsum(1))
    with pytest.raises(WgtorchError, match="other logits"):
        fidelity.try_packing(llama, 64)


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
