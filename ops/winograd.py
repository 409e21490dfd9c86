"""Winograd's F(4x4, 3x3): a wide 3x3 convolution in a quarter of the multiplications.

Tiles of the input and the filters are transformed, multiplied position by position as one batched
product, and transformed back. All of that is in float32, since the transforms magnify rounding.
The filters are transformed in each run: stored so, they would take eight times their memory.

A transform mixes a whole tile, so an infinity, or the rounding of one huge pixel, would reach
results whose windows do not hold it. One more position in the product finds such tiles, and the
last kernel computes them directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wgtorch.ops import gemm
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.pieces import Pieces
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.core.spatial import Axis
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.value import Block, Value

FAMILY = "winograd"
"""In a target's `choices`, a kernel's name forces the method wherever it can run. `off` bars it."""
SIZE = 4
"""The side of a tile of results. Its pixels have a side of 6."""
POSITIONS = (SIZE + 2) ** 2 + 1
SPREAD = 2**11
"""Over the root of the channels: how much larger a tile's peak may be than its faintest window's.

Rounding then leaks about 2^-13 of a result, a quarter of what storing it as float16 costs.
"""
MOST_BYTES = 2**28
"""For the transformed operands, and for their products. A larger convolution is done in pieces."""
_POINTS = 0, 2 / 3, -2 / 3, 3 / 2, -3 / 2
"""These magnify rounding less than the usual 0, ±1 and ±2."""
_DISPATCH_CYCLES = 10_000
"""What a transform takes at least: most of it is fetching its unrolled code."""
_LEAST_GAIN = 8000
"""Cycles. Fewer would not repay compiling three shaders for one."""
_MANY = 2**18
"""Products at one position. With more, whole tiles are enough to keep a large GPU busy."""
_THREADS = 64
_LARGEST_TILE = max(gemm.TILES, key=lambda tile: tile.height * tile.width)


def _powers(count: int) -> Any:
    """Evaluates a polynomial of `count` terms at each point, and at infinity."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _sums(matrix: Any) -> list[str]:
    """Each row's product in WGSL, with values named #0, #1 and so on."""
    terms = ([f"{factor:.9g} * #{n}" for n, factor in enumerate(row) if factor] for row in matrix)
    return [" + ".join(each) for each in terms]


_TRANSFORMS = {
    "of_pixels": _sums(np.linalg.inv(_powers(SIZE + 2)).T.round(12)),
    "of_taps": _sums(_powers(3)),
    "of_products": _sums(_powers(SIZE).T),
    "product_factors": _powers(SIZE).tolist(),
}
"""Toom-Cook multiplication, transposed: `of_products @ ((of_taps @ w) * (of_pixels @ x))`."""


def convolve(graph: Graph, x: Value, weight: Value, axes: Sequence[Axis]) -> Value | None:
    """x is [image, y, x, channel], and the weight [group, y, x, channel, output channel].

    The result is [pixel, output channel], or None if the ordinary kernel must or should do it.
    """
    plain = [(axis.kernel, axis.stride, axis.dilation) for axis in axes] == [(3, 1, 1)] * 2
    if not (plain and graph.in_half and weight.is_constant and weight.shape[0] == 1):
        return None
    if varies(*x.shape, *(axis.result for axis in axes)) or min(a.result for a in axes) < SIZE:
        return None
    weight = weight.reshape(weight.shape[1:])
    if not (problem := _chosen(graph, x.shape[0], axes, *weight.shape[2:])):
        return None
    graph.fragment = graph.calibration = None  # Its product must not round to float16.
    x = x if x.order[-1] == 3 else graph.copy(x)
    packed, pieces = gemm.padded(graph, weight, 2, 3), {}
    down, across = (ceil_div(axis.result, SIZE) for axis in axes)
    whole = Block((x.shape[0] * axes[0].result * axes[1].result, weight.shape[3]), "float32")
    for outputs in _runs(weight.shape[3], problem.n):
        filters = packed.narrow(3, outputs.start, ceil_div(len(outputs), 4) * 4)
        for rows in _runs(x.shape[0] * down, problem.m // across):
            pixels, piece = _piece(graph, x, filters, axes, rows, len(outputs))
            pieces[pixels, outputs] = piece
    if len(pieces) == 1:
        return piece
    graph.piece_together(whole, Pieces(pieces, whole.serial))
    return whole.whole


def _runs(count: int, length: int) -> Iterator[range]:
    return itertools.starmap(range, itertools.pairwise([*range(0, count, length), count]))


def _chosen(
    graph: Graph, images: int, axes: Sequence[Axis], channels: int, outputs: int
) -> gemm.Problem | None:
    """The product of each piece, if the method is forced or faster."""
    target, wanted = graph.target, graph.target.choices.get(FAMILY)
    unsuited = graph.fragment or target.software or min(channels, outputs) < 32
    if wanted == "off" or (unsuited and not wanted):
        return None
    channels, outputs = ceil_div(channels, 4) * 4, ceil_div(outputs, 4) * 4
    cuts = _cuts(target, images, axes, channels, outputs)
    cycles = {problem: pieces * _piece_cycles(target, problem) for problem, pieces in cuts}
    pixels = images * math.prod(axis.result for axis in axes)
    direct = gemm.of_call(graph, gemm.Problem(1, pixels, outputs, 9 * channels, gathers=True))
    most = math.inf if wanted else _product_cycles(target, direct) - _LEAST_GAIN
    return min(
        (each for each in cycles if cycles[each] < most), key=cycles.__getitem__, default=None
    )


def _cuts(
    target: Target, images: int, axes: Sequence[Axis], channels: int, outputs: int
) -> Iterator[tuple[gemm.Problem, int]]:
    """Pieces that fit, and how many: each is a band of rows of tiles, for a run of outputs."""
    room = min(MOST_BYTES, target.binding_bytes, target.buffer_bytes) // (4 * POSITIONS)
    down, across = (ceil_div(axis.result, SIZE) for axis in axes)
    for runs in range(1, 9):
        run = ceil_div(outputs, 4 * runs) * 4
        if (most := min(room // channels - run, room // run) // across) > 0:
            bands = ceil_div(images * down, most)
            tiles = ceil_div(images * down, bands) * across
            yield gemm.Problem(POSITIONS, tiles, run, channels), runs * bands
            if bands == 1:
                return


def _piece_cycles(target: Target, problem: gemm.Problem) -> float:
    """The transforms wait for memory. A small GPU has less bandwidth for its arithmetic."""
    m, n, k = problem.m, problem.n, problem.k
    bytes_a_cycle = target.cores * (12 if target.cores > Target.cores else 5)
    plain = 2 * (SIZE * SIZE * m * (k + n) + 9 * k * n) / bytes_a_cycle
    transformed = 4 * POSITIONS * (m * k + k * n + m * n) / bytes_a_cycle
    product = max(_product_cycles(target, problem), transformed)
    return plain + transformed + product + 2 * _DISPATCH_CYCLES


def _product_cycles(target: Target, problem: gemm.Problem) -> float:
    (_, tile), *_ = gemm.ranked(problem, False, target.cores, target.workgroup_bytes)
    return gemm.cost(tile, problem, False, target.cores)


def _piece(
    graph: Graph, x: Value, weight: Value, axes: Sequence[Axis], rows: range, outputs: int
) -> tuple[range, Value]:
    """The pixels in these rows of tiles, and their results. Both are counted through all images."""
    (down, across), (channels, padded) = axes, weight.shape[2:]
    tiles_down, tiles_across = (ceil_div(axis.result, SIZE) for axis in axes)
    tiles = len(rows) * tiles_across
    first, last = (
        (row // tiles_down * down.result + row % tiles_down * SIZE) * across.result
        for row in (rows.start, rows.stop)
    )
    constants = _TRANSFORMS | {
        "down": down,
        "across": across,
        "SIZE": SIZE,
        "POSITIONS": POSITIONS,
        "TILES": tiles,
        "CHANNELS": channels,
        "OUTPUTS": padded,
        "TILES_DOWN": tiles_down,
        "TILES_ACROSS": tiles_across,
        "FIRST_ROW": rows.start,
        "FIRST_PIXEL": first,
        "SPREAD": float(SPREAD),
        "LAST_CHANNEL": x.shape[3] - 1,
        "ragged": any(axis.result % SIZE for axis in axes),
    }

    inputs, elements = {"x": x, "weight": weight}, (tiles + padded) * channels
    groups = ceil_div(elements, _THREADS)
    kernel = Kernel("operands", "winograd_operands.wgsl", groups, _THREADS, constants)
    both = graph.launch(FAMILY, [kernel], inputs, [POSITIONS * elements])
    a = both.restride((POSITIONS, tiles, channels), (tiles * channels, channels, 1))
    b = both.restride((POSITIONS, channels, padded), (channels * padded, padded, 1), a.size)

    def finishing(name: str, count: int) -> Kernel:
        groups, trips = ceil_div(tiles * padded, count * _THREADS), 9 * channels // 4
        settings = constants | {"ROWS": count}
        return Kernel(name, "winograd_results.wgsl", groups, _THREADS, settings, trips)

    # A row has a quarter of a tile's code and registers, but loads all of the tile's products.
    kernels = [finishing("row", 1), finishing("tile", SIZE)]
    if graph.target.cores > Target.cores and tiles * padded > _MANY:
        kernels.reverse()
    inputs = {"products": _product(graph, a, b), **inputs}
    return range(first, last), graph.launch(FAMILY, kernels, inputs, (last - first, outputs))


def _product(graph: Graph, a: Value, b: Value) -> Value:
    problem = gemm.Problem(POSITIONS, a.shape[1], b.shape[2], a.shape[2])
    ranked = gemm.candidates(graph, "matmul.wgsl", problem)

    def kernels() -> list[Kernel]:
        """With operands in float32, the largest tile leaves a core registers for one workgroup."""
        offered = ranked() if callable(ranked) else ranked
        return sorted(offered, key=lambda kernel: kernel.name == _LARGEST_TILE.name)

    shape = (POSITIONS, problem.m, problem.n)
    return graph.launch("matmul", kernels, {"a": a, "b": b}, shape, flops=problem.flops)
