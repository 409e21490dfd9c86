"""The flags that say how a picture becomes an input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from wgtorch.cli.options.panels import Panel
from wgtorch.errors import WgtorchError
from wgtorch.program.metadata import overridden

_option = Panel("Images as inputs")

MeanOption = Annotated[str | None, _option("Subtracted from pixels in 0..1.", "R,G,B")]
StdOption = Annotated[str | None, _option("Divides the pixels after that.", "R,G,B")]
CropOption = Annotated[
    float | None,
    _option("Keep proportions and take this central part. 0 stretches.", "FRACTION"),
]
InterpolationOption = Annotated[
    str | None, _option("nearest, bilinear, bicubic, lanczos, box or hamming.", "NAME")
]


def with_image_options(
    metadata: Mapping[str, Any] | None,
    mean: str | None,
    std: str | None,
    crop: float | None,
    interpolation: str | None,
) -> dict[str, Any]:
    """A program's metadata, with the image settings that flags give in place of its own."""
    given: dict[str, Any] = {}
    for name, text in (("mean", mean), ("std", std)):
        if text is not None:
            try:
                given[name] = [float(number) for number in text.split(",")]
            except ValueError:
                problem = f"--{name} takes numbers such as 0.5 or 0.485,0.456,0.406, not {text!r}"
                raise WgtorchError(problem) from None
    if crop is not None:
        given["crop"] = crop or None
    if interpolation is not None:
        given["interpolation"] = interpolation
    merged = dict(metadata or {})
    if given:
        merged["image"] = overridden(merged.get("image") or {}, given)
    return merged
