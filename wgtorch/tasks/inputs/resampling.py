"""Resizing as torch does it, without torch, in blocks so that memory stays small.

Pillow and torch have the same filters. On 8 bits they round the weights differently, which moves
some pixels by a level or two, and they pick different nearest pixels at a tie.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.placement import Span

if TYPE_CHECKING:
    from PIL.Image import Image

_STRIP_PIXELS = 2**18


def _cubic(x: NDArray[Any], a: float = -0.5) -> Any:
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)


_FILTERS: dict[str, tuple[float, Callable[[NDArray[Any]], NDArray[Any]]]] = {
    "box": (0.5, np.ones_like),
    "bilinear": (1, lambda x: 1 - x),
    "hamming": (1, lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x))),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}
"""Each one's reach, and its weights within that."""


class Block(NamedTuple):
    """Along one axis, `result[made] = weights @ source[read]`."""

    made: slice
    read: slice
    weights: NDArray[np.float64]


def taps(
    own: int, resized: int, interpolation: str, *, antialias: bool
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each pixel of the result, the pixels that it reads and their weights."""
    pitch, centres = own / resized, np.arange(resized)[:, None] + 0.5
    if interpolation == "nearest":
        nearest = (centres * float(np.float32(pitch)) - 0.5).astype(np.float32) + 0.5
        return nearest.astype(int).clip(0, own - 1), np.ones((resized, 1))
    (reach, weight), spread = _FILTERS[interpolation], max(pitch, 1) if antialias else 1
    centres = centres * pitch
    first = np.floor(centres - reach * spread + 0.5).astype(int)
    pixels = first + np.arange(math.ceil(2 * reach * spread) + 1)
    x = (pixels - centres + 0.5) * (1 / spread)
    inside = (-reach < x) & (x <= reach)
    if antialias:  # What lies past the edge is left out. Otherwise the edge is repeated.
        inside &= (pixels >= 0) & (pixels < own)
    sharper = interpolation == "bicubic" and not antialias
    weights = np.where(inside, _cubic(abs(x), -0.75) if sharper else weight(abs(x)), 0)
    pixels = pixels.clip(0, own - 1)
    for tap in range(0 if antialias else pixels.shape[1] - 1, 0, -1):
        again = pixels[:, tap] == pixels[:, tap - 1]
        weights[again, tap - 1] += weights[again, tap]
        weights[again, tap] = 0
    return pixels, weights / weights.sum(1, keepdims=True)


def fixed_point(weights: NDArray[Any]) -> tuple[int, NDArray[Any]]:
    """On 8 bits, torch's weights are whole numbers of 16 bits, with so many after the point."""
    most = weights.max()
    bits = next((n for n in range(22) if most * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    return bits, np.trunc(weights * 2**bits + np.copysign(0.5, weights))


def blocks(pixels: NDArray[Any], weights: NDArray[Any], count: int) -> Iterator[Block]:
    """Taps as dense matrices, for `count` pixels of the result each."""
    for start in range(0, len(pixels), count):
        read = pixels[made := slice(start, min(start + count, len(pixels)))]
        dense = np.zeros((len(read), read.max() + 1 - read.min()))
        np.add.at(dense, (np.arange(len(read))[:, None], read - read.min()), weights[made])
        yield Block(made, slice(read.min(), read.max() + 1), dense)


def resample(image: Image, spans: Sequence[Span], settings: ImageSettings) -> NDArray[Any]:
    """The part of the resized picture that the spans show, as height x width x channels."""
    if settings.resampler == "pillow":
        from PIL.Image import Resampling

        sides = spans[0].resized, spans[1].resized
        if image.size != sides:
            image = image.resize(sides, Resampling[settings.interpolation.upper()])
        x, y = (span.shown for span in spans)
        return np.atleast_3d(np.asarray(image.crop((x.start, y.start, x.stop, y.stop))))
    whole = settings.resampler == "torch" and image.mode != "F"
    across, down = (
        _pass(own, span, settings, whole=whole) for own, span in zip(image.size, spans, strict=True)
    )
    rows = max(_STRIP_PIXELS // max(image.width, spans[0].length), 1)
    strips = (
        np.atleast_3d(np.asarray(image.crop((0, top, image.width, min(top + rows, image.height)))))
        for top in range(0, image.height, rows)
    )
    narrowed = np.concatenate([across(strip.swapaxes(0, 1)).swapaxes(0, 1) for strip in strips])
    return down(narrowed)


def _pass(
    own: int, span: Span, settings: ImageSettings, *, whole: bool
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Along the first axis. With `whole`, weights have 16 bits, and results 8."""
    pixels, weights = taps(own, span.resized, settings.interpolation, antialias=settings.antialias)
    if whole:
        bits, weights = fixed_point(weights)
        weights /= 2**bits
    shown = slice(span.shown.start, span.shown.stop)
    matrices = list(blocks(pixels[shown], weights[shown], 16))

    def apply(source: NDArray[Any]) -> NDArray[Any]:
        result = np.empty((len(span.shown), *source.shape[1:]), np.uint8 if whole else np.float32)
        for made, read, dense in matrices:
            sums = np.tensordot(dense, source[read].astype(np.float64, order="C"), 1)
            result[made] = np.floor(sums + 0.5).clip(0, 255) if whole else sums
        return result

    return apply


def tiles(
    own: Sequence[int], size: Sequence[int], interpolation: str
) -> Iterator[tuple[Block, Block]]:
    """Across and down, for each tile of a map that `torch.nn.functional.interpolate` resizes."""
    across, down = (
        list(blocks(*taps(*lengths, interpolation, antialias=False), 128))
        for lengths in zip(own, size, strict=True)
    )
    return itertools.product(across, down)
