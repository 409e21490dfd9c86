"""Where a picture lands in a model's input.

Each rule keeps the order of its library's arithmetic, since a pixel more shifts every score.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.sizes import largest, smallest, symbols_of, value_at, varies
from wgtorch.program.metadata import ImageSettings

_LARGEST_RESIZE = 2**27
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "even": round,
    "half-up": lambda x: math.floor(x + 0.5),
    "ceil": math.ceil,
}


class Span(NamedTuple):
    """The input is `length` long. It starts at `offset` in the picture, once that is `resized`."""

    length: int
    resized: int
    offset: int

    @property
    def shown(self) -> range:
        """The pixels of the resized picture that are in the input."""
        return range(max(self.offset, 0), min(self.offset + self.length, self.resized))

    @property
    def filled(self) -> slice:
        """Where they are in the input. The rest is padding."""
        return slice(self.shown.start - self.offset, self.shown.stop - self.offset)


def place(
    own: Sequence[int], allowed: Sequence[int], settings: ImageSettings, name: str = "the image"
) -> list[Span]:
    """Across and then down, for a picture's `own` sides and an input's, which may vary."""
    free = all(map(varies, allowed))
    if settings.longest:
        resized, wanted = wanted_sides(own, settings)
        frame = _nearest_size(wanted, allowed)
        if frame != wanted:
            problem = f"the model's processor makes this picture {wanted[0]} x {wanted[1]}"
            ranges = " by ".join(f"{smallest(each)} to {largest(each)}" for each in allowed)
            short = any(side < smallest(each) for side, each in zip(wanted, allowed, strict=True))
            require(
                not (free and (short or max(wanted) > settings.longest)),
                f"{problem}, and the program takes {ranges}: crop or resize the picture, or "
                "export the model with a wider --size",
            )
            resized = frame  # The user has chosen other sides than the processor's.
    elif varies(*allowed):
        wanted = _within_edges(own, settings) if settings.edges else list(own)
        frame = _nearest_size(wanted, allowed)
        if free and frame != wanted and not settings.edges:
            problem = f"{name} is {own[0]} x {own[1]}, which the program does not take"
            warnings.warn(f"{problem}: it is resized to {frame[0]} x {frame[1]}", stacklevel=4)
        # A margin is cropped to fill a fixed frame well, and this frame is the picture's own.
        resized = _resized(own, frame, ImageSettings(crop=settings.crop))
    else:
        frame = list(allowed)
        target = settings.size or [max(math.floor(n / (settings.crop or 1)), 1) for n in frame]
        resized = _resized(own, target, settings if settings.fit else replace(settings, edges=None))
    problem = f"it would have to be resized to {resized[0]} x {resized[1]}, which is too large"
    require(math.prod(resized) <= _LARGEST_RESIZE, problem)
    return [Span(n, r, _offset(r - n, settings)) for n, r in zip(frame, resized, strict=True)]


def wanted_sides(own: Sequence[int], settings: ImageSettings) -> tuple[list[int], list[int]]:
    """Where the input's sides follow the picture: those that it is resized to, and padded to."""
    resized = _resized(own, settings.size or own, settings)
    return resized, [-(-side // settings.pad) * settings.pad for side in resized]


def _offset(margin: int, settings: ImageSettings) -> int:
    if settings.align == "start":
        return 0
    # Where torchvision pads, it rounds down. A record with no `fit` never did.
    even = settings.align == "even" and (margin > 0 or not settings.fit)
    return round(margin / 2) if even else int(margin / 2)


def _resized(own: Sequence[int], target: Sequence[int], settings: ImageSettings) -> list[int]:
    fit = settings.fit or ("cover" if settings.crop else "stretch")
    (width, height), (wide, tall) = own, target
    across, down = wide / width, tall / height
    exact: Sequence[float]
    if settings.edges:
        exact = _within_edges(own, settings)
    elif fit in ("own", "stretch"):
        exact = own if fit == "own" else target
    elif fit == "closest":
        exact = [side * (across if abs(1 - across) < abs(1 - down) else down) for side in own]
    elif settings.rounding == "even":
        ratio = (min if fit == "cover" else max)(width / wide, height / tall)
        exact = [side / ratio for side in own]
    elif fit == "contain":
        exact = [side * min(across, down) for side in own]
    elif width * tall <= height * wide:
        exact = wide, wide * height / width
    else:
        exact = tall * width / height, tall
    if settings.rounding == "ceil":  # Processors take whole pixels first.
        exact = [math.floor(side) for side in exact]
    rounded, step = _ROUNDINGS[settings.rounding], settings.multiple
    return [max(rounded(side / step), 1) * step for side in exact]


def _within_edges(own: Sequence[int], settings: ImageSettings) -> list[int]:
    assert settings.edges is not None
    (shortest, longest), (short, long), tall = settings.edges, sorted(own), own[0] < own[1]
    wanted = longest * short / long if long / short * shortest > longest else shortest
    # YOLOS, which rounds down to a multiple, makes this exception only for wide pictures.
    yolos = settings.multiple > 1 and settings.rounding == "floor"
    if round(wanted) == short and not (tall and yolos):
        return list(own)
    short, long = max(round(wanted), 1), int(wanted * long / short)
    return [short, long] if tall else [long, short]


def _nearest_size(own: Sequence[int], allowed: Sequence[int]) -> list[int]:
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
    return [value_at(length, point) for length in allowed]
