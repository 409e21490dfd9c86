"""Hybrid and recurrent families give `generate`'s tokens. The sweep of families has the others."""

import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import greedy
from tests.marks import sweep
from wgtorch.exporter.generation.fidelity import try_packing
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler.compilation import compile_program

PROMPT = [2 + 7 * n % 90 for n in range(19)]
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
HEADS = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
BOTH = ["linear_attention", "full_attention"]
FAMILIES = {
    "qwen3_5_text": {
        **HEADS,
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 64},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": BOTH},
    },
    "lfm2": {**HEADS, "layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "granitemoehybrid": {
        **HEADS,
        **{"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8, "layer_types": BOTH},
        **{"num_local_experts": 0, "shared_intermediate_size": 64, "tie_word_embeddings": False},
    },
    "mamba": {"tie_word_embeddings": False},
    "rwkv": {"eos_token_id": 0, "bos_token_id": 0},
    "deepseek_v32": {**HEADS, "q_lora_rank": 16, "kv_lora_rank": 16, "index_n_heads": 2}
    | {"index_topk": 24},
}


def built(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | FAMILIES[name])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("name", sweep(list(FAMILIES), "lfm2", "granitemoehybrid", "mamba"))
def test_stand_ins_give_the_models_logits_for_rows_side_by_side(name):
    with torch.no_grad():
        assert try_packing(built(name), 64) == (24 if name == "deepseek_v32" else 64, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize"), [("qwen3_5_text", "int4"), ("granitemoehybrid", None), ("lfm2", "int4")]
)
def test_narrow_programs_verify(name, quantize, device):
    model = built(name)
    settings = {"context": 32, "chunk": 8, "precision": "fp16", "quantize": quantize}
    program = wgtorch.export_generator(model, **settings)
    report = wgtorch.verify(program, module=model, device=device)
    assert report.ok, str(report)
    if not quantize:  # Four bits of random weights are another model.
        with wgtorch.Generator(program, device) as generator:
            tokens = list(generator.generate(PROMPT, max_new_tokens=8))
        assert tokens == greedy(model, PROMPT, max_new_tokens=8)


@pytest.mark.slow
def test_a_gated_delta_layer_decodes_in_seven_dispatches():
    program = wgtorch.export_generator(built("qwen3_5_text"), context=16, chunk=8, check=False)
    families = [each.family for each in compile_program(program, Target()).smaller[0].dispatches]
    first = families.index("matmul")
    mixer = ["matmul", "causal_convolution", "delta_rule", "rows", "matmul"]
    assert families[first : first + 7] == [*mixer, "matmul", "matmul"], families


@pytest.mark.slow
def test_sparse_attention_is_held_to_its_budget():
    with pytest.raises(wgtorch.WgtorchError, match=r"sparse attention.*at most 24"):
        wgtorch.export_generator(built("deepseek_v32"), context=25)
