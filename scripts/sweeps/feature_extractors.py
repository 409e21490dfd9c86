"""Every audio feature extractor and audio head in transformers, against its own pipelines.

    python -m scripts.sweeps.feature_extractors [CASE...]

Each extractor is saved with a classifier of raw samples, and each head with its own family's
extractor. The other cases vary wav2vec2's settings. Whisper as a generator is in tests/speech.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

from scripts.sweeps import answers, family_models
from wgtorch.exporter.check.answers.reference import Reference, Sample

_LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONISt'sn.?"]
_NARROW = {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_NOT_OF_SOUND = {"MarkupLMFeatureExtractor", "WeatherNext2FeatureExtractor"}
_HEADS = {"CTC": "CTC", "AudioClassification": "AUDIO_CLASSIFICATION"}
_SETTINGS: dict[str, dict[str, Any]] = {
    "unnormalised": {"sound": {"do_normalize": False}},
    "masked": {"sound": {"return_attention_mask": True}, "feat_extract_norm": "layer"},
    "padded on the left": {"sound": {"padding_side": "left", "padding_value": 1.0}},
    "at 8 kHz": {"sound": {"sampling_rate": 8000}},
    "with an adapter": {"add_adapter": True},
    "lower case": {"letters": {"do_lower_case": True}},
    "cleaned up": {"letters": {"clean_up_tokenization_spaces": True}},
    "another blank": {"letters": {"pad_token": "<s>"}},
    "another space": {"letters": {"replace_word_delimiter_char": "_"}},
}

_NOT_FOLLOWED = """
    AST Clap Clvp CohereAsr Dac Dia Dots3Note Encodec Gemma3nAudio Gemma4Audio Gemma4UnifiedAudio
    Inkling KyutaiSpeechToText Lasr LiquidCodec MossTranscribeDiarize MuseSpark NemotronAsrStreaming
    OmniASR Parakeet PeAudio Phi4Multimodal PocketTTS Qwen3ASR SeamlessM4T Speech2Text SpeechT5
    UnivNet VibeVoiceAcousticTokenizer VoxtralRealtime WavTokenizer Whisper
"""
_NEED_OTHER_LIBRARIES = """
    FunAsrNano GraniteSpeech5 GraniteSpeech MusicgenMelody NeuCodec Pop2Piano Xcodec2
"""
_ON_SPECTROGRAMS = """
    LasrForCTC ParakeetForCTC Wav2Vec2BertForCTC ASTForAudioClassification
    Wav2Vec2BertForSequenceClassification WhisperForAudioClassification
"""
EXPECTED = {
    **{f"{name}FeatureExtractor": "refused" for name in _NOT_FOLLOWED.split()},
    **{f"{name}FeatureExtractor": "not built" for name in _NEED_OTHER_LIBRARIES.split()},
    **dict.fromkeys(_ON_SPECTROGRAMS.split(), "refused"),
    **dict.fromkeys(("GraniteSpeech5ForCTC", "OmniASRForCTC"), "not built"),
    **dict.fromkeys(["wav2vec2, another space"], "refused"),
}


def saved(head: str, family: str, extractor: str, changes: dict[str, Any], folder: Path) -> str:
    changes = dict(changes)
    sound, letters = changes.pop("sound", {}), changes.pop("letters", {})
    for config in family_models.tiny_configs(family):
        narrow = {name: size for name, size in _NARROW.items() if hasattr(config, name)}
        narrow |= {"conv_dim": (8,) * len(config.conv_dim)} if "conv_dim" in narrow else {}
        config.update({**narrow, **changes, "num_labels": 3, "initializer_range": 0.3})
        config.update({"vocab_size": len(_LETTERS)} if head == "CTC" else {})
        try:
            model = family_models.instance(getattr(transformers, f"AutoModelFor{head}"), config)
            break
        except Exception as error:
            failure = error
    else:
        raise failure
    model.save_pretrained(folder)
    getattr(transformers, extractor)(**sound).save_pretrained(folder)
    if head == "CTC":
        (file := folder / "vocab.json").write_text(
            json.dumps({t: n for n, t in enumerate(_LETTERS)})
        )
        transformers.Wav2Vec2CTCTokenizer(str(file), **letters).save_pretrained(folder)
    return f"hf:{folder}"


def unseen(reference: Reference) -> Iterator[Sample]:
    """Chirps, in stereo, at other rates than the model's."""
    for seconds, rate in ((0.13, 44100), (0.71, 22050), (2.3, 8000)):
        chirp = np.sin(np.arange(int(seconds * rate)) ** 1.5 / 300).astype(np.float32)
        yield Sample(f"a chirp of {seconds} s", (np.stack([chirp, chirp**2], 1) / 3, rate))


def cases() -> dict[str, answers.Case]:
    extractors = sorted(set(FEATURE_EXTRACTOR_MAPPING_NAMES.values()) - _NOT_OF_SOUND)
    found: dict[str, answers.Case] = {
        name: partial(saved, "AudioClassification", "wav2vec2", name, {}) for name in extractors
    }
    for head, table in _HEADS.items():
        for family, name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
            own = FEATURE_EXTRACTOR_MAPPING_NAMES.get(family, "Wav2Vec2FeatureExtractor")
            found[name] = partial(saved, head, family, own, {})
    for name, changes in _SETTINGS.items():
        found[f"wav2vec2, {name}"] = partial(
            saved, "CTC", "wav2vec2", "Wav2Vec2FeatureExtractor", changes
        )
    return found


if __name__ == "__main__":
    sys.exit(answers.main(cases(), unseen, EXPECTED))
