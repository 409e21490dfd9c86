"""Every head on pictures in transformers that has a task, with its own processor, against both.

python -m scripts.sweeps.picture_heads [CLASS...]
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from scripts.sweeps import answers, family_models
from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.exporter.sources.processors import sharp_picture

_TABLES = ("IMAGE_CLASSIFICATION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION", "OBJECT_DETECTION")
_SIDE = 128
_MOST_PARAMETERS = 5e7
_BORROWED = {"dinov2_with_registers": "dinov2", "dab-detr": "conditional_detr"}
_BORROWED |= dict.fromkeys(("hgnet_v2", "d_fine", "rt_detr_v2"), "rt_detr")
"""Families with no processor of their own, and whose they are published with."""

_NOT_BUILT = """
    DinatForImageClassification Dinov2ForImageClassification
    Dinov2WithRegistersForImageClassification EfficientNetForImageClassification
    HieraForImageClassification ImageGPTForImageClassification
    PerceiverForImageClassificationLearned PerceiverForImageClassificationFourier
    PerceiverForImageClassificationConvProcessing ShieldGemma2ForImageClassification
    TimmWrapperForImageClassification BeitForSemanticSegmentation Sapiens2ForSemanticSegmentation
    Tipsv2DptForSemanticSegmentation CHMv2ForDepthEstimation DepthProForDepthEstimation
    Tipsv2DptForDepthEstimation ZoeDepthForDepthEstimation LwDetrForObjectDetection
    PPDocLayoutV2ForObjectDetection PPOCRV5ServerDetForObjectDetection
    PPOCRV6MediumDetForObjectDetection PPOCRV6SmallDetForObjectDetection RfDetrForObjectDetection
"""
"""These need other libraries or sizes than the sweep gives."""
_REFUSED = """
    DonutSwinForImageClassification PPLCNetForImageClassification Siglip2ForImageClassification
    DabDetrForObjectDetection PPDocLayoutV4ForObjectDetection PPOCRV5MobileDetForObjectDetection
"""
EXPECTED = dict.fromkeys(_NOT_BUILT.split(), "not built")
EXPECTED |= dict.fromkeys(_REFUSED.split(), "refused")


def processor_for(family: str, side: int) -> Any:
    """At its defaults, but for pictures of this side."""
    names = IMAGE_PROCESSOR_MAPPING_NAMES[_BORROWED.get(family, family)]
    kind = getattr(transformers, names.get("torchvision") or names["pil"])
    usual, sizes = kind(), {}
    for setting in ("size", "crop_size"):
        if size := getattr(usual, setting, None):
            named = (name for name, length in dict(size).items() if length)
            sizes[setting] = {name: side * (2 if "longest" in name else 1) for name in named}
    return kind(**sizes)


def configs(family: str) -> Iterator[tuple[Any, int]]:
    """Each with its pictures' side: shrunk, then narrowed with all its stages, then as it is."""
    usual = partial(transformers.AutoConfig.for_model, family)
    yield next(family_models.tiny_configs(family)), _SIDE
    if hasattr(usual(), "intermediate_size"):
        yield usual(hidden_size=48, intermediate_size=48, num_attention_heads=2), 224
    yield usual(), 224


def saved(kind: Any, family: str, folder: Path) -> str:
    for config, side in configs(family):
        processor, config.num_labels = processor_for(family, side), 4
        for each in (config, *(getattr(config, part, None) for part in config.sub_configs)):
            if size := getattr(each, "image_size", None):
                each.image_size = side if isinstance(size, int) else [side, side]
        try:
            config.save_pretrained(folder)
            with torch.device("meta"):
                if kind(type(config).from_pretrained(folder)).num_parameters() > _MOST_PARAMETERS:
                    raise ValueError("it is too large")
            model = kind(config).eval()
            with torch.no_grad():
                model(**processor(sharp_picture(side, side), return_tensors="pt"))
        except Exception as error:
            failure = error
            continue
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        return f"hf:{folder}"
    raise failure


def unseen(reference: Reference) -> Iterator[Sample]:
    for width, height in ((320, 180), (151, 203)):
        yield Sample(f"a picture of {width} x {height}", sharp_picture(width, height))


def cases() -> dict[str, answers.Case]:
    found: dict[str, answers.Case] = {}
    for table in _TABLES:
        for family, names in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
            for name in [names] if isinstance(names, str) else names:
                found[name] = partial(saved, getattr(transformers, name), family)
    return found


if __name__ == "__main__":
    sys.exit(answers.main(cases(), unseen, EXPECTED))
