"""Builds a checkpoint's model, and hands it to the file for the kind of input that it reads."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.shapes.defaults import token_limit
from wgtorch.exporter.sources.hugging_face import (
    audio,
    click_mask,
    pictures,
    text,
    voice,
    zero_shot,
)
from wgtorch.exporter.sources.hugging_face.adapters import is_adapter, load_adapter
from wgtorch.exporter.sources.hugging_face.checkpoints import described, head_of, stored_json
from wgtorch.exporter.sources.hugging_face.missing_weights import require_weights
from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.exporter.sources.weights import some_of
from wgtorch.extras import explain_missing
from wgtorch.program.messages import brief

_MODALITIES: dict[str, Any] = {
    "input_ids": text,
    "pixel_values": pictures,
    "input_values": audio,
    "input_features": audio,
}
"""By a model's main input. Each has `describe(module, name)` and `examples(module)`."""
_OF_SEVERAL_NETWORKS = (click_mask, voice, zero_shot)
"""Each has `suits(module)`, and a `describe(module, name)` that raises what it cannot follow."""
_DECODER_TOKENS = 32
_INPUTS = {
    "text": {"input_ids", "task_inputs"},
    "pictures": {"pixel_values", "pixel_values_videos", "flattened_patches"},
    "audio": {"input_values", "input_features"},
    "points or boxes": {"input_points", "input_boxes"},
}
"""The parameters of `forward` that show what a model reads."""
_SPEAKERS = {
    *modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES.values(),
}


def load(name: str, *, pretrained: bool) -> LoadedModel:
    """A folder of weights alone gets no task: nothing says how its inputs are made."""
    if index := stored_json(name, "model_index.json"):
        return _of_diffusers(name, index)
    if "_diffusers_version" in (config := stored_json(name, "config.json")):
        raise WgtorchError(
            f"hf:{name} is diffusers' {brief(config.get('_class_name'))}, which is one network. "
            "Name its whole pipeline, whose folder has model_index.json, or export it from Python"
        )
    if _is_of_sentence_transformers(name) and (model := _of_sentence_transformers(name)):
        return model
    missing: Collection[str] = ()
    if is_adapter(name):
        module, name = load_adapter(name)
    else:
        module, missing = _built(name, pretrained=pretrained)
    modality = _MODALITIES.get(module.main_input_name)
    cause = _why_not_one_program(module, transformers_inputs(module) or {})
    if modality is None or cause:
        require_weights(module, name, missing, None)
        return _as_networks(module, name, cause)
    require_weights(module, name, missing, transformers_inputs(module))
    loaded: LoadedModel = modality.describe(module, name)
    return replace(loaded, kwargs=_completed(module, loaded.kwargs))


def _built(name: str, *, pretrained: bool) -> tuple[Any, Collection[str]]:
    """The model, and the names of the weights that its checkpoint lacks."""
    config = transformers.AutoConfig.from_pretrained(name)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    stated = (config.architectures or ["AutoModel"])[0]
    if stated.endswith("VideoModel"):  # SAM 2 is published with the parts that track a video.
        stated = click_mask.CLASSES.get(config.model_type, stated)
    architecture = getattr(transformers, stated, transformers.AutoModel)
    if not pretrained:
        module = getattr(architecture, "from_config", architecture)(config)
        if module.can_generate():
            module.generation_config = _generation_config(name)
        return module.eval(), ()
    module, report = architecture.from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True
    )
    require(
        hasattr(transformers, stated) or not report["unexpected_keys"],
        f"hf:{name} is a {stated}, which transformers does not have, and "
        f"{type(module).__name__} would leave out {some_of(report['unexpected_keys'])}. "
        "Load it with its own code, and export that module",
    )
    return module, report["missing_keys"]


def _of_diffusers(name: str, index: Mapping[str, Any]) -> LoadedModel:
    try:
        from wgtorch.exporter.sources.hugging_face.diffusion import loading
    except ModuleNotFoundError as error:
        raise explain_missing(error) or error from None
    return loading.load(name, index)


def _is_of_sentence_transformers(name: str) -> bool:
    marks = {"sentence_transformers", "sbert_ce_default_activation_function"}
    return bool(stored_json(name, "modules.json") or marks & {*stored_json(name, "config.json")})


def _of_sentence_transformers(name: str) -> LoadedModel | None:
    try:
        from wgtorch.exporter.sources.hugging_face import sentence_models
    except ModuleNotFoundError as error:
        raise explain_missing(error) or error from None
    return sentence_models.load(name)


def _as_networks(module: Any, name: str, cause: str | None) -> LoadedModel:
    """Or, if nothing can follow it, with no examples and the cause of that."""
    loaded = LoadedModel(module, metadata=described(module, None))
    if source := next((each for each in _OF_SEVERAL_NETWORKS if each.suits(module)), None):
        try:
            again = partial(_as_networks, module, name, cause)
            loaded = replace(source.describe(module, name), described_again=again)
        except WgtorchError as error:
            cause = f"{cause or 'has several networks'}, and {error}"
    refusal = (
        f"{type(module).__name__} {cause}, so hf: cannot give its answer. To export one of its "
        "networks for arrays, give example inputs, and the method if it is not forward"
    )
    if module.can_generate() and type(module).__name__ not in _SPEAKERS:
        refusal += ". If it writes text, give --generate, or call export_generator"
    return replace(loaded, refusal=refusal if cause else None)


def _why_not_one_program(module: Any, examples: Mapping[str, Any]) -> str | None:
    """For a model whose answer takes more than one network on one kind of input."""
    parameters, kind = inspect.signature(module.forward).parameters, type(module).__name__
    reads = [what for what, names in _INPUTS.items() if parameters.keys() & names]
    required = [
        name
        for name, each in parameters.items()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    # A classifier of texts may be built on a model that could also take pictures.
    head = (head_of(module) or {}).get("answer")
    classifies = module.main_input_name == "input_ids" and head not in (None, "question")
    if kind in _SPEAKERS:
        return "makes sound, whose length depends on the text"
    if len(reads) > 1 and not classifies:
        return f"reads {' and '.join(reads)} together"
    if examples and (lacking := [name for name in required if name not in examples]):
        return f"also needs {' and '.join(lacking)}"
    return None


def transformers_inputs(module: Any) -> dict[str, torch.Tensor] | None:
    """Example inputs from the configuration alone."""
    modality = _MODALITIES.get(module.main_input_name)
    return _completed(module, modality.examples(module) if modality else None)


def _completed(module: Any, inputs: Mapping[str, Any] | None) -> dict[str, torch.Tensor] | None:
    if inputs is None:
        return None
    parameters, inputs = inspect.signature(module.forward).parameters, dict(inputs)
    if "decoder_input_ids" in parameters and not head_of(module):  # A classifier makes its own.
        inputs["decoder_input_ids"] = text.tokens(module, min(_DECODER_TOKENS, token_limit(module)))
    return {name: tensor for name, tensor in inputs.items() if name in parameters}


def _generation_config(name: str) -> Any:
    read = transformers.GenerationConfig.from_pretrained
    try:
        return read(name)
    except OSError:  # Older checkpoints keep these settings with the model's.
        return read(name, config_file_name="config.json", _from_model_config=True)
