"""Max and average pooling, fixed and adaptive, over one to three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import largest, minimum
from wgtorch.ops.core.spatial import channels_first, channels_last, per_axis
from wgtorch.ops.core.target import LOOP_BUDGET
from wgtorch.ops.core.value import Value

JOINT_TAPS = 256
"""A larger window is pooled one axis at a time, which is less work in shorter loops."""


@dataclass(frozen=True)
class Window:
    """How `count` windows cover an axis of `length`. None reads more than `taps` elements."""

    length: int
    count: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    adaptive: bool = False


def _fixed_windows(
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Window]:
    rank = x.rank - 2
    windows = []
    for length, taps, step, margin, spacing in zip(
        x.shape[1:-1],
        per_axis("kernel_size", kernel, rank, 1),
        per_axis("stride", stride or kernel, rank, 1),
        per_axis("padding", padding, rank, 0),
        per_axis("dilation", dilation, rank, 1),
        strict=True,
    ):
        require(margin <= taps // 2, "padding must be at most half the kernel size")
        reach = (taps - 1) * spacing + 1
        count = (length + 2 * margin - reach + (step - 1) * ceil_mode) // step + 1
        if ceil_mode:  # No window starts in the padding after the end.
            count = minimum(count, (length + margin - 1) // step + 1)
        require(count > 0, f"a window of {reach} does not fit a side of {length}")
        windows.append(Window(length, count, taps, step, margin, spacing))
    return windows


def _adaptive_windows(x: Value, size: Sequence[int]) -> list[Window]:
    windows = []
    for length, count in zip(x.shape[1:-1], per_axis("size", size, x.rank - 2, 0), strict=True):
        if count == 0 or length % count == 0:
            taps = length // count if count else 1
            windows.append(Window(length, count, taps, taps))
        else:
            require((length + 1) * count < 2**31, f"cannot pool a side of {length} to {count}")
            windows.append(Window(length, count, length // count + 2, adaptive=True))
    return windows


def _passes(windows: list[Window]) -> list[list[Window]]:
    """The windows of each launch. Going from the last axis keeps torch's choice among ties."""
    if math.prod(largest(window.taps) for window in windows) <= JOINT_TAPS:
        return [windows]
    return [
        [Window(w.length, w.length) for w in windows[:axis]]
        + [windows[axis]]
        + [Window(w.count, w.count) for w in windows[axis + 1 :]]
        for axis in reversed(range(len(windows)))
    ]


def _launch(
    graph: Graph, kind: str, inputs: dict[str, Value], windows: list[Window], **constants: Any
) -> Value:
    x = inputs["x"]
    shape = (x.shape[0], *(window.count for window in windows), x.shape[-1])
    taps = math.prod(window.taps for window in windows)
    trips = math.prod(largest(window.taps) + 2 for window in windows if window.taps != 1)
    require(trips <= LOOP_BUDGET, f"a pooling window may be at most {LOOP_BUDGET - 2} long")
    constants |= {"kind": kind, "windows": windows, "floats": x.is_float, "vector": True}
    kernel = each("direct", "pool.wgsl", shape, trips, **constants)
    dtype = "int64" if kind == "argmax" else x.dtype
    flops = math.prod(shape) * taps
    return graph.launch(f"{kind}_pool", [kernel], inputs, shape, dtype, flops=flops)


def _maximum(graph: Graph, x: Value, windows: list[Window], rank: int) -> list[Value]:
    """The greatest element of each window, and its row-major position in the plane."""
    require(x.dtype != "bool", "cannot pool bools")
    inputs = {"x": x}
    for step in _passes(windows):
        inputs = {
            "x": _launch(graph, "max", {"x": inputs["x"]}, step),
            "positions": _launch(graph, "argmax", inputs, step, traced=len(inputs) > 1),
        }
    return [channels_first(result, rank) for result in inputs.values()]


def _average(
    graph: Graph, x: Value, windows: list[Window], count_padding: bool, divisor: int | None
) -> Value:
    require(x.is_float, "average pooling takes floats")
    require(divisor != 0, "the divisor must not be zero")
    for step in _passes(windows):
        constants = {"count_padding": count_padding, "divisor": divisor}
        x = _launch(graph, "average", {"x": x}, step, **constants)
        divisor = divisor and 1
    return x


def max_pool(
    sides: int,
    graph: Graph,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Value]:
    image = channels_last(x, sides)
    windows = _fixed_windows(image, kernel, stride, padding, dilation, ceil_mode)
    return _maximum(graph, image, windows, x.rank)


def adaptive_max_pool(sides: int, graph: Graph, x: Value, size: Sequence[int]) -> list[Value]:
    image = channels_last(x, sides)
    return _maximum(graph, image, _adaptive_windows(image, size), x.rank)


def average_pool(
    sides: int,
    graph: Graph,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    image = channels_last(x, sides)
    windows = _fixed_windows(image, kernel, stride, padding, [1], ceil_mode)
    return channels_first(_average(graph, image, windows, count_padding, divisor), x.rank)


def adaptive_average_pool(sides: int, graph: Graph, x: Value, size: Sequence[int]) -> Value:
    image = channels_last(x, sides)
    windows = _adaptive_windows(image, size)
    return channels_first(_average(graph, image, windows, False, None), x.rank)


_FIXED = "Tensor self, int[] kernel_size, int[] stride=[], int[] padding=[0]"
_MAX = f"{_FIXED}, int[] dilation=[1], bool ceil_mode=False"
_AVERAGE = f"{_FIXED}, bool ceil_mode=False, bool count_include_pad=True"
_ADAPTIVE = "Tensor self, int[] output_size"


def _plane(sides: int, *arguments: Any) -> range:
    return range(-sides, 0)


_averaging = functools.partial(operator, traits="relative homogeneous")

_averaging("aten.avg_pool1d.default", _AVERAGE)(functools.partial(average_pool, 1))
_averaging("aten.adaptive_avg_pool1d.default", _ADAPTIVE)(
    functools.partial(adaptive_average_pool, 1)
)
for _sides in (2, 3):
    _along = functools.partial(_plane, _sides)
    _choosing = functools.partial(operator, traits="exact homogeneous", along=_along)
    for _kind, _name, _signature, _lowering in (
        (_choosing, "max_pool{}d_with_indices", _MAX, max_pool),
        (_choosing, "adaptive_max_pool{}d", _ADAPTIVE, adaptive_max_pool),
        (_averaging, "avg_pool{}d", f"{_AVERAGE}, int? divisor_override=None", average_pool),
        (_averaging, "_adaptive_avg_pool{}d", _ADAPTIVE, adaptive_average_pool),
    ):
        _register = _kind(f"aten.{_name.format(_sides)}.default", _signature)
        _register(functools.partial(_lowering, _sides))
