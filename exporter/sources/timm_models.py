"""`timm:NAME`: a model of timm, with the preparation that its data config states."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import timm

from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel, noise
from wgtorch.program.metadata import INTERPOLATIONS, ImageSettings
from wgtorch.tasks.features import Features
from wgtorch.tasks.labels import Labels


def load(name: str, *, pretrained: bool) -> LoadedModel:
    module = timm.create_model(name.removeprefix("timm/"), pretrained=pretrained)
    shape = timm.data.resolve_model_data_config(module)["input_size"]
    metadata = timm_metadata(module)
    checkpoint = Checkpoint("timm", name, "image", metadata)
    return LoadedModel(module, (noise(1, *shape),), metadata=metadata, checkpoint=checkpoint)


def timm_metadata(module: Any) -> dict[str, Any]:
    metadata = image_settings(timm.data.resolve_model_data_config(module)).as_metadata()
    if labels := module.pretrained_cfg.get("label_names"):
        metadata["labels"] = list(labels)
    elif subset := timm.data.infer_imagenet_subset(module):
        classes = timm.data.ImageNetInfo(subset)
        metadata["labels"] = [classes.index_to_description(i) for i in range(classes.num_classes())]
    return metadata | (Labels(scores="softmax") if module.num_classes else Features()).as_metadata()


def image_settings(config: Mapping[str, Any]) -> ImageSettings:
    """What `timm.data.create_transform` does for a data config."""
    mean, std, crop = list(config["mean"]), list(config["std"]), config["crop_pct"]
    if config["interpolation"] not in INTERPOLATIONS:
        return ImageSettings(refused=f"timm resizes them by {config['interpolation']!r}")
    settings = ImageSettings(mean, std, crop, config["interpolation"])
    height, width = (math.floor(side / crop) for side in config["input_size"][1:])
    if config["crop_mode"] == "squash":
        return replace(settings, crop=None) if crop == 1 else replace(settings, fit="stretch")
    if config["crop_mode"] == "border":
        fill = [round(255 * each) / 255 for each in mean]
        return replace(settings, fit="contain", rounding="even", fill=fill)
    if height != width:
        return replace(settings, fit="cover", rounding="even")
    return replace(settings, fit="cover") if crop > 1 else settings
