"""Builds a checkpoint's model, and hands it to the file for the kind of input that it reads."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers

from wgtorch.exporter.shapes.defaults import token_limit
from wgtorch.exporter.sources.hugging_face import audio, pictures, text
from wgtorch.exporter.sources.hugging_face.checkpoints import described
from wgtorch.exporter.sources.loaded_model import LoadedModel

_MODALITIES: dict[str, Any] = {
    "input_ids": text,
    "pixel_values": pictures,
    "input_values": audio,
    "input_features": audio,
}
"""By a model's main input. Each has `describe(module, name)` and `examples(module)`."""
_DECODER_TOKENS = 32


def load(name: str, *, pretrained: bool) -> LoadedModel:
    """A folder of weights alone gets no task: nothing says how its inputs are made."""
    config = transformers.AutoConfig.from_pretrained(name)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    architecture = getattr(transformers, (config.architectures or [""])[0] or "AutoModel", None)
    architecture = architecture or transformers.AutoModel
    if pretrained:
        module = architecture.from_pretrained(name, config=config, dtype=torch.float32)
    else:
        module = getattr(architecture, "from_config", architecture)(config)
        if module.can_generate():
            module.generation_config = _generation_config(name)
    if (modality := _MODALITIES.get(module.main_input_name)) is None:
        return LoadedModel(module, metadata=described(module, None))
    model: LoadedModel = modality.describe(module, name)
    return replace(model, kwargs=_completed(module, model.kwargs))


def transformers_inputs(module: Any) -> dict[str, torch.Tensor] | None:
    """Example inputs from the configuration alone."""
    modality = _MODALITIES.get(module.main_input_name)
    return _completed(module, modality.examples(module) if modality else None)


def _completed(module: Any, inputs: Mapping[str, Any] | None) -> dict[str, torch.Tensor] | None:
    if inputs is None:
        return None
    parameters, inputs = inspect.signature(module.forward).parameters, dict(inputs)
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = text.tokens(module, min(_DECODER_TOKENS, token_limit(module)))
    return {name: tensor for name, tensor in inputs.items() if name in parameters}


def _generation_config(name: str) -> Any:
    read = transformers.GenerationConfig.from_pretrained
    try:
        return read(name)
    except OSError:  # Older checkpoints keep these settings with the model's.
        return read(name, config_file_name="config.json", _from_model_config=True)
