"""A tiny seeded Whisper whose window is one second, with timestamps, and a sound for it."""

import functools
import tempfile
from dataclasses import replace

import numpy as np
import tokenizers
import torch
import transformers

import wgtorch
from wgtorch.exporter.generation.facts import facts_of

RATE, CONTEXT = 16000, 32
NAMES = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe"]
NAMES += ["startofprev", "nospeech", "notimestamps"]
TOKEN = {name: 128 + place for place, name in enumerate(NAMES)}
END, ZERO = TOKEN["endoftext"], 128 + len(NAMES)
EXTRACTOR = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
USUAL = {
    **{f"{name}_token_id": END for name in ("bos", "eos", "pad")},
    "decoder_start_token_id": TOKEN["startoftranscript"],
    "no_timestamps_token_id": TOKEN["notimestamps"],
    "prev_sot_token_id": TOKEN["startofprev"],
    "lang_to_id": {f"<|{code}|>": TOKEN[code] for code in ("en", "de", "fr")},
    "task_to_id": {task: TOKEN[task] for task in ("transcribe", "translate")},
    "is_multilingual": True,
    "forced_decoder_ids": [[1, None], [2, TOKEN["transcribe"]]],
    "suppress_tokens": list(range(END + 1, ZERO - 1)),
    "begin_suppress_tokens": [END],
    "max_initial_timestamp_index": 5,
    "max_new_tokens": 10,
    "alignment_heads": [[0, 1]],
}


def sound(seconds):
    """A chirp that fades, so that a window's loudest level is not the recording's."""
    steps = np.arange(round(seconds * RATE))
    return (np.sin(steps**1.5 / 300) * np.exp(-steps / RATE)).astype(np.float32)


@functools.cache
def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters = ["Ġ", *alphabet[:94], *(f"Ġ{letter}" for letter in alphabet[32:65])]
    special = [f"<|{name}|>" for name in NAMES]
    vocabulary = {token: at for at, token in enumerate(letters + special)}
    made = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    made.add_tokens([f"<|{step / 50:.2f}|>" for step in range(51)])
    return made


@functools.cache
def _folder():
    EXTRACTOR.save_pretrained((folder := tempfile.TemporaryDirectory()).name)
    return folder


def whisper(**changes):
    """A field of the generation config that is changed to None is left out."""
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()},
        **{name: USUAL[name] for name in list(USUAL)[:4]},
        vocab_size=ZERO + 51,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=50,
        max_target_positions=CONTEXT,
        init_std=0.5,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.proj_out.weight.data[END] *= 2
    stated = {name: value for name, value in (USUAL | changes).items() if value is not None}
    model.generation_config = transformers.GenerationConfig(**stated)
    model.name_or_path = _folder().name
    return model


@functools.cache
def _exported():
    return wgtorch.export_generator(whisper(), tokenizer=tokenizer())


def transcriber(**changes):
    """The program of `whisper(**changes)`. Its graph is always the same, and is exported once."""
    facts = replace(facts_of(whisper(**changes), CONTEXT, tokenizer()), limit=CONTEXT)
    return replace(_exported(), metadata={**_exported().metadata, **facts.as_metadata()})


def expected(model, samples, prompt=None, timestamps=None, **options):
    """transformers' text, or its segments that have any."""
    long = len(samples) > EXTRACTOR.n_samples
    whole = {"truncation": False, "padding": "longest"} if long else {}
    features = EXTRACTOR(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    if prompt:
        options["prompt_ids"] = tokenizer().get_prompt_ids(prompt, return_tensors="pt")
    options |= {"return_timestamps": True} if long or timestamps else {}
    (segments,) = model.generate(features, return_segments=True, **options)["segments"]
    texts = [tokenizer().decode([t for t in each["tokens"] if t < END]) for each in segments]
    if not timestamps:
        return "".join(texts).strip()
    return [
        (each, text.strip()) for each, text in zip(segments, texts, strict=True) if text.strip()
    ]
