"""Shaders that layers of different shapes share: the shapes are left blank, and come as uniforms.

They are slower than those written for one shape, but few and short, so a driver has them ready
much sooner. A blank is a size that varies, which kernels and accessors already know how to take.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from wgtorch.ops.core import size_text
from wgtorch.ops.core.graph import Kernel, Number
from wgtorch.ops.core.layout import Strided, is_vectorisable
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size, ceil_div, largest, varies
from wgtorch.ops.core.spatial import Axis
from wgtorch.ops.core.value import Value
from wgtorch.ops.gemm import Tile
from wgtorch.ops.resizing import Side

_TILE = Tile(False, 2, 1, 8, 8)
_TILE_FOR_ROWS = Tile(True, 2, 1, 8, 8, depth=2, b_rows=True)
_MOST_QUADS = 4096
"""One invocation would be slow to add up more, and lose accuracy."""
_THREADS = 64
_FLOAT = re.compile(r"^([\d.e+-]+)f$")
_LENGTHS = {
    "reduce.wgsl": ("OUTER", "LENGTH", "STEPS", "INNER", "PARTS"),
    "rows.wgsl": ("ROWS", "LENGTH", "STEPS"),
}
_OF_WINOGRAD = (
    *("TILES", "TILES_DOWN", "TILES_ACROSS", "FIRST_ROW", "FIRST_PIXEL"),
    *("CHANNELS", "LAST_CHANNEL", "OUTPUTS"),
)


def usual(candidates: Mapping[str, Kernel], chosen: str) -> Kernel:
    """Rows and reductions take one size of team, and others the kernel with the fewest loads."""
    names = ("team-32", "block-8", "row", chosen)
    return next(candidates[name] for name in names if name in candidates)


class Blanks:
    """Those of one shader. They are named in order, so that like kernels get the same text."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def filled(self, texts: Iterable[str], symbols: Iterable[Symbol]) -> tuple[int, ...]:
        """What the shader's uniforms come to: numbers, or sizes over the program's own symbols."""
        return tuple(map(size_text.reader(symbols, self._numbers), texts))

    def number(self, number: int, *, least: int = 1, unit: int = 1) -> int:
        """A blank for a multiple of `unit`. One that varies already, or is too small, stays."""
        if varies(number) or number < least:
            return number
        name = f"blank__{len(self._numbers)}"
        self._numbers[name] = number // unit + (least == 0)
        return unit * (Size.of(Symbol(name, 1, 2**31 - 1, 1000)) - (least == 0))

    def operand(self, number: Number) -> Number:
        """Whole numbers are mostly lengths, such as the divisor of a mean."""
        return self.number(number, least=2) if type(number) is int else number

    def value(self, value: Value) -> Value:
        if not value.size:
            return value
        unit = 4 if is_vectorisable(value.layout) else 1
        top, *inner = value.layout
        levels = (top, *(level.collapsed() for level in inner))
        return replace(value, layout=tuple(self._level(level, unit) for level in levels))

    def kernel(self, kernel: Kernel) -> Kernel:
        """Any that is not named here keeps its numbers, and is shared only by layers like it."""
        own = kernel.constants
        match kernel.template:
            case "matmul.wgsl" | "convolution.wgsl":
                return self._product(kernel)
            case "winograd_operands.wgsl" | "winograd_results.wgsl":
                blank = {name: self.number(own[name], least=0) for name in _OF_WINOGRAD}
                axes = {name: self._axis(own[name]) for name in ("down", "across")}
                return _with(kernel, ragged=True, **blank, **axes)
            case "depthwise.wgsl":
                return self._depthwise(kernel)
            # A user's own operator may use its domain where only a constant will do.
            case "each.wgsl" if not own["body"] or own["body"].endswith(".wgsl"):
                groups = kernel.groups * ceil_div(kernel.threads, _THREADS)
                domain = tuple(self.number(length, least=2) for length in own["domain"])
                if own["body"] == "gather.wgsl":
                    kernel = _with(kernel, LENGTH=self.number(own["LENGTH"]))
                if own["body"] == "resize.wgsl":
                    kernel = _with(kernel, sides=[self._side(side) for side in own["sides"]])
                return _with(replace(kernel, groups=groups, threads=_THREADS), domain=domain)
            case "excitation.wgsl":
                lengths = (name for name in own if name.startswith(("LENGTH", "VECTORS", "PARTS")))
                stages = [self._stage(stage) for stage in own["stages"]]
                return _with(kernel, stages=stages, **{n: self.number(own[n]) for n in lengths})
        names = _LENGTHS.get(kernel.template, ())
        return _with(kernel, **{name: self.number(own[name], least=2) for name in names})

    def _level(self, level: Strided, unit: int) -> Strided:
        """What accessors make use of stays: lengths of 1, strides of 0 and 1, and alignment."""
        units = [unit if axis == len(level.shape) else 1 for axis in range(1, len(level.shape) + 1)]
        shape = [self.number(n, least=2, unit=u) for n, u in zip(level.shape, units, strict=True)]
        strides = [
            0 if length == 1 else self.number(stride, least=2, unit=unit)
            for length, stride in zip(level.shape, level.strides, strict=True)
        ]
        return Strided(tuple(shape), tuple(strides), self.number(level.offset, least=0, unit=unit))

    def _axis(self, axis: Axis, *kept: str) -> Axis:
        blank = {
            name: self.number(number, least=0 if name == "padding" else 1)
            for name, number in vars(axis).items()
            if name not in kept
        }
        return replace(axis, **blank)

    def _side(self, side: Side) -> Side:
        def bits(found: re.Match[str]) -> str:
            return f"bitcast<f32>({self.number(int(np.float32(found[1]).view(np.int32)), least=0)})"

        return replace(side, length=self.number(side.length), scale=_FLOAT.sub(bits, side.scale))

    def _stage(self, stage: dict[str, Any]) -> dict[str, Any]:
        steps = [(text, [*map(self.operand, operands)]) for text, operands in stage["steps"]]
        return {**stage, "steps": steps}

    def _product(self, kernel: Kernel) -> Kernel:
        own, problem = kernel.constants, kernel.constants["problem"]
        if largest(problem.quads) <= _MOST_QUADS:
            tile = _TILE_FOR_ROWS if own["tile"].b_rows else _TILE
            groups = tile.groups(problem)
            kernel = _with(replace(kernel, groups=groups, threads=tile.threads), tile=tile)
        names = ("M", "N", "QUADS", "VECTORS", "padded_channels", "padded_outputs")
        blank: dict[str, Any] = {name: self.number(own[name]) for name in names if name in own}
        blank["K"] = self.number(own["K"]) if own["K"] % 4 else 4 * blank["QUADS"]
        for name in ("axes", "results"):
            blank[name] = [self._axis(axis) for axis in own.get(name, ())]
        return _with(kernel, **blank)

    def _depthwise(self, kernel: Kernel) -> Kernel:
        own = kernel.constants
        count = math.prod((own["IMAGES"], own["down"].result, own["across"].result, own["VECTORS"]))
        return _with(
            replace(kernel, groups=ceil_div(count, _THREADS), threads=_THREADS),
            STRIP=1,
            SLICES=1,
            IMAGES=self.number(own["IMAGES"]),
            VECTORS=self.number(own["VECTORS"]),
            down=self._axis(own["down"]),
            across=self._axis(own["across"], "kernel", "dilation"),  # A row of taps is unrolled.
        )


def _with(kernel: Kernel, **constants: Any) -> Kernel:
    return replace(kernel, constants={**kernel.constants, **constants})
