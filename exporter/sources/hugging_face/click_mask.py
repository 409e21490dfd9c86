"""SAM and its successors: an encoder that runs once for a picture, and a decoder for each click."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from wgtorch.errors import require
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.sources.hugging_face import pictures
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel
from wgtorch.tasks.click_mask import ClickMask

CLASSES = modeling_auto.MODEL_FOR_MASK_GENERATION_MAPPING_NAMES
"""By model type. That of a tracker of videos gives the class that reads one picture."""
_POINTS = 64


class _Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        found = self.model.get_image_embeddings(pixel_values)
        if isinstance(found, torch.Tensor):
            return {"embedding": found}
        return {f"embedding_{level}": each for level, each in enumerate(found)}


class _Decoder(torch.nn.Module):
    """One graph for points, a box or both: the model embeds them all, and reads only `tokens`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        points: torch.Tensor,
        labels: torch.Tensor,
        box: torch.Tensor,
        tokens: torch.Tensor,
        **embeddings: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        def chosen(module: Any, given: Any, result: Any) -> Any:
            sparse, dense = result
            return sparse.index_select(2, tokens), dense

        with self.model.prompt_encoder.register_forward_hook(chosen):
            outputs = self.model(
                image_embeddings=embeddings.get("embedding", list(embeddings.values())),
                input_points=points,
                input_labels=labels,
                input_boxes=box,
            )
        return {"masks": outputs.pred_masks[:, 0], "scores": outputs.iou_scores[:, 0]}


def suits(module: Any) -> bool:
    return type(module).__name__ in CLASSES.values()


def describe(module: Any, name: str) -> LoadedModel:
    more = "intermediate_embeddings" in inspect.signature(module.forward).parameters
    require(not more, "its decoder reads the encoder's inner layers too")
    image, pixels = pictures.framing(name)
    encoder, random = _Encoder(module).eval(), torch.Generator().manual_seed(0)
    side = pixels["pixel_values"].shape[-1]
    prompt = {
        "points": side * torch.rand(1, 1, _POINTS, 2, generator=random),
        "labels": torch.randint(-1, 2, (1, 1, _POINTS), generator=random),
        "box": side * torch.tensor([[[0.1, 0.2, 0.7, 0.9]]]),
    }
    with torch.no_grad():
        embeddings = encoder(**pixels)
        box_tokens = module.get_prompt_embeddings(input_boxes=prompt["box"])[0].shape[2]
    prompt["tokens"] = torch.tensor([0, 1, 2, _POINTS, _POINTS + 1])
    axes = Declared({("tokens", 0): Axis("tokens", 2, _POINTS - 1 + box_tokens)})

    enlarge = transformers.AutoImageProcessor.from_pretrained(name).post_process_masks
    padded = "reshaped_input_sizes" in inspect.signature(enlarge).parameters
    task = ClickMask(box_tokens=box_tokens, through_frame=padded)
    metadata = task.as_metadata() | image.as_metadata()
    # A point's place becomes the phases of sines, which float16 would round far too coarsely.
    metadata["keep_float32"] = ["decoder.model.prompt_encoder"]
    decoder = LoadedModel(
        _Decoder(module).eval(), kwargs=prompt | embeddings, default_axes=lambda *_: axes
    )
    return LoadedModel(
        module,
        metadata=metadata,
        checkpoint=Checkpoint("transformers", name, "image", metadata),
        networks={"encoder": LoadedModel(encoder, kwargs=pixels), "decoder": decoder},
        connections={f"decoder.{each}": f"encoder.{each}" for each in embeddings},
    )
