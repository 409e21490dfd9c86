"""Depth estimation: a distance for each pixel."""

from __future__ import annotations

from dataclasses import dataclass

from wgtorch.tasks.task import Shape, Task


@dataclass(frozen=True, kw_only=True)
class Depth(Task):
    answer = "depth"
    output = "[batch, 1, height, width]"
    heads = ("ForDepthEstimation",)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0 if len(outputs[0]) == 3 or (len(outputs[0]), *outputs[0][1:2]) == (4, 1) else None
