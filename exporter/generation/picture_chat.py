"""What a processor does with pictures in a conversation, as a record that is proved against it."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import GenerationConfig, GenerationMixin

from wgtorch.errors import refusing, require
from wgtorch.exporter.generation.patch_encoder import (
    has_patches,
    patch_axes,
    patching_of,
    shrinking_to,
)
from wgtorch.exporter.generation.picture_step import TILED, PictureStep, encoder_of
from wgtorch.exporter.generation.texts import tokenizing
from wgtorch.exporter.pipeline import export
from wgtorch.exporter.sources.processors import CLOSE, EXACT, FILTERS, follow, gap, sharp_picture
from wgtorch.exporter.trace.eager import undisturbed
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.steps import Row
from wgtorch.program.vision import Tiling, Vision
from wgtorch.tasks.generation.pictures import PictureCodec, opaque, tiles_of
from wgtorch.tasks.generation.rehearsal import asking, rehearsed_prompt, steps_of

_SIZES = (333, 250), (257, 700), (77, 77)
"""The second is large and long enough for Gemma 3's pan and scan to show."""
_LIMIT = 2**20
_LEAST_ROOM = 1024
"""Tokens of one picture, however short the context: another may be chosen at load."""


@dataclass(frozen=True)
class PictureChat:
    """`settings` prepare a tile, which has this `shape`."""

    model: Any
    processor: Any
    codec: PictureCodec
    settings: ImageSettings
    shape: tuple[int, ...]

    @staticmethod
    def of(model: Any, processor: Any, context: int, max_pixels: int | None) -> PictureChat:
        """Raises unless conversations give the processor's own ids and pixels."""
        name = type(processor).__name__
        require(processor.chat_template, f"{name} has no chat template, to say where pictures go")
        if max_pixels is not None and has_patches(model):
            processor = shrinking_to(processor, max_pixels)
        tokenizer = copy.copy(processor.tokenizer)
        tokenizer.chat_template = processor.chat_template
        pictures = [sharp_picture(*size) for size in _SIZES]
        pictures[-1].putalpha(sharp_picture(*_SIZES[-1], "L").rotate(90))
        reply = {"role": "assistant", "content": [{"type": "text", "text": "Squares."}]}
        messages = [asking(pictures[:2]), reply, asking(pictures[2:], "And this, Zoë?")]
        with refusing(lambda error: f"{name} fails on a conversation about pictures: {error}"):
            theirs = _processed(processor, messages)
            pixels = theirs["pixel_values"].float()
            pixels = pixels if has_patches(model) else pixels.flatten(0, -4)
            vision = _vision(model, processor, theirs["input_ids"], len(pixels), context)
        codec = PictureCodec(tokenizing(tokenizer), _LIMIT, vision)
        ours, expected = codec.encode_chat(messages, {}), theirs["input_ids"][0].tolist()
        require(ours == expected, f"{name} writes pictures into a prompt in an unknown way")
        best, least = None, CLOSE
        for settings, on_white in itertools.product(_ways(processor, vision), (False, True)):
            codec = copy.copy(codec)
            codec.vision = replace(vision, on_white=on_white)
            chat = PictureChat(model, processor, codec, settings, (1, *pixels.shape[1:]))
            if (levels := chat._gap(pictures, pixels, least)) <= least:
                best, least = chat, levels
            if least <= EXACT:
                break
        require(best, f"{name} resizes, cuts or recolours pictures in a way that is not known")
        assert best is not None
        return best

    def tiles(self, picture: Image.Image) -> Iterator[list[torch.Tensor]]:
        vision = self.codec.vision
        for arrays in tiles_of(opaque(picture, vision), vision, self.shape, self.settings):
            yield [torch.tensor(array, device=self.model.device) for array in arrays]

    @functools.cached_property
    def sample(self) -> tuple[list[int], list[list[torch.Tensor]]]:
        """A prompt with the model's own features, and its pictures, which are one tile each.

        Under M-RoPE there are two, since the first moves the positions of the second.
        """
        codec = copy.copy(self.codec)
        codec.vision = vision = replace(codec.vision, tiling=None)
        pictures = [sharp_picture(*size) for size in _SIZES[: 2 if vision.patching else 1]]
        encoder, tiles = encoder_of(self.model), []

        def encode(picture: Image.Image) -> list[NDArray[Any]]:
            *_, tile = self.tiles(picture)
            tiles.append(tile)
            with undisturbed(self.model):
                (features,) = encoder(*tile).values()
            (count,) = vision.counts(picture.size)
            problem = f"the model makes {len(features)} tokens of a tile, and its processor expects"
            require(len(features) == count, f"{problem} {count}")
            return [features.cpu().numpy()]

        with refusing(lambda error: f"{type(self.model).__name__} cannot encode pictures: {error}"):
            return rehearsed_prompt(codec, asking(pictures), encode), tiles

    def steps(self, step: Any, context: int) -> Iterator[dict[str, NDArray[Any]]]:
        names = [*step.inputs([0], [Row.alone(0, 1)])]
        return steps_of(self.sample[0], names, step.chunk, context, step.width)

    def vision_program(self, precision: str, quantize: str | None, *, check: bool) -> Any:
        vision, (pixels, *rest) = self.codec.vision, self.sample[1][0]
        if rest[1:]:  # A length of 1 would be traced as fixed. A spare window does no harm.
            rest[1] = rest[1].new_empty(len(rest[1]) + 1, 0)
        # Errors in a picture's features reach every token of the reply, so 4 bits are too few.
        return export(
            encoder_of(self.model),
            (pixels, *rest),
            dynamic_shapes=patch_axes(vision) if vision.patching else None,
            precision=precision,
            quantize=quantize and "int8",
            metadata=self.settings.as_metadata(),
            check=check,
        )

    def require_same_logits(self, limit: int, chunk: int) -> None:
        """The model's own generate() encodes the tiles itself, and makes masks and positions."""
        model, (prompt, tiles) = self.model, self.sample
        ids = torch.tensor([[*map(int, prompt)]], device=model.device)
        inputs = encoder_of(model).library_inputs(tiles, (ids == self.codec.vision.token).long())
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        name = type(model).__name__
        with undisturbed(model), refusing(lambda e: f"{name} fails in its own generate(): {e}"):
            model.generation_config = GenerationConfig(
                max_new_tokens=1, output_logits=True, return_dict_in_generate=True
            )
            inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            expected = GenerationMixin.generate(model, **inputs).logits[0].float()
        step = PictureStep(model, limit, chunk, len(prompt)).eval()
        with undisturbed(step):
            for arrays in self.steps(step, len(prompt)):
                tensors = {k: torch.tensor(v, device=model.device) for k, v in arrays.items()}
                actual = step(**tensors)["logits"]
        error = float((actual - expected).norm() / expected.norm())
        require(
            error <= (1e-3 if model.dtype.itemsize > 2 else 5e-2),
            f"{name} gives other logits (by {error:.2g}) after a picture than in its own "
            "generate(), so it reads pictures in a way that a generator does not follow",
        )

    def _gap(self, pictures: Sequence[Image.Image], expected: torch.Tensor, limit: float) -> float:
        """In levels of 255. It stops at the first tile that is past the limit."""
        most, encoder = 0.0, encoder_of(self.model)
        for tile in itertools.chain.from_iterable(map(self.tiles, pictures)):
            ours = encoder.library_inputs([tile], tile[0])["pixel_values"].cpu()
            ours = ours.flatten(0, -4) if ours.dim() > 2 else ours
            theirs, expected = expected[: len(ours)], expected[len(ours) :]
            found, wanted = (each.reshape(len(each), 3, 1, -1).numpy() for each in (ours, theirs))
            if (most := max(most, gap(found, wanted, self.settings))) > limit:
                break
        return most


def _processed(processor: Any, messages: Sequence[Any]) -> Mapping[str, Any]:
    """The pictures are given as they are: `apply_chat_template` would load them again."""
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pictures = [part["image"] for each in messages for part in each["content"] if "image" in part]
    begins = processor.tokenizer.bos_token
    special = not (begins and text.startswith(begins))
    return dict(
        processor(text=[text], images=[pictures], add_special_tokens=special, return_tensors="pt")
    )


def _vision(model: Any, processor: Any, ids: torch.Tensor, tiles: int, context: int) -> Vision:
    family, token = model.config.model_type, model.config.image_token_id
    placeholder = str(processor.image_token)
    if has_patches(model):
        patching, most = patching_of(model, processor.image_processor, max(context, _LEAST_ROOM))
        return Vision(placeholder, placeholder, token, most, patching=patching)
    count = int((ids == token).sum()) // tiles
    require(count, f"it does not write the model's image token, {token}")
    run = processor.tokenizer.convert_ids_to_tokens(token) * count
    vision = Vision(placeholder, run, token, count)
    if family == "gemma3":
        require(tiles == len(_SIZES), "its pan and scan is not followed: turn that off")
        return replace(vision, whole=processor.full_image_sequence, both_ways=True)
    images = processor.image_processor
    if family not in TILED:
        if not getattr(images, "do_pad", False) or not hasattr(images, "pad_to_square"):
            return vision
        red, green, blue = (int(255 * each) for each in images.image_mean)
        return replace(vision, border=(red, green, blue))
    edge = processor.fake_image_token
    overview = getattr(processor, "global_image_tag", None) or processor.global_image_token
    side = images.max_image_size["longest_edge"]
    longest = images.size["longest_edge"] if images.do_resize else None
    tile = edge + "<row_{row}_col_{column}>" + run
    tiling = Tiling(side, longest, bool(images.do_image_splitting), tile)
    return replace(vision, whole=f"{edge}{overview}{run}{edge}", tiling=tiling)


def _ways(processor: Any, vision: Vision) -> Iterator[ImageSettings]:
    """Those in which it may prepare a tile. The likelier come first."""
    images = processor.image_processor
    if not (vision.tiling or vision.patching):
        if vision.border:  # The settings are for what comes after.
            images = copy.copy(images)
            images.do_pad = False
        settings = follow(images).settings
        require(not settings.refused, str(settings.refused))
        yield settings
        return
    stated = (images.image_mean, images.image_std) if images.do_normalize else (0.0, 1.0)
    mean, std = (np.resize(each, 3).tolist() for each in stated)
    resamplers = ["torch", "pillow"][:: -1 if getattr(images, "backend", "pil") == "pil" else 1]
    # An older torchvision has no Lanczos filter, and transformers then uses the bicubic one.
    for name in dict.fromkeys([FILTERS[images.resample], "bicubic"]):
        for resampler in resamplers:
            yield ImageSettings(mean, std, interpolation=name, resampler=resampler)
