"""Families whose attention or positions are their own, on the attention operator all the same."""

import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import byte_tokenizer, encoder_decoder, greedy
from wgtorch.exporter.generation.fidelity import require_same_logits, try_packing
from wgtorch.exporter.generation.step import PackedStep, eager_attention
from wgtorch.ops.cached_attention import CACHED_ATTENTION
from wgtorch.runtime.gpu.stepper import IN_FLIGHT

TEXT = [3 + 7 * n % 250 for n in range(60)]
_SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
_PAIR = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in _SIDES.items()}
_PAIR |= {"d_model": 16, "init_std": 0.6, "max_position_embeddings": 64}
_ONE = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
_ONE |= {"initializer_range": 0.3, "intermediate_size": 16}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
CONFIGS = {
    "bloom": _ONE,
    "mpt": _ONE | {"max_seq_len": 64},
    "gpt_neo": _ONE | {"attention_types": [[["global", "local"], 1]], "window_size": 9},
    "llama4_text": _ONE
    | {"head_dim": 8, "num_key_value_heads": 1, "intermediate_size_mlp": 16, "moe_layers": []}
    | {"attention_chunk_size": 9, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 2.0},
    "git": _ONE | {"vision_config": _TOWER},
    "bart": _PAIR,
    "m2m_100": _PAIR,
}
FAMILIES = [*CONFIGS, "t5"]
pytestmark = pytest.mark.filterwarnings("ignore:.*takes text only")


def tiny(family):
    if family == "t5":
        return encoder_decoder(relative_attention_num_buckets=8, relative_attention_max_distance=12)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=258, **CONFIGS[family])
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_step_takes_several_rows_and_gives_generates_logits(family):
    model = tiny(family)
    source = torch.tensor([TEXT[:7]]) if model.config.is_encoder_decoder else None
    with eager_attention(model):
        assert try_packing(model, 64, source) == (64, True)
        require_same_logits(PackedStep(model, 64, 16, 40, source=source).eval(), 40, source)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_and_beams_in_a_context_that_is_chosen_at_load(family, device):
    model = tiny(family)
    program = wgtorch.export_generator(model, context=24, chunk=20, check=False)
    assert CACHED_ATTENTION in {call.name for call in program.chain}
    long = 30 if model.config.is_encoder_decoder else 6
    requests = [(TEXT[:47], long, 1), (TEXT[5:6], 12, 1), (TEXT[9:22], 7, 3), (TEXT[:11], 3, 1)]
    with wgtorch.Generator(program, device, context=64, batch=3) as generator:
        generator._decoder.stepper.in_flight = IN_FLIGHT
        replies = [generator.generate(p, max_new_tokens=n, num_beams=b) for p, n, b in requests]
        tokens = [list(reply) for reply in reversed(replies)][::-1]
    assert tokens == [greedy(model, p, max_new_tokens=n, num_beams=b) for p, n, b in requests]


@pytest.mark.slow
def test_a_model_that_also_sees_says_that_it_will_take_only_text(device):
    model, picture = tiny("git"), {"type": "image", "image": "cat.jpg"}
    with pytest.warns(
        UserWarning, match="cannot give it pictures, so this program takes text only"
    ):
        program = wgtorch.export_generator(model, context=32, tokenizer=byte_tokenizer())
    refused = pytest.raises(wgtorch.WgtorchError, match="reads no image")
    with wgtorch.Generator(program, device) as generator, refused:
        generator.chat([{"role": "user", "content": [picture]}])


def test_one_that_is_given_its_processor_is_refused():
    with pytest.raises(wgtorch.WgtorchError, match="give its tokenizer and no processor"):
        wgtorch.export_generator(tiny("git"), processor=object())
