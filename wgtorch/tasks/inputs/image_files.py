"""Decoding an image rightly, or refusing it by name.

Pillow opens more kinds of file than it decodes rightly, and its modes do not say what range their
numbers have. Everything that is known about that is here.
"""

from __future__ import annotations

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from wgtorch.errors import WgtorchError, require

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_HDR_TRANSFERS = (16, 18)
"""PQ and HLG, by their numbers in H.273."""
_PHOTO_ALLOWANCE = 3
"""Phones take 200 megapixels, and Pillow's guard against decompression bombs starts at 89."""

_MIN_IS_WHITE, _YCBCR = 0, 6
_RARE_TIFF = "this TIFF is damaged, or of a kind that is not read: save it as a PNG or .npy"
_PILLOW_SETTINGS = threading.Lock()


def decode(source: str | os.PathLike[str] | Image.Image, mode: str | None) -> list[Image.Image]:
    """The upright picture in `mode`, as images to be stacked along channels.

    The mode is L, RGB or RGBA, or None for RGBA only where the picture has transparency.
    That is one image, unless it is grey and deeper than 8 bits. Pillow would clip those to 8 bits,
    so they come as one image of floats from 0 to 1 for the grey, and one more for any alpha.
    A large photograph takes 800 MB, so nothing is copied: the result may be `source` itself.
    """
    with _decoder_errors(), ExitStack() as stack:
        file = source if isinstance(source, Image.Image) else stack.enter_context(opened(source))
        require(file.width and file.height, "it has no pixels")
        mode = mode or ("RGBA" if file.has_transparency_data else "RGB")
        if isinstance(file, TiffImageFile):
            _check_tiff(file, alpha=mode == "RGBA")
        require(file.mode != "F", "a floating-point image has no known range: save it as .npy")
        require(
            file.mode != "I" or file.format in ("PNG", "PPM"),
            "a 32-bit image has no known range: save it as .npy",
        )
        require(
            file.info.get("nclx_profile", {}).get("transfer_characteristics") not in _HDR_TRANSFERS,
            "its colours are stored as HDR (PQ or HLG), and would look faded: export it as a JPEG",
        )
        (image := file).load()
        if file is not source:
            ImageOps.exif_transpose(file, in_place=True)
        elif file.getexif().get(Tag.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            tags = file.tag_v2 if isinstance(file, TiffImageFile) else {}
            samples = np.asarray(image, np.float32)
            grey = samples / (2 ** _first(tags, Tag.BitsPerSample, 16) - 1)
            white = tags.get(Tag.PhotometricInterpretation) == _MIN_IS_WHITE
            planes = [1 - grey if white else grey]
            if mode == "RGBA":
                planes.append((samples != image.info.get("transparency", -1)).astype(np.float32))
            return [Image.fromarray(plane) for plane in planes]
        # These convert to only some modes, or lose their transparency on the way to others.
        if detour := {"P": "RGBA", "LAB": "RGB", "La": "LA", "RGBa": "RGBA"}.get(image.mode):
            image = image.convert(detour)
        return [image if image.mode == mode else image.convert(mode)]


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """An image file, of which only the header has been read."""
    with _decoder_errors(), ExitStack() as stack:
        # Given a name, Pillow maps the file into memory, and then garbles some rotated TIFFs.
        stream: Any = path if hasattr(path, "read") else stack.enter_context(open(path, "rb"))
        yield _open(stream if stream.seekable() else io.BytesIO(stream.read()))


@contextmanager
def _decoder_errors() -> Iterator[None]:
    try:
        yield
    except WgtorchError:
        raise
    except MemoryError:
        raise WgtorchError("there is not enough memory to decode it") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        cause = getattr(error, "strerror", None) or error
        raise WgtorchError(f"cannot read it as an image: {cause}") from None


def _open(stream: IO[bytes]) -> Image.Image:
    stream.seek(0)
    head = stream.read(64)
    stream.seek(0)
    if head.startswith(b"\xff\xd8\xff"):
        return _photograph(JpegImagePlugin.JpegImageFile(stream))
    if head[4:8] == b"ftyp" and b"avif" not in head and any(b in head for b in _HEIC_BRANDS):
        # Not registered with Pillow, which would change what the host application opens.
        from pi_heif import HeifImageFile  # type: ignore[import-untyped]

        return _photograph(HeifImageFile(stream))
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with _PILLOW_SETTINGS, warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            file = Image.open(stream, formats=formats)
        except UnidentifiedImageError:
            known = ", ".join(sorted([*formats, "HEIC"]))
            problem = f"cannot read it as an image: it is damaged, or none of {known}"
            tiff = head.startswith(tuple(TiffImagePlugin.PREFIXES))
            raise WgtorchError(_RARE_TIFF if tiff else problem) from None
        if not (isinstance(file, TiffImageFile) and _needs_libtiff(file)):
            return file
        usual, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, True
        try:
            return Image.open(stream, formats=["TIFF"])
        finally:
            TiffImagePlugin.READ_LIBTIFF = usual


def _photograph(file: Image.Image) -> Image.Image:
    if Image.MAX_IMAGE_PIXELS is not None:
        limit = _PHOTO_ALLOWANCE * Image.MAX_IMAGE_PIXELS
        problem = f"{file.width} x {file.height} exceeds the limit of {limit:,} pixels"
        require(file.width * file.height <= limit, problem)
    return file


def _needs_libtiff(file: TiffImageFile) -> bool:
    """Pillow leaves compressed files to libtiff, and reads these wrongly if they are not."""
    tags = file.tag_v2
    plain = (
        file.mode in ("RGB", "RGBA")
        and _first(tags, Tag.BitsPerSample, 1) == 8
        and not any(tag in tags for tag in (Tag.ExtraSamples, Tag.TileWidth))
    )
    return not file.use_load_libtiff and (
        (tags.get(Tag.PlanarConfiguration) == 2 and not plain)
        or tags.get(Tag.FillOrder) == 2
        or tags.get(Tag.PhotometricInterpretation) == _YCBCR
    )


def _check_tiff(file: TiffImageFile, *, alpha: bool) -> None:
    tags = file.tag_v2
    require(
        not (_first(tags, Tag.NewSubfileType, 0) & 1 and (Tag.SubIFDs in tags or tags.next)),
        "its first picture is only a thumbnail, as in a camera's raw file: export it as a JPEG",
    )
    require(not _needs_libtiff(file), "Pillow misreads this TIFF: pass the file's path instead")
    unsigned = _first(tags, Tag.SampleFormat, 1) == 1
    require(unsigned, "a signed or floating-point TIFF has no known range: save it as .npy")
    wrong_in_planes = (
        file.mode in ("LAB", "La")
        or (file.mode in ("LA", "PA") and alpha)
        or (file.mode == "RGBA" and Tag.ExtraSamples not in tags and file.use_load_libtiff)
    )
    misread = (
        (wrong_in_planes and tags.get(Tag.PlanarConfiguration) == 2)
        or (tags.get(Tag.PhotometricInterpretation) == _YCBCR and Tag.ExtraSamples in tags)
        or (file.mode == "CMYK" and tags.get(Tag.InkSet, 1) != 1)
        or (file.mode == "L" and Tag.PhotometricInterpretation not in tags)
    )
    require(not misread, _RARE_TIFF)


def _first(tags: Any, tag: int, default: int) -> int:
    value = tags.get(tag, default)
    return int(value[0] if isinstance(value, tuple) else value)
