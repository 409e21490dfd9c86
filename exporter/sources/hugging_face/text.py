"""Models that read text: their tokenizer, task and example inputs."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from wgtorch.exporter.shapes.defaults import token_limit, transformers_axes
from wgtorch.exporter.sources.hugging_face.checkpoints import described, head_of, stored
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel

_TOKENS = 128
_POOLINGS = {"mean": "mean", "cls": "first", "max": "max", "lasttoken": "last"}


def describe(module: Any, name: str) -> LoadedModel:
    task = head_of(module) or _embedding(name)
    text = text_settings(name) if task else None
    metadata = described(module, text | task if text and task else None)
    checkpoint = Checkpoint("transformers", name, "text", metadata)
    return LoadedModel(
        module, None, examples(module), metadata, None, transformers_axes, checkpoint
    )


def examples(module: Any) -> dict[str, torch.Tensor]:
    count = min(_TOKENS, token_limit(module))
    return {"input_ids": tokens(module, count), "attention_mask": torch.ones(1, count).long()}


def tokens(module: Any, count: int) -> torch.Tensor:
    vocabulary = module.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0))


def text_settings(name: str) -> dict[str, Any]:
    tokenizer = stored(transformers.AutoTokenizer, name)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Where it finds no vocabulary, transformers makes a tokenizer of the special tokens alone.
    if backend is None or backend.get_vocab_size() <= len(tokenizer.all_special_ids) + 1:
        return {}
    return {"tokenizer": backend.to_str(), "pad_token": tokenizer.pad_token_id or 0}


def _embedding(name: str) -> dict[str, Any] | None:
    """From the files of sentence-transformers, which list what follows the model."""
    read = _reader(name)
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in read("modules.json")}
    if not steps:
        return None
    pooling = read(f"{steps['Pooling']}/config.json") if "Pooling" in steps else {}
    ticked = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    mode = pooling.get("pooling_mode") or "+".join(m for m in ticked if m != "include_prompt")
    mode = str(mode).removesuffix("_tokens").removesuffix("_token")
    settings = read("sentence_bert_config.json")
    beyond = [f"a {step} step" for step in steps.keys() - {"Transformer", "Pooling", "Normalize"}]
    beyond += [f"pooling by '{mode}'"] * (mode not in _POOLINGS)
    beyond += ["lower-casing"] * bool(settings.get("do_lower_case"))
    beyond += ["a prompt"] * bool(
        read("config_sentence_transformers.json").get("default_prompt_name")
    )
    if beyond:
        warnings.warn(
            f"no task is recorded, because this model's embeddings need {' and '.join(beyond)}. "
            "Export a module that includes it, with --task embedding pooling=none",
            stacklevel=2,
        )
        return None
    task = {"answer": "embedding", "pooling": _POOLINGS[mode], "normalise": "Normalize" in steps}
    return task | {"max_tokens": settings.get("max_seq_length")}


def _reader(name: str) -> Callable[[str], Any]:
    """Of a model's JSON files. One that it lacks is empty."""
    from transformers.utils import cached_file

    def read(file: str) -> Any:
        try:
            return json.loads(Path(cached_file(name, file)).read_bytes())
        except (OSError, TypeError):
            return {}

    return read
