"""Language models with seeded weights at the shapes of published ones. Nothing is downloaded."""

from __future__ import annotations

import itertools
import os
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    "Llama-3.2-3B": ("llama", (3072, 8192, 28, 24, 8, 128, 128_256), {}),
    # Qwen3.5-0.8B's width, depth and vocabulary, and its 0.75 billion weights.
    "Llama-0.8B": ("llama", (1024, 4736, 24, 16, 8, 128, 248_320), {}),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151_936), {}),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        (1024, 3584, 24, 8, 2, 256, 248_320),
        {
            "layer_types": _QWEN_LAYERS,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "rope_parameters": {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        },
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
_TINY = (128, 128, 2, 2, 1, 256, 512)
_CHECKED_PROMPTS, _CHECKED_LENGTH = 6, 128


def _model_of(name: str, *, tiny: bool = False) -> Any:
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


def _tokenizer_of(count: int) -> Any:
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


def write_checkpoint(name: str, folder: Path, *, tiny: bool) -> None:
    """Half-precision weights, and what they give in fp32 after some prompts. CUDA is quicker."""
    import torch

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = _model_of(name, tiny=tiny)
        for weight in model.parameters():
            weight.copy_(weight.half())
        size = (_CHECKED_PROMPTS, 6 if tiny else _CHECKED_LENGTH)
        prompts = torch.randint(3, model.config.vocab_size, size)
        expected = model(prompts, logits_to_keep=1).logits[:, 0].log_softmax(-1)
        tokenizer = _tokenizer_of(model.config.vocab_size)
        models = {"checkpoint": model}
        if model.config.model_type == "qwen3_5_text":
            models["peer's checkpoint"] = _with_a_vision_tower(model)
        for place, each in models.items():
            each.half().save_pretrained(folder / place)
            tokenizer.save_pretrained(folder / place)
    np.savez(folder / "expected.npz", prompts=prompts.cpu(), logprobs=expected.cpu())


def _with_a_vision_tower(text: Any) -> Any:
    """The peer's builder knows Qwen3.5 only as it is published. It exports the text model alone."""
    import transformers

    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config={"depth": 1}, tie_word_embeddings=True
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    return whole


def expected_of(folder: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    with np.load(folder / "expected.npz") as saved:
        return saved["prompts"].astype(np.int32), saved["logprobs"]


def export_ours(folder: Path, weights: str, context: int, check: bool) -> dict[str, float]:
    command = ["wgtorch", "export", f"hf:{folder / 'checkpoint'}", "--generate", "--fp16"]
    command += ["--quantize", weights] * (weights != "fp16") + ["--no-check"] * (not check)
    return _cost(*command, "--context", str(context), "-o", str(folder / f"{weights}-ours"))


def export_peer(folder: Path, weights: str) -> dict[str, float]:
    source = max(folder.glob("*checkpoint"))
    with tempfile.TemporaryDirectory() as cache:
        command = ["onnxruntime_genai.models.builder", "-e", "webgpu", "-p", weights, "-c", cache]
        command += ["-i", str(source), "-o", str(folder / f"{weights}-peer"), "--extra_options"]
        command += ["enable_webgpu_graph=true", "prune_lm_head=true", "hf_token=false"]
        return _cost(*command, "exclude_embeds=false")


def _cost(*command: str) -> dict[str, float]:
    """Of a module's command line, in a new process."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(log.read()[-1000:])
    return {
        "seconds": time.perf_counter() - started,
        "CPU seconds": usage.ru_utime + usage.ru_stime,
        "peak GB": 1024e-9 * usage.ru_maxrss,
    }
