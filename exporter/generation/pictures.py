"""The picture that a vision encoder-decoder reads: its sides, and how it is prepared."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import transformers

from wgtorch.exporter.sources.hugging_face import pictures
from wgtorch.exporter.sources.hugging_face.checkpoints import stored
from wgtorch.exporter.sources.processors import follow, sharp_picture
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.caption import Caption
from wgtorch.tasks.inputs.images import prepare


class Framed(NamedTuple):
    example: torch.Tensor
    metadata: dict[str, Any]


def framed(model: Any, processor: Any, *, has_tokenizer: bool) -> Framed:
    """With no processor to follow, the program takes only arrays, and says why."""
    if processor is None and model.name_or_path:
        processor = stored(transformers.AutoImageProcessor, model.name_or_path)
    (example,) = pictures.examples(model).values()
    settings, sides = ImageSettings(refused="it was exported without its processor"), None
    if processor is not None:
        images = getattr(processor, "image_processor", processor)
        settings, sides, _ = follow(images, example.shape[1])
        if not (sides or settings.refused):
            problem = f"{type(images).__name__} gives pictures their own sides"
            settings = ImageSettings(refused=problem)
    (example,) = pictures.examples(model, sides).values()
    if settings.refused:
        return Framed(example, settings.as_metadata())
    pixels = prepare(sharp_picture(333, 250), example.shape, settings).pixels
    task = Caption().as_metadata() if has_tokenizer else {}
    return Framed(torch.tensor(pixels), settings.as_metadata() | task)
