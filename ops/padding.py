"""Padding by reflection and by replication. Circular padding arrives as slices and copies."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.spatial import channels_first, channels_last
from wgtorch.ops.core.value import Value


def pad(mode: str, sides: int, graph: Graph, x: Value, amounts: Sequence[int]) -> Value:
    """`amounts` has a pair for each side, from the last. A negative one crops."""
    image = channels_last(x, sides)
    require(len(amounts) == 2 * sides, f"expected {2 * sides} amounts of padding")
    lengths, before, after = image.shape[1:-1], amounts[-2::-2], amounts[::-2]
    padded = []
    for length, first, last in zip(lengths, before, after, strict=True):
        limit = length if mode == "reflection" else 2**28
        fits = all(-(2**28) < n < limit for n in (first, last)) and first + length + last > 0
        require(fits, f"cannot pad a side of {length} with {first} and {last} by {mode}")
        padded.append(first + length + last)
    shape = (image.shape[0], *padded, image.shape[-1])
    constants = {"mode": mode, "lengths": lengths, "before": before, "vector": shape[-1] != 1}
    kernel = each("direct", "pad_edges.wgsl", shape, 0, **constants)
    return channels_first(graph.launch("pad_edges", [kernel], {"x": image}, shape, x.dtype), x.rank)


for _mode in ("reflection", "replication"):
    for _sides in (1, 2, 3):
        _register = operator(
            f"aten.{_mode}_pad{_sides}d.default",
            "Tensor self, int[] padding",
            traits="moves homogeneous",
        )
        _register(functools.partial(pad, _mode, _sides))
