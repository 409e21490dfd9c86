"""CLIP, SigLIP and their kin: a tower for pictures and one for texts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tokenizers
import torch
import transformers
from tokenizers import Regex, normalizers
from transformers.models.auto import modeling_auto

from wgtorch.errors import require
from wgtorch.exporter.shapes.declaring import Declared
from wgtorch.exporter.shapes.defaults import token_limit, transformers_axes
from wgtorch.exporter.sources.hugging_face import pictures, text
from wgtorch.exporter.sources.hugging_face.checkpoints import stored
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel
from wgtorch.tasks.zero_shot import ZeroShot

_SIGLIP_TOKENS = 64
"""SigLIP reads its last token, so every text is padded to the length that it was trained on."""


class _Vision(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"image_embeds": _unit(self.model.get_image_features(pixel_values=pixel_values))}


class _Text(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        features = self.model.get_text_features(input_ids=input_ids, attention_mask=attention_mask)
        return {"text_embeds": _unit(features)}


def _unit(features: Any) -> torch.Tensor:
    return torch.nn.functional.normalize(getattr(features, "pooler_output", features), dim=-1)


def suits(module: Any) -> bool:
    classes = modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES.values()
    towers = all(hasattr(module, f"get_{kind}_features") for kind in ("image", "text"))
    return towers and type(module).__name__ in classes


def describe(module: Any, name: str) -> LoadedModel:
    tokenizer = stored(transformers.AutoTokenizer, name)
    settings = text.tokenizer_settings(tokenizer) or _sentencepiece_settings(tokenizer)
    require(settings, "it has no tokenizer that is built on the tokenizers library")
    image, pixels = pictures.framing(name)
    siglip = "siglip" in module.config.model_type  # As transformers' pipeline tells.
    tokens = {k: v for k, v in text.examples(module).items() if k in tokenizer.model_input_names}
    if siglip:
        length = min(_SIGLIP_TOKENS, token_limit(module))
        tokens = {key: each[:, :length] for key, each in tokens.items()}
        settings |= {"scores": "sigmoid", "max_tokens": length}
        settings |= {"truncate": tokenizer.truncation_side, "padding": tokenizer.padding_side}
    else:
        settings["padding"] = "right"

    def axes(_: Any, inputs: Mapping[str, torch.Tensor]) -> Declared:
        every = transformers_axes(module, inputs).items()
        return Declared({at: axis for at, axis in every if not siglip or axis.name == "batch"})

    metadata = ZeroShot(**settings, **_logits(module)).as_metadata() | image.as_metadata()
    networks = {
        "vision": LoadedModel(_Vision(module).eval(), kwargs=pixels),
        "text": LoadedModel(_Text(module).eval(), kwargs=tokens, default_axes=axes),
    }
    checkpoint = Checkpoint("transformers", name, "image", metadata, tokenizer)
    return LoadedModel(module, metadata=metadata, checkpoint=checkpoint, networks=networks)


def _logits(module: Any) -> dict[str, Any]:
    if hasattr(module, "logit_scale"):
        bias = getattr(module, "logit_bias", torch.zeros(()))
        return {"scale": module.logit_scale.exp().item(), "bias": bias.item()}
    require(hasattr(module, "temperature"), "it does not say how a cosine becomes a logit")
    return {"scale": 1 / torch.as_tensor(module.temperature).item()}


def _sentencepiece_settings(tokenizer: Any) -> dict[str, Any]:
    """The first SigLIP's tokenizer is Python round SentencePiece. This has the same steps."""
    if type(tokenizer).__name__ != "SiglipTokenizer":
        return {}
    from transformers.convert_slow_tokenizer import import_protobuf

    proto = import_protobuf().ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    require(proto.trainer_spec.model_type == 1, "its SentencePiece model is not a unigram")
    pieces = [(each.piece, each.score) for each in proto.pieces]
    spec, table = proto.trainer_spec, proto.normalizer_spec.precompiled_charsmap
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram(pieces, spec.unk_id, spec.byte_fallback)
    )
    # Python gives a sigma that ends a word its own form.
    lower = [normalizers.Replace(Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς"), normalizers.Lowercase()]
    backend.normalizer = normalizers.Sequence(
        [
            *(lower if tokenizer.do_lower_case else []),
            normalizers.Replace(Regex(r"[!-/:-@\[-`{-~]"), ""),
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Replace(Regex(r"[\s▁]+"), " "),
            normalizers.Strip(),
        ]
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.add_special_tokens(list(tokenizer.added_tokens_decoder.values()))
    end = tokenizer.eos_token
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        ["$A", end], ["$A", end, "$B", end], [(end, tokenizer.eos_token_id)]
    )
    return {"tokenizer": backend.to_str(), "pad_token": tokenizer.pad_token_id}
