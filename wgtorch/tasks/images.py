"""An image file as a model's input tensor."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.program.messages import located
from wgtorch.program.metadata import ImageSettings

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_LARGEST_RESIZE = 2**27


def load_image(
    path: str | os.PathLike[str],
    shape: Sequence[int],
    metadata: Mapping[str, Any] | None = None,
    dtype: str = "float32",
) -> NDArray[Any]:
    """The image as one tensor of `shape`, prepared as `metadata["image"]` says.

    The shape is `[1, C, H, W]` or `[1, H, W, C]`, with or without the 1, for 1, 3 or 4 channels.
    A float input gets float32, and a uint8 input gets the pixels as they are.
    """
    with located(path):
        settings = ImageSettings.from_metadata(metadata)
        sides = tuple(shape[1:] if len(shape) == 4 and shape[0] == 1 else shape)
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
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) if planar else pixels).reshape(shape)


def _pixels(
    path: str | os.PathLike[str], size: tuple[int, int], channels: int, settings: ImageSettings
) -> NDArray[Any]:
    """Height x width x channels, from 0 to 1."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            Image.init()
            with Image.open(path, formats=[f for f in _FORMATS if f in Image.OPEN]) as file:
                image = ImageOps.exif_transpose(file)
                wide = file.mode == "I" and file.format == "TIFF"
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise WgtorchError(f"cannot read it as an image: {error}") from None
    require(image.mode != "F", "a floating-point image has no known range: save it as .npy")
    require(not wide, "a 32-bit image has no known range: save it as .npy")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to 8 bits, which turns nearly every pixel white.
        deep = np.asarray(image, np.float32) / 65535
        grey = np.asarray(_fit(Image.fromarray(deep), size, settings)).clip(0, 1)
        return np.stack([grey, grey, grey, np.ones_like(grey)][:channels], axis=-1)
    if image.mode == "P":
        image = image.convert("RGBA")
    image = _fit(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]), size, settings)
    return np.asarray(image, np.float32).reshape(size[1], size[0], channels) / 255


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
