"""Models that read pictures: their processor's settings, task and example inputs."""

from __future__ import annotations

import types
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers

from wgtorch.errors import WgtorchError, refusing, require
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.sources.hugging_face.checkpoints import described, head_of, stored
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel, noise
from wgtorch.exporter.sources.processors import follow
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.looking import MASK

_SHORTEST = 64
"""Below this a backbone's last features are one pixel, which is traced differently."""


def describe(module: Any, name: str) -> LoadedModel:
    metadata, inputs, axes = described(module, None), examples(module), None
    if processor := stored(transformers.AutoImageProcessor, name):
        task, channels = head_of(module), inputs["pixel_values"].shape[1]
        tiled = task is not None and task["answer"] == "picture"
        settings, sides, masked = follow(processor, channels, resizing=not tiled)
        inputs = examples(module, sides or usual_sides(module, settings))
        if masked:
            inputs[MASK] = torch.ones_like(inputs["pixel_values"][:, 0], dtype=torch.int64)
        if not settings.refused:
            metadata = described(module, _completed(task, module, processor, inputs))
        metadata |= settings.as_metadata()
        axes = partial(_axes, settings=settings) if settings.longest else None
    elif _has_processor(name):
        metadata |= ImageSettings(refused="transformers cannot load its processor").as_metadata()
    if reason := ImageSettings.from_metadata(metadata).refused:
        problem = f"no task is recorded, and pictures are refused, because {reason}"
        warnings.warn(f"{problem}. Give the program prepared arrays", stacklevel=3)
    if not processor:  # Its library has no answer for a picture either.
        absent = ImageSettings(refused="its checkpoint has no image processor")
        return LoadedModel(module, None, inputs, absent.as_metadata() | metadata)
    checkpoint = Checkpoint("transformers", name, "image", metadata)
    return LoadedModel(module, None, inputs, metadata, None, axes, checkpoint)


def framing(name: str) -> tuple[ImageSettings, dict[str, torch.Tensor]]:
    """For a network among several, which takes every picture at one size: with an example."""
    processor = stored(transformers.AutoImageProcessor, name)
    require(processor, "it has no image processor that transformers can load")
    settings, sides, masked = follow(processor)
    require(not settings.refused, str(settings.refused))
    require(sides and not masked, f"{type(processor).__name__} gives pictures their own sides")
    return settings, {"pixel_values": noise(1, 3, *sides or ())}


def _has_processor(name: str) -> bool:
    try:
        return bool(transformers.utils.cached_file(name, "preprocessor_config.json"))
    except OSError:
        return False


def examples(module: Any, sides: Sequence[int] | None = None) -> dict[str, torch.Tensor]:
    sides = sides or usual_sides(module, ImageSettings())
    return {"pixel_values": noise(1, getattr(_config(module), "num_channels", 3), *sides)}


def _config(module: Any) -> Any:
    """Of the network that reads the picture."""
    encoder = getattr(module.config, "encoder", None)
    return encoder if isinstance(encoder, transformers.PreTrainedConfig) else module.config


def usual_sides(module: Any, settings: ImageSettings) -> list[int]:
    """The example's height and width, where the processor does not give every picture the same."""
    size = getattr(_config(module), "image_size", None) or 224
    sides = [size, size] if isinstance(size, int) else list(size)
    if not settings.longest:
        return sides
    allowed = _lengths(settings)
    return [min(allowed, key=lambda length: abs(length - side)) for side in sides]


def _lengths(settings: ImageSettings) -> range:
    assert settings.longest is not None
    step = 1 if settings.edges else max(settings.multiple, settings.pad)
    shortest = min(_SHORTEST, settings.longest // 4)
    return range(max(-(-shortest // step), 1) * step, settings.longest + 1, step)


def _axes(module: Any, inputs: Mapping[str, torch.Tensor], settings: ImageSettings) -> Declared:
    """For a processor that keeps a picture's proportions. Rows and columns count its multiples."""
    lengths = _lengths(settings)
    step = lengths.step
    names = ("height", "width") if step == 1 else ("rows", "columns")
    bounds = lengths[0] // step, lengths[-1] // step
    axes = [Axis(name, *bounds, scale=step, fitted=True, optional=True) for name in names]
    return Declared(
        {
            (name, inputs[name].dim() - 2 + n): axis
            for name in inputs.keys() & {"pixel_values", MASK}
            for n, axis in enumerate(axes)
        }
    )


def _completed(
    task: dict[str, Any] | None, module: Any, processor: Any, inputs: Mapping[str, torch.Tensor]
) -> dict[str, Any] | None:
    """With the settings that come from the processor."""
    match task:
        case {"answer": "boxes"} if hasattr(processor, "post_process_object_detection"):
            return {"answer": "boxes", "layout": "queries"} | _box_settings(
                processor, module.config
            )
        case {"answer": "picture"} if getattr(processor, "do_pad", False):
            return {"answer": "picture", "window": getattr(processor, "size_divisor", 0)}
        case None if type(module).__name__.endswith("Model") and _pools(module, inputs):
            return {"answer": "features", "pooled": 1}
    return task


def _pools(module: Any, inputs: Mapping[str, torch.Tensor]) -> bool:
    try:
        with refusing(str), torch.no_grad():
            outputs = module.eval()(**inputs)
    except WgtorchError:  # It needs more than a picture.
        return False
    return isinstance(outputs, Mapping) and list(outputs)[1:2] == ["pooler_output"]


def _box_settings(processor: Any, config: Any) -> dict[str, Any]:
    """No configuration states these. But equal logits come out as a half only under a sigmoid."""
    count = getattr(config, "num_queries", None) or getattr(config, "num_detection_tokens", 300)
    logits, boxes = torch.zeros(1, count, max(config.num_labels, 3)), torch.ones(1, count, 4)
    blank = types.SimpleNamespace(logits=logits, pred_boxes=boxes)
    try:
        with refusing(str):
            (found,) = processor.post_process_object_detection(blank, 0, target_sizes=[(1, 1)])
    except WgtorchError:  # It reads other outputs, as the check of answers will say.
        return {}
    scores = "sigmoid" if found["scores"][0] == 0.5 else "softmax"
    return {"scores": scores, "most": len(found["scores"])}
