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
from wgtorch.exporter.generation.picture_step import TILED, PictureStep, TileEncoder
from wgtorch.exporter.generation.texts import tokenizing
from wgtorch.exporter.sources.processors import CLOSE, EXACT, FILTERS, follow, gap, sharp_picture
from wgtorch.exporter.trace.eager import undisturbed
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.vision import Tiling, Vision
from wgtorch.tasks.generation.pictures import PictureCodec, opaque, tiles_of
from wgtorch.tasks.generation.rehearsal import asking, rehearsed_prompt, steps_of

_SIZES = (333, 250), (131, 700), (77, 77)
_LIMIT = 2**20


@dataclass(frozen=True)
class PictureChat:
    """`settings` prepare a tile, which has this `shape`."""

    model: Any
    processor: Any
    codec: PictureCodec
    settings: ImageSettings
    shape: tuple[int, ...]

    @staticmethod
    def of(model: Any, processor: Any) -> PictureChat:
        """Raises unless conversations give the processor's own ids and pixels."""
        name = type(processor).__name__
        require(processor.chat_template, f"{name} has no chat template, to say where pictures go")
        tokenizer = copy.copy(processor.tokenizer)
        tokenizer.chat_template = processor.chat_template
        pictures = [sharp_picture(*size) for size in _SIZES]
        pictures[-1].putalpha(sharp_picture(*_SIZES[-1], "L").rotate(90))
        reply = {"role": "assistant", "content": [{"type": "text", "text": "Squares."}]}
        messages = [asking(pictures[:2]), reply, asking(pictures[2:], "And this, Zoë?")]
        with refusing(lambda error: f"{name} fails on a conversation about pictures: {error}"):
            theirs = _processed(processor, messages)
            pixels = theirs["pixel_values"].flatten(0, -4).float().numpy()
            vision = _vision(model, processor, theirs["input_ids"], len(pixels))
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

    def tiles(self, picture: Image.Image) -> Iterator[NDArray[Any]]:
        vision = self.codec.vision
        return tiles_of(opaque(picture, vision), vision, self.shape, self.settings)

    @functools.cached_property
    def sample(self) -> tuple[list[int], NDArray[Any]]:
        """A prompt about a picture of one tile, with the model's own features, and that tile."""
        codec, picture = copy.copy(self.codec), sharp_picture(*_SIZES[0])
        codec.vision = replace(codec.vision, tiling=None)
        *_, pixels = self.tiles(picture)
        encoder = TileEncoder(self.model)
        with undisturbed(self.model):
            given = torch.tensor(pixels, device=self.model.device)
            (features,) = encoder(given).values()
        rows = [features.cpu().numpy()]
        problem = f"the model makes {len(features)} tokens of a tile, and its processor expects"
        require(len(features) == codec.vision.count, f"{problem} {codec.vision.count}")
        return rehearsed_prompt(codec, asking([picture]), lambda _: rows), pixels

    def steps(self, chunk: int, context: int) -> Iterator[dict[str, NDArray[Any]]]:
        width = self.model.get_input_embeddings().weight.shape[1]
        return steps_of(self.sample[0], chunk, context, width)

    def require_same_logits(self, limit: int, chunk: int) -> None:
        """The model's own generate() encodes the tile itself, and makes its own masks."""
        model, (prompt, pixels) = self.model, self.sample
        ids = torch.tensor([[*map(int, prompt)]], device=model.device)
        given = torch.tensor(pixels, device=model.device).to(model.dtype)
        inputs = {"pixel_values": given[None] if self.codec.vision.tiling else given}
        if self.codec.vision.both_ways:
            inputs["token_type_ids"] = (ids == self.codec.vision.token).long()
        name = type(model).__name__
        with undisturbed(model), refusing(lambda e: f"{name} fails in its own generate(): {e}"):
            model.generation_config = GenerationConfig(
                max_new_tokens=1, output_logits=True, return_dict_in_generate=True
            )
            inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            expected = GenerationMixin.generate(model, **inputs).logits[0].float()
        step = PictureStep(model, limit, chunk, len(prompt)).eval()
        with undisturbed(step):
            for arrays in self.steps(chunk, len(prompt)):
                tensors = {k: torch.tensor(v, device=model.device) for k, v in arrays.items()}
                actual = step(**tensors)["logits"]
        error = float((actual - expected).norm() / expected.norm())
        require(
            error <= (1e-3 if model.dtype.itemsize > 2 else 5e-2),
            f"{name} gives other logits (by {error:.2g}) after a picture than in its own "
            "generate(), so it reads pictures in a way that a generator does not follow",
        )

    def _gap(self, pictures: Sequence[Image.Image], expected: NDArray[Any], limit: float) -> float:
        """In levels of 255. It stops at the first tile that is past the limit."""
        most = 0.0
        tiles = itertools.chain.from_iterable(map(self.tiles, pictures))
        for ours, theirs in zip(tiles, expected, strict=True):
            if (most := max(most, gap(ours[0], theirs, self.settings))) > limit:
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


def _vision(model: Any, processor: Any, ids: torch.Tensor, tiles: int) -> Vision:
    family, token = model.config.model_type, model.config.image_token_id
    count = int((ids == token).sum()) // tiles
    require(count, f"it does not write the model's image token, {token}")
    run = processor.tokenizer.convert_ids_to_tokens(token) * count
    vision = Vision(str(processor.image_token), run, token, count)
    if family == "gemma3":
        return replace(vision, whole=processor.full_image_sequence, both_ways=True)
    if family not in TILED:
        return vision
    images, edge = processor.image_processor, processor.fake_image_token
    overview = getattr(processor, "global_image_tag", None) or processor.global_image_token
    side, longest = images.max_image_size["longest_edge"], images.size["longest_edge"]
    tile = edge + "<row_{row}_col_{column}>" + run
    tiling = Tiling(side, longest, bool(images.do_image_splitting), tile)
    return replace(vision, whole=f"{edge}{overview}{run}{edge}", tiling=tiling)


def _ways(processor: Any, vision: Vision) -> Iterator[ImageSettings]:
    """Those in which it may prepare a tile. The likelier come first."""
    images = processor.image_processor
    if not vision.tiling:
        settings = follow(images).settings
        require(not settings.refused, str(settings.refused))
        yield settings
        return
    mean, std = (np.resize(each, 3).tolist() for each in (images.image_mean, images.image_std))
    resamplers = ["torch", "pillow"][:: -1 if getattr(images, "backend", "pil") == "pil" else 1]
    # An older torchvision has no Lanczos filter, and transformers then uses the bicubic one.
    for name in dict.fromkeys([FILTERS[images.resample], "bicubic"]):
        for resampler in resamplers:
            yield ImageSettings(mean, std, interpolation=name, resampler=resampler)
