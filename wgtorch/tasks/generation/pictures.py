"""Pictures in a conversation: their tiles, their text and their tokens. It needs no device."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from wgtorch.errors import require
from wgtorch.program.generation import Tokenizing
from wgtorch.program.messages import located
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.vision import Vision
from wgtorch.runtime.gpu.device import Device
from wgtorch.tasks.generation.codec import Codec
from wgtorch.tasks.generation.features import PictureToken, Prompt, Tile
from wgtorch.tasks.generation.messages import ignores_tools
from wgtorch.tasks.generation.templates import render, template_inputs
from wgtorch.tasks.inputs.canvas import resized
from wgtorch.tasks.inputs.images import eight_bit, prepare

_SOURCES = ("image", "path", "url")
"""The keys under which transformers looks for a part's picture."""
_LARGEST_SQUARE = 8192
"""A long thin picture is small, and its square is not."""
_STRIP = 256
"""Rows that are hashed at once, so that a large picture is not copied."""


class PictureCodec(Codec):
    """A message's content may have parts such as `{"type": "image", "image": picture}`."""

    def __init__(self, facts: Tokenizing, limit: int, vision: Vision) -> None:
        super().__init__(facts, limit)
        self.vision = vision

    def encode_chat(
        self, messages: Any, variables: Mapping[str, Any], *, tells_of_tools: bool = False
    ) -> Prompt:
        """The prompt has its pictures, and plain ids where their tokens will be."""
        vision, template = self.vision, functools.partial(render, self.facts)
        messages, pictures = _taken_out(messages, vision)
        inputs = template_inputs(messages, variables)
        require(not ignores_tools(inputs, template), "this model's chat template takes no tools")

        def rendered(inputs: Mapping[str, Any]) -> str:
            first, *rest = template(inputs).split(vision.placeholder)
            require(
                len(rest) == len(pictures),
                f"the messages have {len(pictures)} pictures, and the chat template writes "
                f"{vision.placeholder} {len(rest)} times",
            )
            pairs = zip(pictures, rest, strict=True)
            return first + "".join(vision.text(picture.size) + after for picture, after in pairs)

        self._require_room(text := template(inputs))
        ids = self._control_tokens.encode(inputs, rendered)
        begins = self.facts.special_tokens.get("bos_token")
        if not (begins and text.startswith(begins)):  # A processor then lets its tokenizer add it.
            before, after = self.margins()
            ids = before + ids + after
        return Prompt(ids, pictures)

    def margins(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        probe = self.tokenizer.encoding(self.vision.placeholder)
        at = probe.sequence_ids.index(0)
        return probe.ids[:at], probe.ids[at + probe.sequence_ids.count(0) :]


def _taken_out(messages: Any, vision: Vision) -> tuple[Any, list[Image.Image]]:
    """The messages as a processor's template takes them, all in parts, and their pictures."""
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) for m in messages):
        return messages, []
    pictures: list[Image.Image] = []

    def bare(part: Any) -> Any:
        kind = part.get("type", "text") if isinstance(part, Mapping) else None
        shapes = "{'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"
        require(kind in ("text", "image"), f"a part must be {shapes}: this model reads no {kind}")
        if kind == "text":
            require(isinstance(part.get("text"), str), f"a part must be {shapes}")
            return {**part, "type": kind}
        source = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
        remote = isinstance(source, str) and source.startswith(("http://", "https://", "data:"))
        require(not remote, "a picture is a path or a PIL image, and no URL is fetched")
        pictures.append(opaque(source, vision))
        return {"type": kind}

    changed = []
    for number, message in enumerate(messages):
        content = message.get("content")
        content = [{"text": content}] if isinstance(content, str) else content
        with located(f"message {number}"):
            parts = {"content": [*map(bare, content)]} if isinstance(content, list | tuple) else {}
        changed.append({**message, **parts})
    return changed, pictures


def opaque(source: Any, vision: Vision) -> Image.Image:
    picture = eight_bit(source, None if vision.on_white else "RGB")
    if picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def digest_of(picture: Image.Image) -> bytes:
    (width, height), digest = picture.size, hashlib.sha256(repr(picture.size).encode())
    for top in range(0, height, _STRIP):
        digest.update(picture.crop((0, top, width, min(top + _STRIP, height))).tobytes())
    return digest.digest()


def tiles_of(
    picture: Image.Image,
    vision: Vision,
    shape: Sequence[int],
    settings: ImageSettings,
    device: Device | None = None,
) -> Iterator[list[Any]]:
    """The vision program's inputs for each tile, in their tokens' order. The first has `shape`.

    Given a device, it may make the pixels there.
    """
    if patching := vision.patching:
        (columns, rows), side = patching.grid(picture.size), patching.side
        canvas = resized(picture, [(columns * side, rows * side)], settings, device)
        inputs = [canvas.squares(side, 0, rows * columns), np.array([rows, columns], np.int64)]
        if patching.window:
            inputs.append(np.empty((patching.windows((columns, rows)), 0), np.float32))
        yield inputs
    elif tiling := vision.tiling:
        canvas, side = resized(picture, tiling.sizes(picture.size), settings, device), tiling.side
        for number in range(math.prod(tiling.grid(picture.size))):
            yield [canvas.squares(side, number, 1)]
        yield [canvas.resized((side, side)).squares(side, 0, 1)]
    else:
        picture = _squared(picture, vision.border) if vision.border else picture
        yield [prepare(picture, shape, settings).pixels]


def _squared(picture: Image.Image, colour: tuple[int, int, int]) -> Image.Image:
    (width, height), side = picture.size, max(picture.size)
    require(
        side <= _LARGEST_SQUARE,
        f"the picture is {width} x {height}, and this model pads it to a square, whose side can be "
        f"at most {_LARGEST_SQUARE:,}: shrink it",
    )
    square = Image.new("RGB", (side, side), colour)
    square.paste(picture, ((side - width) // 2, (side - height) // 2))
    return square


def as_tiles(
    picture: Image.Image, digest: bytes, vision: Vision, features: Iterable[Any]
) -> list[Tile]:
    columns = vision.patching.grid(picture.size)[0] if vision.patching else 0
    pairs = enumerate(zip(features, vision.counts(picture.size), strict=True))
    return [Tile((digest, at), own, count, vision.both_ways, columns) for at, (own, count) in pairs]


def with_features(
    prompt: Prompt, vision: Vision, encode: Callable[[Image.Image], Iterable[Tile]]
) -> Prompt:
    """Each picture's ids become tokens that know their features."""
    rows = [
        PictureToken(vision.token, tile, row)
        for picture in prompt.pictures
        for tile in encode(picture)
        for row in range(tile.count)
    ]
    places = [at for at, token in enumerate(prompt) if token == vision.token]
    require(
        len(places) == len(rows),
        f"the pictures make {len(rows):,} tokens, and the prompt has places for {len(places):,}",
    )
    found = dict(zip(places, rows, strict=True))
    return Prompt([found.get(at, token) for at, token in enumerate(prompt)], ())
