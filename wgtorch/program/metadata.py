"""Reading a program's metadata, and the part of it that says how pictures are prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import msgspec

from wgtorch.errors import WgtorchError, require
from wgtorch.program.messages import brief

_T = TypeVar("_T")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
_CHOICES = {
    "interpolation": INTERPOLATIONS,
    "fit": (None, "stretch", "cover", "contain", "closest", "own"),
    "rounding": ("floor", "even", "half-up", "ceil"),
    "align": ("even", "floor", "start"),
    "resampler": ("pillow", "torch", "float"),
    "antialias": (True, False),
    "bgr": (True, False),
}
_OUTER = ("mean", "std", "crop", "interpolation", "edges")
_INNER = "preparation"
"""Holds the other settings, apart from keys that a program's author may have put beside those."""
_PLACEMENT = ("fit", "size", "rounding", "multiple", "pad", "longest")


@dataclass(frozen=True)
class ImageSettings:
    """A picture is resized, then cropped or padded to the input's sides, then normalised.

    Pixels are scaled to 0..1, and become `(pixel - mean) / std`. Pairs are width and height.
    """

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    crop: float | None = None
    """The picture is fitted to the input's sides divided by this."""
    interpolation: str = "bilinear"
    edges: Sequence[int] | None = None
    """What the shorter side becomes, and the most for the longer, as detectors have it."""

    fit: str | None = None
    """To `stretch` to the target, `cover` it, be contained in it, take whichever of those two
    scales is `closest` to 1, or keep its `own` size. By default a crop covers, and none stretches.
    """
    size: Sequence[int] | None = None
    """The target, where it does not follow from the input's sides."""
    rounding: str = "floor"
    multiple: int = 1
    """The resized sides are rounded to a multiple of this."""
    longest: int | None = None
    """Says that the input's sides are the resized picture's, which may be up to this long."""
    pad: int = 1
    """Such sides are padded to a multiple of this."""
    align: str = "even"
    """Half of an odd margin goes to the `even` number or the `floor`. `start` is the top left."""
    fill: Sequence[float] = (0.0,)
    """The padding's colour, from 0 to 1."""
    resampler: str = "pillow"
    """Whose arithmetic: Pillow's or torch's on 8 bits, or `float` with no rounding."""
    antialias: bool = True
    bgr: bool = False
    """Blue is first, in `mean`, `std` and `fill` too."""
    refused: str | None = None
    """Why no picture can be prepared as the model's own library does it."""

    def __post_init__(self) -> None:
        for name in ("mean", "std", "fill"):
            numbers = getattr(self, name)
            listed = isinstance(numbers, list | tuple) and numbers and all(map(_real, numbers))
            require(listed, f"{name} must be a list of numbers, not {brief(numbers)}")
        require(0 not in self.std, "std cannot be 0")
        fraction = self.crop is None or (_real(self.crop) and 0.01 <= self.crop <= 2)
        require(fraction, f"crop must be a fraction such as 0.875, not {brief(self.crop)}")
        for name, choices in _CHOICES.items():
            known, value = ", ".join(str(c) for c in choices if c is not None), getattr(self, name)
            require(value in choices, f"{name} must be one of {known}, not {brief(value)}")
        for name in ("edges", "size"):
            pair = getattr(self, name)
            whole = isinstance(pair, list | tuple) and len(pair) == 2 and all(map(_length, pair))
            require(pair is None or whole, f"{name} must be two lengths, not {brief(pair)}")
        for name in ("multiple", "pad", "longest"):
            step = getattr(self, name)
            require(step is None or _length(step), f"{name} must be a length, not {brief(step)}")
        require(isinstance(self.refused, str | None), "refused must be a reason, as text")

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any] | None) -> ImageSettings:
        image = (metadata or {}).get("image") or {}
        require(isinstance(image, Mapping), f"expected an object, not {brief(image)}")
        inner = image[_INNER] if isinstance(image.get(_INNER), Mapping) else {}
        names = (field.name for field in fields(ImageSettings))
        given = {name: (image if name in _OUTER else inner).get(name) for name in names}
        if not isinstance(given["edges"], list | tuple):  # Version 1 left this key free.
            given["edges"] = None
        stated: Any = {name: value for name, value in given.items() if value is not None}
        return ImageSettings(**stated)

    def as_metadata(self) -> dict[str, Any]:
        own = {n: list(v) if isinstance(v, tuple) else v for n, v in vars(self).items()}
        outer = () if self.refused else _OUTER if self.edges else _OUTER[:-1]
        inner = {_INNER: {name: own[name] for name in self._inner()}} if self._inner() else {}
        return {"image": {name: own[name] for name in outer} | inner}

    @property
    def needs_version_3(self) -> bool:
        """An older reader passes over keys that it does not know, and would make other pixels."""
        return bool(self._inner())

    def whole(self) -> ImageSettings:
        """For an answer that is laid over the picture: only a stated `fit` may crop it."""
        return self if self.fit else replace(self, crop=None)

    def check(self, channels: int) -> None:
        """Refuse to prepare pictures for an input of so many channels, if that cannot be done."""
        require(
            not self.refused,
            f"this program cannot prepare pictures, because {self.refused}. Give it arrays that "
            "the model's own library prepared, or say how with --mean, --std and --crop",
        )
        for name in ("mean", "std", "fill"):
            count = len(getattr(self, name))
            require(count in (1, channels), f"{name} has {count} numbers, for {channels} channels")

    def _inner(self) -> list[str]:
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return [name for name in changed if name not in _OUTER]


def overridden(image: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Image settings with a user's in their place. A `crop` replaces how the picture is fitted."""
    merged = {**image, **given}
    if isinstance(inner := merged.get(_INNER), Mapping):
        # Where pictures are refused no mean or std is recorded, so a crop alone is not enough.
        dropped = ["refused"] if given.keys() & {"mean", "std"} else []
        dropped += _PLACEMENT if "crop" in given else ()
        merged[_INNER] = {name: value for name, value in inner.items() if name not in dropped}
    return merged


def converted(document: Any, kind: type[_T], what: str) -> _T:
    """JSON as a dataclass, or an error that starts with `what`."""
    try:
        found: _T = _with_defaults(msgspec.convert(document, kind))
    except msgspec.ValidationError as error:
        raise WgtorchError(f"{what}: {error}") from None
    return found


def _with_defaults(record: Any) -> Any:
    """msgspec leaves a field that an older file lacks to the class, where `vars` misses it."""
    if not is_dataclass(record):
        return record
    own = {each.name: _with_defaults(getattr(record, each.name)) for each in fields(record)}
    return replace(record, **own)  # type: ignore[type-var]


def _real(number: object) -> bool:
    return isinstance(number, int | float) and abs(number) < 1e30


def _length(number: object) -> bool:
    return isinstance(number, int) and 0 < number < 2**31
