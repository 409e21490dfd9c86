"""Pretrained models in fp32, against transformers. Their weights are downloaded."""

import numpy as np
import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import greedy

pytestmark = pytest.mark.slow
STEPS = {"min_new_tokens": 64, "max_new_tokens": 64}
TEXT = "Write a long story about a lighthouse keeper who"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
        ("openai-community/gpt2", transformers.AutoModelForCausalLM),
        ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_greedy_text(name, kind, device):
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    program = wgtorch.export_generator(model, context=128, chunk=8, tokenizer=tokenizer)
    with wgtorch.Generator(program, device) as generator:
        tokens = list(generator.generate(TEXT, **STEPS))
    assert tokens == greedy(model, tokenizer.encode(TEXT), **STEPS)


@pytest.mark.filterwarnings("error:size 'source' is fixed")
def test_greedy_transcript(device):
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32).eval()
    time = np.arange(80_000) / 16_000
    sound = np.sin(2 * np.pi * (200 + 90 * time) * time) * np.sin(9 * time) ** 2
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    (expected,) = model.generate(features, language="en", task="transcribe", **STEPS).tolist()
    with wgtorch.Generator(wgtorch.export_generator(model, context=128), device) as generator:
        assert list(generator.generate(features.numpy(), language="en", **STEPS)) == expected[-64:]
