"""Models that read recordings: their feature extractor's settings, task and example inputs."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
import transformers

from wgtorch.exporter.shapes.defaults import transformers_axes
from wgtorch.exporter.sources.hugging_face.checkpoints import described, head_of, stored
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel, noise
from wgtorch.tasks.inputs.spectrogram import Mel
from wgtorch.tasks.transcript import Transcript


def describe(module: Any, name: str) -> LoadedModel:
    metadata = _metadata(module, name)
    checkpoint = Checkpoint("transformers", name, "audio", metadata)
    return LoadedModel(
        module, None, examples(module), metadata, None, transformers_axes, checkpoint
    )


def examples(module: Any) -> dict[str, torch.Tensor] | None:
    config = module.config
    if module.main_input_name == "input_values":
        return {"input_values": noise(1, 16_000)}
    if not hasattr(config, "num_mel_bins"):
        return None
    return {"input_features": noise(1, config.num_mel_bins, 2 * config.max_source_positions)}


def _metadata(module: Any, name: str) -> dict[str, Any]:
    config, task = module.config, head_of(module)
    sound = stored(transformers.AutoFeatureExtractor, name) if task else None
    raw = module.main_input_name == "input_values"
    if not (task and sound):
        return described(module, None)
    if not raw or type(sound).__name__ != "Wav2Vec2FeatureExtractor":
        return _without_task(module, sound)
    task |= {"rate": sound.sampling_rate, "standardise": sound.do_normalize}
    if task["answer"] != "transcript":
        return described(module, task)
    letters = stored(transformers.AutoTokenizer, name)
    if not getattr(letters, "word_delimiter_token", None):
        return described(module, None) if letters is None else _without_task(module, letters)
    alphabet = letters.convert_ids_to_tokens(list(range(config.vocab_size)))
    lower = getattr(letters, "do_lower_case", False)
    task |= {"blank": letters.pad_token_id, "separator": str(letters.word_delimiter_token)}
    task |= {"clean_up_spaces": bool(letters.clean_up_tokenization_spaces)}
    task |= {"hop": getattr(config, "inputs_to_logits_ratio", None)}
    labels = [each.lower() if lower else each for each in alphabet]
    return described(module, task) | {"labels": labels}


def _without_task(module: Any, part: Any) -> dict[str, Any]:
    warnings.warn(
        f"no task is recorded, because wgtorch does not follow {type(part).__name__}. Give the "
        "program arrays that the model's own library has prepared",
        stacklevel=3,
    )
    return described(module, None)


def speech_metadata(module: Any) -> dict[str, Any]:
    """For Whisper as a generator. Other models of speech are prompted and decoded otherwise."""
    listens = hasattr(module, "detect_language") and module.name_or_path
    sound = stored(transformers.AutoFeatureExtractor, module.name_or_path) if listens else None
    if sound is None or type(sound).__name__ != "WhisperFeatureExtractor":
        return {}
    filters = tuple(
        (int((weights != 0).argmax()), tuple(np.trim_zeros(weights).tolist()))
        for weights in sound.mel_filters.T
    )
    mel = Mel(sound.n_fft, filters)
    return Transcript(rate=sound.sampling_rate, hop=sound.hop_length, mel=mel).as_metadata()
