"""Models that read text: their tokenizer, task and example inputs."""

from __future__ import annotations

import contextlib
import inspect
import json
import warnings
from typing import Any

import torch
import transformers

from wgtorch.exporter.shapes.defaults import token_limit, transformers_axes
from wgtorch.exporter.sources.hugging_face.checkpoints import described, head_of, stored
from wgtorch.exporter.sources.hugging_face.end_tokens import traceable
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel
from wgtorch.tasks.entailment import entailment_class
from wgtorch.tasks.question import Question

_TOKENS = 128
NO_LIMIT = 2**20
"""A tokenizer that has none states one above this."""


def describe(module: Any, name: str) -> LoadedModel:
    task, tokenizer = head_of(module), None
    # Some tokenizers need a further library, which a model with no task can do without.
    with contextlib.suppress(*[] if task else [ImportError]):
        tokenizer = stored(transformers.AutoTokenizer, name)
    if task and task["answer"] == "spans":
        task |= {"words": "transformers", "unknown_token": getattr(tokenizer, "unk_token_id", None)}
        if (limit := getattr(tokenizer, "model_max_length", NO_LIMIT)) < NO_LIMIT:
            task["max_tokens"] = limit  # transformers would leave the rest of a text unread.
    elif task and task["answer"] == "labels":
        # One score with no name and no stated problem is how rerankers are published.
        ranks = [*module.config.id2label.values()] == ["LABEL_0"] and not module.config.problem_type
        task |= {"reranker": ranks}
        limit = getattr(tokenizer, "model_max_length", NO_LIMIT)
        infers = entailment_class([*module.config.id2label.values()]) is not None
        if infers and limit < NO_LIMIT and getattr(tokenizer, "truncation_side", "") == "right":
            task["cut_premise"] = limit
    elif task and task["answer"] == "question" and tokenizer_settings(tokenizer):
        task |= _windows(module, tokenizer)
    return with_tokenizer(module, name, tokenizer, task)


def _windows(module: Any, tokenizer: Any) -> dict[str, Any]:
    """SQuAD's usual ones, as far as they fit the model."""
    window = min(Question.window, tokenizer.model_max_length, token_limit(module))
    words = {*tokenizer.backend_tokenizer.encode("a b", add_special_tokens=False).word_ids}
    return {
        "window": window,
        "whole_words": len(words) > 1,  # To some tokenizers, a whole text is one word.
        "null_token": tokenizer.cls_token_id,
    }


def with_tokenizer(
    module: Any, name: str, tokenizer: Any, task: dict[str, Any] | None
) -> LoadedModel:
    settings, inputs = tokenizer_settings(tokenizer), examples(module)
    if task and tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        kind = type(tokenizer).__name__
        problem = f"no task is recorded, because {kind} is not built on the tokenizers library"
        warnings.warn(f"{problem}. Give the program arrays that it has made", stacklevel=2)
    # A head that reads the last token finds it by the model's own padding.
    padding = getattr(module.config.get_text_config(), "pad_token_id", None)
    if settings and isinstance(padding, int) and padding >= 0:
        settings["pad_token"] = padding
    single = task is not None and task["answer"] not in ("labels", "question")
    if settings and _needs_types(module, tokenizer, single=single):
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    elif settings and task and task["answer"] == "labels":
        settings["pairs"] = True
    metadata = described(module, settings | task if settings and task else None)
    checkpoint = Checkpoint("transformers", name, "text", metadata, tokenizer, module)
    return LoadedModel(
        traceable(module), None, inputs, metadata, None, transformers_axes, checkpoint
    )


def _needs_types(module: Any, tokenizer: Any, *, single: bool) -> bool:
    """If its tokenizer gives token_type_ids, unless it reads `single` texts as well without."""
    taken = inspect.signature(module.forward).parameters
    if "token_type_ids" not in taken.keys() & tokenizer.model_input_names:
        return False
    if not single:
        return True
    given = dict(tokenizer("Is this a text?", return_tensors="pt"))
    without = {name: tensor for name, tensor in given.items() if name != "token_type_ids"}
    with torch.no_grad():
        return not torch.equal(module.eval()(**given)[0], module(**without)[0])


def examples(module: Any) -> dict[str, torch.Tensor]:
    count = min(_TOKENS, token_limit(module))
    ids, end = tokens(module, count), getattr(module.config, "eos_token_id", None)
    if (
        getattr(module.config, "is_encoder_decoder", False)
        and head_of(module)
        and isinstance(end, int)
    ):
        ids[0, -1] = end  # Such a classifier reads the text's end token.
    return {"input_ids": ids, "attention_mask": torch.ones(1, count).long()}


def tokens(module: Any, count: int) -> torch.Tensor:
    vocabulary = getattr(module.config.get_text_config(), "vocab_size", 256)  # Or letters.
    return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0))


def text_settings(name: str) -> dict[str, Any]:
    return tokenizer_settings(stored(transformers.AutoTokenizer, name))


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """Empty unless the tokenizer is built on the tokenizers library."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Where it finds no vocabulary, transformers makes a tokenizer of the special tokens alone.
    if backend is None or backend.get_vocab_size() <= len(tokenizer.all_special_ids) + 1:
        return {}
    definition = backend.to_str()
    if tokenizer.split_special_tokens:  # No tokenizer.json says so, but it can leave them out.
        document = json.loads(definition)
        document["added_tokens"] = [t for t in document["added_tokens"] if not t["special"]]
        definition = json.dumps(document, ensure_ascii=False)
    return {"tokenizer": definition, "pad_token": tokenizer.pad_token_id or 0}
