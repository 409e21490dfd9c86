"""An image as a model's input tensor."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import largest, smallest, symbols_of, value_at, varies
from wgtorch.program.messages import located
from wgtorch.program.metadata import ImageSettings

if TYPE_CHECKING:
    from PIL.Image import Image

_LARGEST_RESIZE = 2**27


def load_image(
    path: str | os.PathLike[str] | Image,
    shape: Sequence[int],
    metadata: Mapping[str, Any] | None = None,
    dtype: str = "float32",
) -> NDArray[Any]:
    """A file or a PIL image as one tensor of `shape`, prepared as `metadata["image"]` says.

    The shape is `[1, C, H, W]` or `[1, H, W, C]`, with or without the 1, for 1, 3 or 4 channels.
    A float input gets float32, and a uint8 input gets the pixels as they are. In a shape from
    `program.input_shapes`, a side that varies is the picture's own, as far as its range allows.
    """
    from PIL.Image import Image

    named = isinstance(path, str | bytes | os.PathLike)
    require(
        named or isinstance(path, Image) or hasattr(path, "read"),
        f"load_image takes a path or a PIL image, not {type(path).__name__}",
    )
    with located(path if named else "the image"):
        settings = ImageSettings.from_metadata(metadata)
        batched = len(shape) == 4 and smallest(shape[0]) <= 1 <= largest(shape[0])
        sides = tuple(shape[batched:])
        fits = len(sides) == 3 and 0 not in sides and {sides[0], sides[2]} & {1, 3, 4}
        if not fits or not (dtype == "uint8" or dtype.startswith("float")):
            raise WgtorchError(
                f"an image cannot fill an input of {dtype} {list(shape)}: "
                "it takes a float or uint8 input such as [1, 3, height, width]"
            )
        planar = sides[0] in (1, 3, 4)
        height, width, channels = (*sides[1:], sides[0]) if planar else sides
        pixels = _pixels(path, (width, height), channels, settings)
        if dtype == "uint8":
            pixels = np.rint(pixels * 255).astype(np.uint8)
        else:
            for name, numbers in (("mean", settings.mean), ("std", settings.std)):
                problem = f"{name} has {len(numbers)} numbers, for {channels} channels"
                require(len(numbers) in (1, channels), problem)
            mean, std = np.array(settings.mean, np.float32), np.array(settings.std, np.float32)
            pixels = (pixels - mean) / std
    tensor = np.ascontiguousarray(pixels.transpose(2, 0, 1) if planar else pixels)
    return tensor[None] if batched else tensor


def upright(source: Any) -> Image:
    """A file or a PIL image, decoded once, for those who need its size before its pixels."""
    from PIL.Image import Image, fromarray

    from wgtorch.tasks.inputs.image_files import decode

    named = isinstance(source, str | bytes | os.PathLike)
    readable = named or isinstance(source, Image) or hasattr(source, "read")
    require(readable, f"a picture is a path or a PIL image, not {type(source).__name__}")
    with located(source if named else "the image"):
        image = decode(source, "RGBA")[0]
        require(image.width and image.height, "it has no pixels")
    if image.mode == "F":
        return fromarray(np.rint(np.asarray(image) * 65535).astype(np.uint16))
    return image


def _pixels(
    source: str | os.PathLike[str] | Image,
    size: tuple[int, int],
    channels: int,
    settings: ImageSettings,
) -> NDArray[Any]:
    """Height x width x channels, from 0 to 1."""
    from wgtorch.tasks.inputs.image_files import decode

    images = decode(source, {1: "L", 3: "RGB", 4: "RGBA"}[channels])
    require(images[0].width and images[0].height, "it has no pixels")
    if varies(*size):
        own, free = images[0].size, all(map(varies, size))
        own = _within_edges(own, *settings.edges) if settings.edges else own
        size = _nearest_size(own, size)
        # A margin is cropped to fill a fixed frame well, and this frame is the picture's own.
        settings = replace(settings, crop=settings.crop and 1.0)
        if free and size != own and not settings.edges:
            name = source if isinstance(source, str | os.PathLike) else "the image"
            problem = f"{name} is {own[0]} x {own[1]}, which the program does not take"
            warnings.warn(f"{problem}: it is resized to {size[0]} x {size[1]}", stacklevel=3)
    first, *alpha = (np.asarray(_fit(image, size, settings), np.float32) for image in images)
    if images[0].mode == "F":
        return np.stack([first] * min(channels, 3) + alpha, axis=-1).clip(0, 1)
    return first.reshape(size[1], size[0], channels) / 255


def _within_edges(size: tuple[int, int], shortest: int, longest: int) -> tuple[int, int]:
    """With the rounding of transformers' detectors, since a pixel more shifts every score."""
    short, long = sorted(size)
    wanted = longest * short / long if long / short * shortest > longest else shortest
    if round(wanted) == short:
        return size
    short, long = max(round(wanted), 1), int(wanted * long / short)
    return (short, long) if size[0] < size[1] else (long, short)


def _nearest_size(own: tuple[int, int], allowed: tuple[int, int]) -> tuple[int, int]:
    """The picture's proportions are kept where the ranges allow, and so is its scale."""
    pairs = list(zip(own, allowed, strict=True))
    scale = max(1, *(smallest(length) / side for side, length in pairs))
    scale = min(scale, *(largest(length) / side for side, length in pairs))
    point: dict[str, int] = {}
    for side, length in sorted(pairs, key=lambda pair: pair[0]):  # A square takes the shorter.
        for symbol in (each for each in symbols_of(length) if each.name not in point):
            rest = {each.name: each.example for each in symbols_of(length)} | point
            values = np.arange(max(symbol.min, 1), symbol.max + 1)
            misses = abs(value_at(length, rest | {symbol.name: values}) - side * scale)
            point[symbol.name] = int(values[misses.argmin()])
    return value_at(allowed[0], point), value_at(allowed[1], point)


def _fit(image: Image, size: tuple[int, int], settings: ImageSettings) -> Image:
    from PIL.Image import Resampling

    resized = size
    if settings.crop is not None:
        width, height = (max(math.floor(side / settings.crop), 1) for side in size)
        if image.width * height <= image.height * width:
            resized = (width, width * image.height // image.width)
        else:
            resized = (height * image.width // image.height, height)
    problem = f"it would have to be resized to {resized[0]} x {resized[1]}, which is too large"
    require(math.prod(resized) <= _LARGEST_RESIZE, problem)
    left, top = (round((whole - part) / 2) for whole, part in zip(resized, size, strict=True))
    image = image.resize(resized, Resampling[settings.interpolation.upper()])
    return image.crop((left, top, left + size[0], top + size[1]))
