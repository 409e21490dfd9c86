"""An image as a model's input tensor."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import largest, smallest
from wgtorch.program.messages import located
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.placement import Span, place
from wgtorch.tasks.inputs.resampling import resample

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""By the number of channels."""
_STRIP_PIXELS = 2**16


class Prepared(NamedTuple):
    pixels: NDArray[Any]
    size: tuple[int, int]
    """The upright picture's own width and height."""
    spans: list[Span]

    @property
    def mask(self) -> NDArray[np.int64]:
        """Height x width: 1 where the input holds the picture, and 0 where it is padded."""
        across, down = self.spans
        mask = np.zeros((down.length, across.length), np.int64)
        mask[down.filled, across.filled] = 1
        return mask


def load_image(
    path: str | os.PathLike[str] | Image,
    shape: Sequence[int],
    metadata: Mapping[str, Any] | None = None,
    dtype: str = "float32",
) -> NDArray[Any]:
    """A file or a PIL image as one tensor of `shape`, prepared as `metadata["image"]` says.

    The shape is `[1, C, H, W]` or `[1, H, W, C]`, with or without the 1, for 1, 3 or 4 channels.
    A float input gets float32, and a uint8 input gets the pixels as they are. In a shape from
    `program.input_shapes`, a side that varies is what the model's processor makes it, or else the
    picture's own, as far as its range allows.
    """
    with located(_name_of(path, "load_image takes")):
        settings = ImageSettings.from_metadata(metadata)
    return prepare(path, shape, settings, dtype).pixels


def prepare(
    source: Any, shape: Sequence[int], settings: ImageSettings, dtype: str = "float32"
) -> Prepared:
    """What `load_image` gives, with where the picture lies in it."""
    from wgtorch.tasks.inputs.image_files import decode

    with located(name := _name_of(source)):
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
        (ImageSettings(refused=settings.refused) if dtype == "uint8" else settings).check(channels)
        images = decode(source, MODES[channels])
        spans = place(images[0].size, (width, height), settings, name)
        pixels = _pixels(images, spans, channels, settings)
    if dtype == "uint8":
        pixels = np.rint(pixels * 255).clip(0, 255).astype(np.uint8)
    else:
        pixels -= np.array(settings.mean, np.float32)
        pixels /= np.array(settings.std, np.float32)
    tensor = np.ascontiguousarray(pixels.transpose(2, 0, 1) if planar else pixels)
    return Prepared(tensor[None] if batched else tensor, images[0].size, spans)


def is_picture(given: Any) -> bool:
    """A path, a stream or a PIL image, as opposed to numbers."""
    named = isinstance(given, str | bytes | os.PathLike)
    return named or hasattr(given, "read") or hasattr(given, "getbands")


def upright(source: Any, mode: str | None = None) -> Image:
    """A file or a PIL image, decoded. Grey that is deeper than 8 bits keeps 16."""
    from PIL.Image import fromarray

    from wgtorch.tasks.inputs.image_files import decode

    with located(_name_of(source)):
        image = decode(source, mode)[0]
    if image.mode == "F":
        return fromarray(np.rint(np.asarray(image) * 65535).astype(np.uint16))
    return image


def eight_bit(source: Any, mode: str | None) -> Image:
    """As `upright`, in that mode whatever the picture's depth."""
    from PIL.Image import fromarray

    picture = upright(source, mode)
    if picture.mode in MODES.values():
        return picture
    return fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8)).convert(mode or "RGB")


def strips_of(picture: Image) -> Iterator[bytearray]:
    """An RGB or RGBA picture's rows, four bytes to a pixel. Each strip overwrites the last.

    Pillow keeps them so, and pasting copies them several times faster than `tobytes`.
    """
    from PIL.Image import frombuffer

    (width, height), strip = picture.size, bytearray()
    rows = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        sides = width, min(rows, height - top)
        if len(strip) != 4 * width * sides[1]:
            strip = bytearray(4 * width * sides[1])
            mapped = frombuffer("RGBX", sides, strip, "raw", "RGBX", 0, 1)
        mapped.im.paste(picture.im, (0, -top, width, height - top))
        yield strip


def _name_of(source: Any, needs: str = "a picture is") -> str:
    from PIL.Image import Image

    if isinstance(source, str | bytes | os.PathLike):
        return os.fsdecode(source)
    readable = isinstance(source, Image) or hasattr(source, "read")
    require(readable, f"{needs} a path or a PIL image, not {type(source).__name__}")
    return "the image"


def _pixels(
    images: Sequence[Image], spans: Sequence[Span], channels: int, settings: ImageSettings
) -> NDArray[np.float32]:
    """Height x width x channels, from 0 to 1."""
    across, down = spans
    pixels = np.empty((down.length, across.length, channels), np.float32)
    pixels[:] = np.resize(settings.fill, channels)
    shown = pixels[down.filled, across.filled]
    first, *alpha = (resample(image, spans, settings) for image in images)
    if images[0].mode == "F":
        shown[:] = np.concatenate([first] * min(channels, 3) + alpha, axis=-1).clip(0, 1)
    else:
        shown[:] = first[..., [2, 1, 0, 3][:channels]] if settings.bgr and channels > 1 else first
        shown /= 255
    return pixels
