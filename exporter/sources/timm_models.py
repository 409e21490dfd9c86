"""`timm:NAME`: a model of timm, with the preparation that its data config states."""

from __future__ import annotations

import warnings
from typing import Any

import timm

from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel, noise
from wgtorch.tasks.labels import Labels


def load(name: str, *, pretrained: bool) -> LoadedModel:
    module = timm.create_model(name.removeprefix("timm/"), pretrained=pretrained)
    shape = timm.data.resolve_model_data_config(module)["input_size"]
    metadata = timm_metadata(module)
    checkpoint = Checkpoint("timm", name, "image", metadata)
    return LoadedModel(module, (noise(1, *shape),), metadata=metadata, checkpoint=checkpoint)


def timm_metadata(module: Any) -> dict[str, Any]:
    settings = timm.data.resolve_model_data_config(module)
    stretched = (settings["crop_mode"], settings["crop_pct"]) == ("squash", 1)
    if settings["crop_mode"] != "center" and not stretched:
        _warn_of_other_preparation(f"timm's crop mode {settings['crop_mode']!r}")
    metadata: dict[str, Any] = {
        "image": {
            "mean": list(settings["mean"]),
            "std": list(settings["std"]),
            "crop": None if stretched else settings["crop_pct"],
            "interpolation": settings["interpolation"],
        }
    }
    if labels := module.pretrained_cfg.get("label_names"):
        metadata["labels"] = list(labels)
    elif subset := timm.data.infer_imagenet_subset(module):
        classes = timm.data.ImageNetInfo(subset)
        metadata["labels"] = [classes.index_to_description(i) for i in range(classes.num_classes())]
    return metadata | (Labels(scores="softmax").as_metadata() if module.num_classes else {})


def _warn_of_other_preparation(what: str) -> None:
    warnings.warn(
        f"{what} prepares pictures in a way that a program cannot record, so answers for a "
        "picture will differ from the model's own. For the same answers, give it prepared arrays",
        stacklevel=3,
    )
