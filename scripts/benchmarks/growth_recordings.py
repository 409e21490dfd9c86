"""The case of `growth` on recordings: a long stereo file through a small seeded Whisper."""

from __future__ import annotations

import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np

import wgtorch

_RATE = 48_000


def recording(folder: Path, minutes: int) -> None:
    minute = np.random.default_rng(0).integers(-3000, 3000, (60 * _RATE, 2), np.int16).tobytes()
    with wave.open(str(folder / "talk.wav"), "wb") as file:
        file.setparams((2, 2, _RATE, 0, "NONE", ""))
        for _ in range(minutes):
            file.writeframes(minute)
    if not (folder / "whisper").exists():
        _whisper(folder)


def _whisper(folder: Path) -> None:
    """With Whisper's own spectrogram and windows. It says one token after a timestamp in each."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    tokens = {"pad_token_id": 2, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(
        **{f"{side}coder_{name}": size for side in ("en", "de") for name, size in sizes.items()},
        **tokens,
        vocab_size=1506,
        d_model=8,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **tokens, no_timestamps_token_id=4, max_new_tokens=2
    )
    model.name_or_path = str(folder / "extractor")
    transformers.WhisperFeatureExtractor().save_pretrained(model.name_or_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    wgtorch.export_generator(model, tokenizer=words, check=False).save(folder / "whisper")


def transcribing(folder: Path, minutes: int) -> Callable[[], str]:
    pipeline = wgtorch.Pipeline(wgtorch.load(folder / "whisper"))
    return lambda: f"{len(pipeline(folder / 'talk.wav', timestamps='segment'))} segments"
