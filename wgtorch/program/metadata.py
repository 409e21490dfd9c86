"""The parts of a program's metadata that say how its inputs are prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from wgtorch.errors import require
from wgtorch.program.messages import brief

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")


@dataclass(frozen=True)
class ImageSettings:
    """Pixels are scaled to 0..1, then become `(pixel - mean) / std`.

    With `crop`, the image keeps its proportions: it is resized to cover the input's size divided
    by `crop`, and the centre is taken, as timm and torchvision do. Without, it is stretched.
    Where the input's sides vary, `edges` are what the shorter becomes, and the most for the longer.
    """

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    crop: float | None = None
    interpolation: str = "bilinear"
    edges: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, numbers in (("mean", self.mean), ("std", self.std)):
            listed = isinstance(numbers, list | tuple) and numbers and all(map(_real, numbers))
            require(listed, f"{name} must be a list of numbers, not {brief(numbers)}")
        require(0 not in self.std, "std cannot be 0")
        fraction = self.crop is None or (_real(self.crop) and 0.01 <= self.crop <= 2)
        require(fraction, f"crop must be a fraction such as 0.875, not {brief(self.crop)}")
        choices = f"one of {', '.join(INTERPOLATIONS)}, not {brief(self.interpolation)}"
        require(self.interpolation in INTERPOLATIONS, f"interpolation must be {choices}")
        pair = isinstance(self.edges, list | tuple) and len(self.edges) == 2
        whole = pair and all(isinstance(edge, int) and edge > 0 for edge in self.edges or ())
        require(self.edges is None or whole, f"edges must be two lengths, not {brief(self.edges)}")

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any] | None) -> ImageSettings:
        image = (metadata or {}).get("image") or {}
        require(isinstance(image, Mapping), f"expected an object, not {brief(image)}")
        names = [field.name for field in fields(ImageSettings)]
        return ImageSettings(**{name: image[name] for name in names if image.get(name) is not None})


def _real(number: object) -> bool:
    return isinstance(number, int | float) and abs(number) < 1e30
