"""How an image processor prepares pictures, as a record that is proved against it.

A processor's attributes do not say all that it does, and each class reads them in its own way.
So they only suggest candidates. Colours are measured, and the record is the first candidate that
gives the processor's own pixels for sharp pictures of awkward sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.errors import WgtorchError, refusing, require
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.images import MODES, prepare
from wgtorch.tasks.inputs.placement import Span, place, wanted_sides

SIZES = (333, 250), (213, 379), (480, 270), (450, 300), (301, 301), (77, 65), (700, 131)
"""Odd and even margins either way up, a ratio of 3:2 that rounds at a tie, small and long."""
_MORE_SIZES = [(97 + 61 * n, 560 - 43 * n) for n in range(10)]
"""Where the sides follow the picture's, more ways of rounding must be told apart."""
EXACT, CLOSE = 0.05, 2.05
"""In levels of 255. On some CPUs, torch rounds an 8-bit resize in another way."""
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""By Pillow's numbers."""
_RESAMPLERS = (
    ("torch", True),
    ("pillow", True),
    ("float", True),
    ("torch", False),
    ("float", False),
)
_SMALLEST_SAMPLED = 96
"""In a smaller picture, too many pixels are blends of several blocks."""
_LONGEST_PROBED = 1600
_LONGEST_OWN = 1344
_LONGEST_RATIO = 2.5
"""A phone's screen is 2.2 times as long as it is wide, and a cinema's 2.4."""

Process = Callable[[Image.Image], NDArray[Any]]


class Preparation(NamedTuple):
    settings: ImageSettings
    sides: tuple[int, ...] | None
    """The height and width that every picture gets, if there are such."""
    masked: bool = False
    """Whether the processor pads, and says where with a `pixel_mask`."""


def sharp_picture(width: int, height: int, mode: str = "RGB") -> Image.Image:
    """Blocks of colour under noise, so that a shift of one pixel shows at any scale."""
    random = np.random.default_rng([width, height])
    blocks = Image.fromarray(random.integers(0, 192, (13, 17, 3), np.uint8))
    colours = np.asarray(blocks.resize((width, height), Image.Resampling.NEAREST))
    return Image.fromarray(colours + random.integers(0, 64, colours.shape, np.uint8)).convert(mode)


def gap(found: NDArray[Any], expected: NDArray[Any], settings: ImageSettings) -> float:
    """The largest difference between two prepared pictures, in levels of 255."""
    if found.shape != expected.shape:
        return math.inf
    return float((abs(found - expected).max((-1, -2)) * np.abs(settings.std)).max() * 255)


def follow(processor: Any, channels: int = 3, *, resizing: bool = True) -> Preparation:
    """For one of transformers. Where it cannot be followed, the settings say why."""
    if config := getattr(processor, "data_config", None):
        from wgtorch.exporter.sources.timm_models import image_settings

        return Preparation(image_settings(config), tuple(config["input_size"][1:]))
    name, mode = type(processor).__name__, MODES.get(channels, "RGB")
    masks = []

    def process(picture: Image.Image) -> NDArray[Any]:
        with refusing(lambda error: f"{name} fails on a picture alone: {error}"):
            result = processor(picture, return_tensors="pt")
        pixels: Any = result.get("pixel_values") if isinstance(result, Mapping) else None
        shape = list(getattr(pixels, "shape", ()))
        problem = f"{name} does not make one picture of {channels} channels from each"
        require(len(shape) == 4 and shape[:2] == [1, channels], problem)
        masks.append(result.get("pixel_mask"))
        return np.asarray(pixels[0].float())

    def both(sizes: Iterable[tuple[int, int]]) -> list[tuple[Image.Image, NDArray[Any]]]:
        return [(picture := sharp_picture(*size, mode), process(picture)) for size in sizes]

    sides = None
    try:
        pairs = both(SIZES)
        shapes = {expected.shape[1:] for _, expected in pairs}
        sides = shapes.pop() if len(shapes) == 1 else None
        # Antialiasing shows only in a picture that is made smaller, and a limit in one beyond it.
        most = min(max(*pairs[0][1].shape, 0 if sides else _LONGEST_OWN * 5 // 8), _LONGEST_PROBED)
        pairs += both([(most * 5 // 4 | 1, most * 5 // 3 | 1), *([] if sides else _MORE_SIZES)])
        masked = any(mask is not None and not mask.all() for mask in masks)
        colours = _colours(process, processor, mode)
        if not resizing:
            return Preparation(colours, None)
        settings = _first_that_agrees(_candidates(processor, colours, sides), pairs)
        require(settings, f"{name} resizes, pads or recolours them in a way that is not recorded")
        assert settings is not None
        return Preparation(settings, sides, masked)
    except WgtorchError as error:
        return Preparation(ImageSettings(refused=str(error)), sides)


def _colours(process: Process, processor: Any, mode: str) -> ImageSettings:
    """Rescaling, offsets and normalising, however many there are, come to one mean and std."""

    def middle(colour: str) -> NDArray[Any]:
        pixels = process(Image.new("RGB", (301, 301), colour).convert(mode)).astype(np.float64)
        # Padding is all around the picture, or else after it.
        return pixels[:, [0, pixels.shape[1] // 2], [0, pixels.shape[2] // 2]]

    black, white, red = map(middle, ("black", "white", "red"))
    at = abs(white - black).min(0).argmax()
    black, white, red = black[:, at], white[:, at], red[:, at]
    require((white != black).all(), f"{type(processor).__name__} does not keep their colours")
    std = 1 / (white - black)
    mean, bgr = -black * std, bool(((red - black) * std).argmax() == 2)
    return ImageSettings(
        _as_stated(mean, getattr(processor, "image_mean", None)),
        _as_stated(std, getattr(processor, "image_std", None)),
        bgr=bgr,
    )


def _as_stated(measured: NDArray[Any], stated: Any) -> list[float]:
    """The processor's own numbers if they are the measured ones, which have float32's noise."""
    if np.shape(stated) == measured.shape and np.allclose(stated, measured, 1e-5, 1e-7):
        return [float(number) for number in stated]
    return [float(f"{number:.7g}") + 0.0 for number in measured]


def _candidates(
    processor: Any, colours: ImageSettings, sides: Sequence[int] | None
) -> Iterator[list[ImageSettings]]:
    """For each way to place a picture, the ways to resample it. The likelier come first."""
    stated = getattr(processor, "resample", None)
    interpolation = FILTERS[stated] if isinstance(stated, int) else "bilinear"
    colours = replace(colours, interpolation=interpolation)
    resamplers = sorted(_RESAMPLERS, key=lambda each: each[0] != "pillow")
    if getattr(processor, "backend", "pil") != "pil":
        resamplers = list(_RESAMPLERS)
    placements = (
        _into_frame(processor, colours, sides[::-1]) if sides else _unframed(processor, colours)
    )
    for placement in placements:
        yield [replace(colours, resampler=r, antialias=a, **placement) for r, a in resamplers]


def _into_frame(processor: Any, colours: ImageSettings, frame: Sequence[int]) -> Iterator[Any]:
    """Resized, and then cropped or padded to sides that are the same for every picture."""
    size = _size_of(processor)
    yield {}
    targets = [*_targets(size), tuple(frame)]
    for fraction in (getattr(processor, "crop_pct", None), 0.875):
        targets += [(int(w / fraction), int(h / fraction)) for w, h in _targets(size) if fraction]
    rules = [
        {"fit": fit, "rounding": rounding} | _aim(frame, target)
        for fit, rounding in (
            ("cover", "floor"),
            ("stretch", "floor"),
            *itertools.product(["contain"], ("floor", "half-up", "even")),
            ("cover", "even"),
        )
        for target in dict.fromkeys(targets)
    ]
    rules += [{"fit": "own"}, *_edges(size)]
    for fill, align, rule in itertools.product(_fills(colours), ("floor", "start", "even"), rules):
        yield rule | {"align": align, "fill": fill}


def _unframed(processor: Any, colours: ImageSettings) -> Iterator[dict[str, Any]]:
    """The input's sides follow the picture's."""
    size = _size_of(processor)
    names = ("ensure_multiple_of", "size_divisor")
    steps = [n for name in names if isinstance(n := getattr(processor, name, None), int) and n > 1]
    rules = [rule | {"longest": rule["edges"][1]} for rule in _edges(size)]
    for fit, target in itertools.product(("closest", "cover", "contain"), _targets(size)):
        longest = max(target) * (1 if fit == "contain" else _LONGEST_RATIO)
        rules.append({"fit": fit, "size": target, "longest": int(longest)})
    rules.append({"fit": "own", "longest": _LONGEST_OWN})
    for rule, rounding in itertools.product(rules, ("floor", "even", "half-up", "ceil")):
        for multiple in (1, *steps, 16):
            yield rule | {"rounding": rounding, "multiple": multiple}
        for pad, align, fill in itertools.product(steps, ("floor", "start"), _fills(colours)):
            yield rule | {"rounding": rounding, "pad": pad, "align": align, "fill": fill}


def _fills(colours: ImageSettings) -> list[Sequence[float]]:
    """Padding is black, or 0 once normalised, or the level that is nearly that."""
    return [(0.0,), colours.mean, [int(255 * each) / 255 for each in colours.mean]]


def _size_of(processor: Any) -> dict[str, int]:
    size = getattr(processor, "size", None)
    pairs = dict(size).items() if hasattr(size, "get") else ()  # type: ignore[arg-type]
    return {name: length for name, length in pairs if isinstance(length, int) and length > 0}


def _targets(size: dict[str, int]) -> list[tuple[int, int]]:
    names = [("width", "height"), ("max_width", "max_height")]
    names += [(edge, edge) for edge in ("shortest_edge", "longest_edge")]
    return [(size[w], size[h]) for w, h in names if w in size and h in size]


def _edges(size: dict[str, int]) -> list[dict[str, Any]]:
    edges = [size.get("shortest_edge"), size.get("longest_edge")]
    return [{"fit": "cover", "edges": edges}] if all(edges) else []


def _aim(frame: Sequence[int], target: Sequence[int]) -> dict[str, Any]:
    """As a `crop` where one says it, so that the target follows an input of other sides."""
    ratio = frame[0] / target[0]
    for crop in (ratio, math.nextafter(ratio, 0)):
        if 0.01 <= crop <= 2 and [math.floor(side / crop) for side in frame] == list(target):
            return {"crop": crop}
    return {"size": target}


def _plausible(
    picture: Image.Image, expected: NDArray[Any], spans: Sequence[Span], settings: ImageSettings
) -> bool:
    """Whether a grid of points has about the right colours, which takes no resizing to tell."""
    if min(span.resized for span in spans) < _SMALLEST_SAMPLED:
        return True
    xs, ys = (np.linspace(0, span.length - 1, 40).astype(int) for span in spans)
    x, y = (
        np.floor((points + span.offset + 0.5) * side / span.resized).astype(int)
        for points, span, side in zip((xs, ys), spans, picture.size, strict=True)
    )
    inside = ((y >= 0) & (y < picture.height))[:, None] & (x >= 0) & (x < picture.width)
    ours = np.atleast_3d(np.asarray(picture)).take(y, 0, mode="clip").take(x, 1, mode="clip") / 255
    ours = np.where(inside[..., None], ours[..., :: -1 if settings.bgr else 1], settings.fill)
    theirs = expected[:, ys[:, None], xs].transpose(1, 2, 0) * settings.std + settings.mean
    return bool(np.quantile(abs(ours - theirs), 0.85) < 0.2)


def _first_that_agrees(
    candidates: Iterator[list[ImageSettings]], pairs: Sequence[tuple[Image.Image, NDArray[Any]]]
) -> ImageSettings | None:
    def worst(settings: ImageSettings, limit: float) -> float:
        most = 0.0
        for picture, expected in pairs:
            ours = prepare(picture, expected.shape, settings).pixels
            if (most := max(most, gap(ours, expected, settings))) > limit:
                break
        return most

    tried, close = set(), None
    for ways in candidates:
        first = ways[0]
        frames = [list(expected.shape[:0:-1]) for _, expected in pairs]
        if first.longest and frames != [wanted_sides(p.size, first)[1] for p, _ in pairs]:
            continue
        spans = [place(p.size, frame, first) for (p, _), frame in zip(pairs, frames, strict=True)]
        padded = any(len(span.shown) < span.length for span in itertools.chain(*spans))
        # Many candidates come to the same, and most are far out with any resampler.
        if (outcome := repr((spans, padded and list(first.fill)))) in tried:
            continue
        tried.add(outcome)
        if not _plausible(*pairs[0], spans[0], first):
            continue
        for way in ways:
            if (levels := worst(way, EXACT if close else CLOSE)) <= EXACT:
                return way
            close = close or (way if levels <= CLOSE else None)
    return close
