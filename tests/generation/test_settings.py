"""Whatever a checkpoint says of generation is followed, has no effect, or is refused by name."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import decoder, greedy
from tests.tasks.programs import reciter
from wgtorch import WgtorchError
from wgtorch.exporter.generation.facts import facts_of
from wgtorch.program.generation import Generation, Settings


def stating(**fields):
    model = decoder(layers=1)
    vars(model.generation_config).update(fields)
    return model


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words_ids": [[3], [4, 5]]},
        {"sequence_bias": [[[3], 1.0]]},
        {"stop_strings": ["\n"]},
        {"do_sample": True, "typical_p": 0.5},
        {"guidance_scale": 1.5},
        {"encoder_no_repeat_ngram_size": 3},
        {"num_return_sequences": 2},
        {"cache_implementation": "quantized"},
        {"token_healing": True},
        {"max_time": 1.0},
        {"a_setting_of_next_year": 1},
    ],
    ids=str,
)
def test_a_setting_that_is_not_followed_is_refused(fields):
    with pytest.raises(WgtorchError, match=f"sets {list(fields)[-1]}, which"):
        wgtorch.export_generator(stating(**fields))


def test_settings_without_effect_have_none_in_transformers():
    idle = transformers.GenerationConfig._get_default_generation_params()
    idle |= {"typical_p": 0.5, "top_k": None}
    idle |= {"remove_invalid_values": True, "prompt_lookup_num_tokens": 2, "use_cache": True}
    assert facts_of(stating(**idle), 64, None) == facts_of(stating(), 64, None)
    replies = [greedy(m, [4, 5, 4, 5], max_new_tokens=8) for m in (stating(**idle), stating())]
    assert replies[0] == replies[1]


def test_a_model_that_samples_gets_the_defaults_of_transformers():
    settings = facts_of(stating(do_sample=True, max_length=30), 64, None).settings
    assert (settings.temperature, settings.top_k, settings.max_length) == (1.0, 50, 30)


def test_a_vision_language_model_is_refused_by_name():
    with torch.device("meta"):
        small = {"num_hidden_layers": 1}
        config = transformers.LlavaConfig(text_config=small, vision_config=small)
        model = transformers.LlavaForConditionalGeneration(config).eval()
    with pytest.raises(WgtorchError, match="LlavaForConditionalGeneration is a vision-language"):
        wgtorch.export_generator(model)


def test_a_program_is_written_in_the_oldest_version_that_follows_it(tmp_path):
    program, named = reciter(), {"tool_use": "{{ tools }}"}
    facts = Generation.of(program)
    for changes, version in [
        ({"settings": Settings(max_length=facts.context)}, "2"),
        ({"settings": Settings(max_length=30)}, "3"),
        ({"tokenizer": replace(facts.tokenizer, named_templates=named)}, "3"),
        ({"tokenizer": replace(facts.tokenizer, clean_up_spaces=True)}, "3"),
    ]:
        changed = replace(facts, **changes)
        path = replace(program, metadata=changed.as_metadata()).save(tmp_path)
        assert json.loads(path.read_bytes())["version"] == version
        assert Generation.of(wgtorch.load(path)) == changed
