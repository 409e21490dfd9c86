"""Embedders and cross-encoders of sentence-transformers, as that library itself loads them."""

from __future__ import annotations

import copy
import inspect
import warnings
from dataclasses import replace
from typing import Any

import sentence_transformers
import torch
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from sentence_transformers.util import import_from_string

from wgtorch.errors import require
from wgtorch.exporter.sources.hugging_face import text
from wgtorch.exporter.sources.hugging_face.checkpoints import stored_json
from wgtorch.exporter.sources.hugging_face.missing_weights import require_weights
from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.tasks.entailment import entailment_class
from wgtorch.tasks.text_task import POOLING_MASK

_FLOAT32 = {"model_kwargs": {"dtype": torch.float32}}
_SCORES = {torch.nn.Identity: "none", torch.nn.Sigmoid: "sigmoid"}


class Embedder(torch.nn.Module):
    """The network and every step after it, so that the program's output is the final vector."""

    main_input_name = "input_ids"

    def __init__(self, library: Any) -> None:
        super().__init__()
        first, *steps = library
        self.model, self.config, self.width = first.model, first.model.config, library.truncate_dim
        self.steps = torch.nn.ModuleList(map(_PastPrompt.of, steps))

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        pooling_mask: Any = None,
        **others: Any,
    ) -> dict[str, torch.Tensor]:
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        output = self.model(input_ids=input_ids, **masks, **types, **others)
        features = {"input_ids": input_ids, "token_embeddings": output[0], **masks}
        features["all_layer_embeddings"] = output.get("hidden_states")
        features[POOLING_MASK] = pooling_mask
        for step in self.steps:
            features = step(features)
        return {"sentence_embedding": features["sentence_embedding"][:, : self.width]}


class _PastPrompt(Pooling):  # type: ignore[misc]
    """The library takes the prompt's length as a Python number, which a program would fix."""

    @classmethod
    def of(cls, step: Any) -> Any:
        if _skips_prompt(step):
            step = copy.copy(step)
            step.__class__ = cls
        return step

    def forward(self, features: dict[str, Any], **unused: Any) -> dict[str, Any]:
        masks: Any = [] if features[POOLING_MASK] is None else [features[POOLING_MASK]]
        states, mask = features["token_embeddings"], features["attention_mask"]
        pooled = self._forward_padded(states, mask, features, prompt_length=masks)
        return features | {"sentence_embedding": torch.cat(pooled, -1)}

    @staticmethod
    def _exclude_prompt_from_mask(attention_mask: Any, masks: Any) -> Any:
        return masks[0]


def load(name: str) -> LoadedModel | None:
    """None for a kind of model whose network alone can be exported, with no task."""
    settings = stored_json(name, "config_sentence_transformers.json")
    steps = stored_json(name, "modules.json")
    kind = settings.get("model_type", "SentenceTransformer" if steps else "CrossEncoder")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        warnings.warn(f"no task is recorded, because wgtorch has none for a {kind}", stacklevel=2)
        return None
    library = _opened(kind, name, steps, settings)
    first = library[0]
    require(
        isinstance(first, Transformer) and first.model.main_input_name == "input_ids",
        f"hf:{name} begins with a {type(first).__name__} step. Of sentence-transformers' models, "
        "those that begin with a transformer of text can be exported",
    )
    network = first.model
    _, report = type(network).from_pretrained(
        name,
        subfolder=steps[0]["path"] if steps else "",
        config=network.config,
        output_loading_info=True,
    )
    require_weights(network, name, report["missing_keys"], text.examples(network))
    limit = first.processing_kwargs.get("text", {}).get("max_length") or library.max_seq_length
    task = {"prompt": library.prompts.get(library.default_prompt_name) or ""}
    if limit < text.NO_LIMIT:
        task |= {"max_tokens": limit, "truncate": first.tokenizer.truncation_side}
    model = (_cross_encoder if kind == "CrossEncoder" else _embedder)(library, name, task)
    assert model.checkpoint is not None
    checkpoint = replace(model.checkpoint, library="sentence-transformers", original=library)
    return replace(model, checkpoint=checkpoint)


def _opened(kind: str, name: str, steps: list[dict[str, Any]], settings: dict[str, Any]) -> Any:
    build = getattr(sentence_transformers, kind)
    if all("name" in step for step in steps):
        return build(name, device="cpu", **_FLOAT32).eval()
    # The library opens a folder only if its steps are named, though it has no use for the names.
    foreign = [s["type"] for s in steps if not s["type"].startswith("sentence_transformers.")]
    require(not foreign, f"hf:{name} has steps of its own code: {', '.join(foreign)}")
    kinds: list[Any] = [import_from_string(step["type"]) for step in steps]
    modules = [
        each.load(name, subfolder=step["path"], **_FLOAT32)
        for each, step in zip(kinds, steps, strict=True)
    ]
    known = settings.keys() & {"prompts", "default_prompt_name", "truncate_dim"}
    return build(modules=modules, device="cpu", **{key: settings[key] for key in known}).eval()


def _embedder(library: Any, name: str, task: dict[str, Any]) -> LoadedModel:
    first, *steps = library
    task |= {"answer": "embedding", "pooling": "none"}
    # The program normalises. This is for a user who chooses another pooling, outside it.
    task["normalise"] = isinstance(library[-1], Normalize) and not library.truncate_dim
    task["prompts"] = {key: prompt or "" for key, prompt in library.prompts.items()}
    model = text.with_tokenizer(first.model, name, first.tokenizer, task)
    inputs = dict(model.kwargs or {})
    if any(map(_skips_prompt, steps)):
        inputs[POOLING_MASK] = inputs["attention_mask"].clone()
    return replace(model, module=Embedder(library).eval(), unpooled=first.model, kwargs=inputs)


def _cross_encoder(library: Any, name: str, task: dict[str, Any]) -> LoadedModel:
    first, *steps = library
    scores = _SCORES.get(type(library.activation_fn))
    beyond = [type(each).__name__ for each in (*steps, *[library.activation_fn] * (not scores))]
    if beyond:
        problem = f"no task is recorded, because this cross-encoder ends in {' and '.join(beyond)}"
        warnings.warn(problem, stacklevel=2)
    task |= {"answer": "labels", "scores": scores, "reranker": True}
    infers = entailment_class([*first.model.config.id2label.values()]) is not None
    if infers and task.get("truncate") == "right":
        task["cut_premise"] = task["max_tokens"]
    model = text.with_tokenizer(first.model, name, first.tokenizer, None if beyond else task)
    taken = inspect.signature(first.model.forward).parameters
    return replace(model, kwargs={k: v for k, v in (model.kwargs or {}).items() if k in taken})


def _skips_prompt(step: Any) -> bool:
    return isinstance(step, Pooling) and not step.include_prompt
