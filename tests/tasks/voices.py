"""Tiny seeded VITS checkpoints, for `several.folder_of` and `several.exported`."""

import json

import torch
import transformers

_LETTERS = "k abcdefghijlmnopqrstuvwxyzţ'"
_SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16}
_SIZES |= {"flow_size": 8, "spectrogram_bins": 5, "upsample_initial_channel": 16}
_SIZES |= {"upsample_rates": [4], "upsample_kernel_sizes": [8], "resblock_kernel_sizes": [3]}
_SIZES |= {"resblock_dilation_sizes": [[3]], "prior_encoder_num_flows": 1}
_SIZES |= {"prior_encoder_num_wavenet_layers": 2, "posterior_encoder_num_wavenet_layers": 1}
_SIZES |= {"duration_predictor_num_flows": 2, "duration_predictor_filter_channels": 16}
_SIZES |= {"depth_separable_num_layers": 1, "initializer_range": 0.2}


def _save(folder, options, **config):
    torch.manual_seed(0)
    transformers.VitsModel(transformers.VitsConfig(**_SIZES, **config)).save_pretrained(folder)
    (file := folder / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate(_LETTERS)}))
    transformers.VitsTokenizer(str(file), phonemize=False, **options).save_pretrained(folder)


def mms(folder):
    """As published, its padding token is an ordinary letter."""
    _save(folder, {"pad_token": "k", "language": "ron"})


def vits_of_speakers(folder):
    speakers = {"num_speakers": 3, "speaker_embedding_size": 4}
    options = {"normalize": False, "add_blank": False}
    _save(folder, options, use_stochastic_duration_prediction=False, **speakers)
