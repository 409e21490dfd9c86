"""RoPE whose frequencies depend on the length of the text."""

import pytest

import wgtorch
from tests.generation.models import greedy, with_longrope, with_rope
from wgtorch import WgtorchError
from wgtorch.exporter.generation.fidelity import require_same_logits
from wgtorch.exporter.generation.step import PackedStep, eager_attention
from wgtorch.program.generation import RopeSwitch

TEXT = [5 + 37 * n % 250 for n in range(30)]


def checked(model, context=48, chunk=8, **changes):
    with eager_attention(model):
        step = PackedStep(model, context, chunk, context).eval()
        vars(step).update(changes)
        require_same_logits(step, context, None)
    return step


@pytest.mark.parametrize("kind", ["phi3", pytest.param("llama", marks=pytest.mark.slow)])
def test_longrope_gives_the_tokens_of_generate_whatever_came_before(kind, device):
    model = with_longrope(kind)
    program = wgtorch.export_generator(model, context=48, chunk=8)
    with wgtorch.Generator(program, device) as generator:
        for length in (5, 30, 12, 16, 17, 25, 15):
            tokens = list(generator.generate(TEXT[:length], max_new_tokens=14))
            assert tokens == greedy(model, TEXT[:length], max_new_tokens=14)
            assert generator.outcome.reused >= 17 or length != 25
    with wgtorch.Generator(program, device, batch=3) as generator:
        generator._decoder.stepper.in_flight = 3
        prompts = [TEXT[:length] for length in (12, 30, 5)]
        replies = [generator.generate(prompt, max_new_tokens=14) for prompt in prompts]
        assert list(map(list, replies)) == [greedy(model, p, max_new_tokens=14) for p in prompts]


@pytest.mark.slow
def test_longrope_in_fp16_verifies(device):
    model = with_longrope("phi3")
    program = wgtorch.export_generator(model, context=48, chunk=8, precision="fp16")
    assert wgtorch.verify(program, module=model, device=device).ok


@pytest.mark.parametrize(("kind", "rereads"), [("phi3", True), ("llama", False)])
def test_the_check_crosses_the_switch(kind, rereads):
    model = with_longrope(kind)
    assert checked(model).rope_switch == RopeSwitch(16, rereads)
    assert checked(model, context=16).rope_switch is None
    with pytest.raises(WgtorchError, match="crosses its RoPE switch"):
        checked(model, rope_switch=RopeSwitch(16, not rereads))


def test_the_check_crosses_a_chunk():
    def strays(module, args, kwargs):
        if kwargs["hidden_states"].shape[1] > 20:
            kwargs["hidden_states"] = 2 * kwargs["hidden_states"]

    model = with_rope("llama", rope_type="default")
    model.model.layers[0].self_attn.register_forward_pre_hook(strays, with_kwargs=True)
    with pytest.raises(WgtorchError, match="past a chunk of 20 tokens"):
        checked(model, chunk=20)


def test_dynamic_rope_works_within_its_limit(device):
    model = with_rope("llama", rope_type="dynamic", factor=4.0)
    expected, prompt = greedy(model, TEXT * 2, max_new_tokens=4), TEXT * 2
    greedy(model, TEXT * 3, max_new_tokens=1)  # This leaves other frequencies in the model.
    with wgtorch.Generator(wgtorch.export_generator(model), device) as generator:
        assert list(generator.generate(prompt, max_new_tokens=4)) == expected
    with pytest.raises(WgtorchError, match="positions for a context of 64"):
        wgtorch.export_generator(model, context=65)
