"""Adapters of peft's, merged for export."""

import peft
import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import byte_tokenizer, decoder, greedy
from wgtorch.exporter.sources.loading import load_model
from wgtorch.exporter.sources.merging import merged

PROMPT = list(range(40, 51))


def tuned(model, task="CAUSAL_LM", layers=("q_proj", "v_proj", "embed_tokens")):
    options = {"target_modules": list(layers), "r": 2, "init_lora_weights": False}
    config = peft.LoraConfig(task_type=task, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_is_merged_and_left_as_it_was(device):
    base = decoder(layers=1)
    base.lm_head.weight = base.model.embed_tokens.weight
    untuned, model = greedy(base, PROMPT, max_new_tokens=6), tuned(base)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    program = wgtorch.export_generator(model, context=32, chunk=8)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    with wgtorch.Generator(program, device) as generator:
        tokens = generator.generate(PROMPT, max_new_tokens=6).tokens
    assert tokens == greedy(model, PROMPT, max_new_tokens=6) != untuned
    assert wgtorch.verify(program, PROMPT, module=model, device=device).ok


def test_export_merges_an_adapter_too(device):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))
    model, x = tuned(layers, None, ["0"]), torch.randn(2, 8)
    expected, program = model(x), wgtorch.export(model, x)
    assert len(program.chain) == 3
    with wgtorch.Runner(program, device) as runner:
        torch.testing.assert_close(runner(x), expected)
    assert torch.equal(model(x), expected)
    assert wgtorch.verify(program, x, module=model, device=device).ok


KINDS = {
    "dora": lambda: peft.LoraConfig(target_modules="all-linear", use_dora=True),
    "tied": lambda: peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "saved": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "tokens": lambda: peft.TrainableTokensConfig(token_indices=PROMPT[:2]),
    "ia3": lambda: peft.IA3Config(),
}


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_merges_to_its_logits(kind):
    base, ids = decoder(layers=1), torch.tensor([PROMPT])
    base.config.tie_word_embeddings = True
    base.tie_weights()
    model = peft.get_peft_model(base, KINDS[kind]()).eval()
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
        expected = model(ids).logits
        torch.testing.assert_close(merged(model)(ids).logits, expected, rtol=1e-4, atol=1e-4)
        assert torch.equal(model(ids).logits, expected)


def test_an_adapter_that_was_merged_and_then_disabled_is_left_out():
    model, ids = tuned(decoder(layers=1), layers=["q_proj"]), torch.tensor([PROMPT])
    model.merge_adapter()
    with model.disable_adapter():
        torch.testing.assert_close(merged(model)(ids).logits, model(ids).logits)


def test_a_fine_tunes_own_generation_config_is_followed():
    model = tuned(decoder(layers=1), layers=["q_proj"])
    model.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    assert greedy(merged(model), PROMPT) == greedy(model, PROMPT)


def test_learned_prompts_are_refused_by_name():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(wgtorch.WgtorchError, match="PrefixTuningConfig"):
        wgtorch.export_generator(peft.get_peft_model(decoder(layers=1), config).eval())


@pytest.mark.parametrize(
    ("task", "kind"), [("CAUSAL_LM", "CausalLM"), ("SEQ_CLS", "SequenceClassification")]
)
def test_an_adapters_folder_gives_its_logits(task, kind, tmp_path):
    decoder(layers=1).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    labels = {"num_labels": 3} if task == "SEQ_CLS" else {}
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(base, **labels)
    model = tuned(model, task, ["q_proj"])
    model.save_pretrained(tmp_path / "adapter")
    module = load_model(f"hf:{tmp_path / 'adapter'}").module
    assert module.name_or_path == str(base)
    ids = torch.tensor([PROMPT])
    torch.testing.assert_close(module(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)
