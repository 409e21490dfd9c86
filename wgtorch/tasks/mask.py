"""Semantic segmentation: a class for each pixel."""

from __future__ import annotations

from dataclasses import dataclass

from wgtorch.tasks.task import Shape, Task


@dataclass(frozen=True, kw_only=True)
class Mask(Task):
    answer = "mask"
    output = "[batch, classes, height, width]"
    heads = ("ForSemanticSegmentation",)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0 if len(outputs[0]) in (3, 4) else None
