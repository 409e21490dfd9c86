"""Language models with seeded weights at the shapes of published ones. Nothing is downloaded."""

from __future__ import annotations

import itertools
import string
from typing import Any

_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_FULL = "full_attention"
_LFM2_LAYERS = [_FULL if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)]
_QWEN_LAYERS = (["linear_attention"] * 3 + [_FULL]) * 6
_GEMMA_LAYERS = [_FULL if n % 6 == 5 else "sliding_attention" for n in range(26)]
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "SmolLM2-135M": ("llama", (576, 1536, 30, 9, 3, 64, 49_152), {}),
    "Llama-3.2-1B": ("llama", (2048, 8192, 16, 32, 8, 64, 128_256), {}),
    # Qwen3.5-0.8B's width, depth and vocabulary, and its 0.75 billion weights.
    "Llama-0.8B": ("llama", (1024, 4736, 24, 16, 8, 128, 248_320), {}),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151_936), {}),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        (1024, 3584, 24, 8, 2, 256, 248_320),
        {"layer_types": _QWEN_LAYERS, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    "LFM2-1.2B": (
        "lfm2",
        (2048, 8192, 16, 32, 8, 64, 65_536),
        {"layer_types": _LFM2_LAYERS, "block_auto_adjust_ff_dim": False},
    ),
    "Gemma-3-1B": (
        "gemma3_text",
        (1152, 6912, 26, 4, 1, 256, 262_144),
        {"layer_types": _GEMMA_LAYERS, "sliding_window": 512},
    ),
}
_TINY = (64, 64, 2, 2, 1, 32, 512)


def model_of(name: str, *, tiny: bool = False) -> Any:
    """A `tiny` one has one layer of each of its kinds, for a rehearsal."""
    import torch
    import transformers

    torch.manual_seed(0)
    family, sizes, others = SHAPES[name]
    given: dict[str, Any] = dict(zip(_FIELDS, _TINY if tiny else sizes, strict=True)) | others
    if tiny and "layer_types" in given:
        given["layer_types"] = list(dict.fromkeys(given["layer_types"]))
    given |= {"tie_word_embeddings": True, "max_position_embeddings": 2**17, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **given)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokenizer_of(count: int) -> Any:
    """Bytes, and then the shortest runs of letters and JSON's punctuation, for a schema to mask."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters = f'{string.ascii_lowercase}Ġ",:{{}}'
    runs = ("".join(run) for n in (2, 3, 4) for run in itertools.product(letters, repeat=n))
    tokens = itertools.islice(itertools.chain(["<s>", "</s>"], alphabet, runs), count)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(tokens, range(count), strict=True)), [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
