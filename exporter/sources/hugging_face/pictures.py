"""Models that read pictures: their processor's settings, task and example inputs."""

from __future__ import annotations

import types
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from wgtorch.exporter.shapes.defaults import picture_axes
from wgtorch.exporter.sources.hugging_face.checkpoints import described, head_of, stored
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel, noise
from wgtorch.tasks.inputs.images import load_image

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""By Pillow's numbers."""


def describe(module: Any, name: str) -> LoadedModel:
    is_colour = getattr(module.config, "num_channels", 3) == 3
    metadata, task = described(module, None), head_of(module)
    if processor := stored(transformers.AutoImageProcessor, name):
        answer = task["answer"] if task else None
        if task and answer == "boxes":
            task |= {"layout": "queries", "scores": _box_scores(processor)}
        metadata = described(module, task) | _image_settings(processor, answer)
        if answer not in (None, "picture") and is_colour:
            metadata |= _tried_against(processor, metadata.get("image", {}))
    edges = metadata.get("image", {}).get("edges")
    axes = partial(picture_axes, longest=edges[1]) if edges else None
    inputs = examples(module, picture_sides(name) if is_colour else None)
    checkpoint = Checkpoint("transformers", name, "image", metadata)
    return LoadedModel(module, None, inputs, metadata, None, axes, checkpoint)


def examples(module: Any, sides: Sequence[int] | None = None) -> dict[str, torch.Tensor]:
    size = getattr(module.config, "image_size", 224)
    sides = sides or ((size, size) if isinstance(size, int) else size)
    return {"pixel_values": noise(1, getattr(module.config, "num_channels", 3), *sides)}


def picture_sides(name: str) -> tuple[int, ...] | None:
    """The height and width to which the model's processor brings every picture, if it does."""
    processor = stored(transformers.AutoImageProcessor, name)
    pictures = (Image.new("RGB", sides) for sides in ((90, 60), (60, 90)) if processor)
    found = {np.shape(processor(picture)["pixel_values"][0])[-2:] for picture in pictures}
    return found.pop() if len(found) == 1 else None


def _image_settings(processor: Any, answer: str | None) -> dict[str, Any]:
    if not getattr(processor, "do_normalize", False):
        return {}
    crop, size = getattr(processor, "crop_pct", None), processor.size or {}
    if getattr(processor, "do_center_crop", False) and size.get("shortest_edge"):
        crop = processor.crop_size["height"] / size["shortest_edge"]
    number = processor.resample if isinstance(processor.resample, int) else 2
    mean, std = list(processor.image_mean), list(processor.image_std)
    image = {"mean": mean, "std": std, "crop": crop, "interpolation": _FILTERS[number]}
    if answer == "boxes" and size.get("shortest_edge") and size.get("longest_edge"):
        image["edges"] = [size["shortest_edge"], size["longest_edge"]]
    return {"image": image}


def _tried_against(processor: Any, image: dict[str, Any]) -> dict[str, Any]:
    """A processor's attributes do not say all that it does, so it prepares one smooth picture."""
    down, across = np.meshgrid(np.linspace(0, 1, 60), np.linspace(0, 1, 90), indexing="ij")
    picture = Image.fromarray((255 * np.stack([across, down, across * down], -1)).astype(np.uint8))
    expected = np.asarray(processor(picture)["pixel_values"][0])
    for settings in (image, image | {"crop": None}):
        ours = load_image(picture, expected.shape, {"image": settings})
        if np.abs(ours - expected).max() <= 0.015 * np.ptp(expected):
            return {"image": settings} if image else {}
    _warn_of_other_preparation(type(processor).__name__)
    return {}


def _warn_of_other_preparation(what: str) -> None:
    warnings.warn(
        f"{what} prepares pictures in a way that a program cannot record, so answers for a "
        "picture will differ from the model's own. For the same answers, give it prepared arrays",
        stacklevel=3,
    )


def _box_scores(processor: Any) -> str:
    """No configuration states it. But equal logits come out as a half only under a sigmoid."""
    blank = types.SimpleNamespace(logits=torch.zeros(1, 300, 4), pred_boxes=torch.ones(1, 300, 4))
    (found,) = processor.post_process_object_detection(blank, threshold=0, target_sizes=[(1, 1)])
    return "sigmoid" if found["scores"][0] == 0.5 else "softmax"
