"""Boxes drawn on a photograph, with captions in any script, and pictures written to files."""

from __future__ import annotations

import colorsys
import contextlib
import functools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from wgtorch.errors import WgtorchError, require
from wgtorch.tasks.inputs.images import eight_bit
from wgtorch.writing import replacing

_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".webp": "WEBP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}
_FONTS = (
    # macOS
    "Arial Unicode.ttf",
    "Hiragino Sans GB.ttc",
    "AppleSDGothicNeo.ttc",
    # Windows
    "segoeui.ttf",
    "msyh.ttc",
    "YuGothR.ttc",
    "malgun.ttf",
    "Nirmala.ttc",
    "Nirmala.ttf",
    "LeelawUI.ttf",
    "seguisym.ttf",
    # Linux
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "LiberationSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "NotoSansCJK-VF.ttc",
    "wqy-zenhei.ttc",
    "wqy-microhei.ttc",
    "FreeSerif.ttf",
    "unifont.otf",
)
"""Pillow looks for these among the system's fonts. Its own has little more than ASCII."""


def format_of(path: Path) -> str:
    problem = f"{path}: pictures are written as {', '.join(_FORMATS)}"
    require(path.suffix.lower() in _FORMATS, problem)
    return _FORMATS[path.suffix.lower()]


def write_picture(image: Image.Image, path: Path) -> None:
    kind = format_of(path)
    lossy = kind in ("JPEG", "WEBP")
    lost = kind == "JPEG" and image.has_transparency_data
    require(not lost, f"{path}: a JPEG cannot keep the picture's transparency: use .png")
    require(not (lossy and image.mode == "I;16"), f"{path}: {kind} has only 8 bits: use .png")
    image = image.convert("RGB") if lossy and image.mode == "P" else image
    try:
        with replacing(path) as draft:
            image.save(draft, kind, **({"quality": 95} if lossy else {}))
    except ValueError as error:  # Each format has a largest size.
        raise WgtorchError(f"{path}: {error}") from None


def draw_boxes(source: Any, boxes: Sequence[Any]) -> Image.Image:
    picture = eight_bit(source, "RGB")
    # A new image has none of the file's tags, which may no longer be true of its pixels.
    image = Image.new("RGB", picture.size)
    image.paste(picture)
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 400), 2)
    for box in reversed(boxes):
        hue = zlib.crc32(box.label.encode(errors="replace")) / 2**32
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.55, 1))
        left, top = max(box.left, 0), max(box.top, 0)
        right, bottom = min(box.right, image.width - 1), min(box.bottom, image.height - 1)
        if left <= right and top <= bottom:
            pen.rectangle((left, top, right, bottom), outline=colour, width=line)
            caption, font = legible(f"{' '.join(box.label.split())} {box.score:.0%}")
            font = font.font_variant(size=7 * line)
            length = pen.textlength(caption, font) + 4 * line
            left = max(min(left, image.width - length), 0)
            pen.rectangle((left, top, left + length, top + 10 * line), colour)
            pen.text((left + 2 * line, top + 5 * line), caption, "black", font, anchor="lm")
    return image


def legible(text: str) -> tuple[str, Any]:
    """With the font that has most of it. A character that it lacks is written as `U+732B`."""
    tried = []
    for font in _fonts():
        lacking = {each for each in text if each != " " and _glyph(font, each) == _glyph(font)}
        tried.append((lacking, font))
        if not lacking:
            break
    lacking, font = min(tried, key=lambda each: len(each[0]))
    return "".join(f"U+{ord(each):04X}" if each in lacking else each for each in text), font


def _fonts() -> Iterator[Any]:
    return filter(None, map(_font, (None, *_FONTS)))


@functools.cache
def _font(name: str | None) -> Any:
    with contextlib.suppress(OSError):
        return ImageFont.truetype(name, 16) if name else ImageFont.load_default(16)
    return None


def _glyph(font: Any, character: str = "\U0010ffff") -> bytes:
    """No font has the default, so it shows what this one draws for a character that it lacks."""
    return bytes(font.getmask(character))
