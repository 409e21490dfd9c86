"""The tiles of the matrix-product core, and the rule that ranks them for a problem."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.graph import Graph, Kernel
from wgtorch.ops.target import LOOP_BUDGET
from wgtorch.ops.value import Value


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int

    @property
    def quads(self) -> int:
        return ceil_div(self.k, 4)

    @property
    def vectors(self) -> int:
        return ceil_div(self.n, 4)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


@dataclass(frozen=True)
class Tile:
    """How a workgroup shares out its part of the result; kernels/gemm.wgsl explains the terms.

    `stages` is how many steps of operands workgroup memory holds: none for a direct tile.
    `depth` is the quads that an invocation multiplies in one step.
    """

    stages: int
    rows: int
    vectors: int
    down: int
    across: int
    slices: int = 1
    depth: int = 1
    memory: int = 16_384

    @property
    def name(self) -> str:
        kind = ("direct", "staged", "doubled")[self.stages]
        sizes = f"{self.rows}x{4 * self.vectors}-{self.down}x{self.across}x{self.slices}"
        return f"{kind}-{sizes}-k{4 * self.depth}"

    @property
    def staged(self) -> bool:
        return self.stages > 0

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.vectors * self.across

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def pitch(self) -> int:
        return self.slices * self.depth | 1

    @property
    def staging(self) -> int:
        step = self.height * self.pitch + 4 * self.slices * self.depth * self.width
        return self.stages * step

    @property
    def rows_at_once(self) -> int:
        room = max(self.staging, min(self.memory // 16, 1024))
        return max(1, min(self.rows, room // (self.threads * self.vectors)))

    @property
    def scratch(self) -> int:
        """The vec4s of workgroup memory."""
        sums = self.rows_at_once * self.threads * self.vectors if self.slices > 1 else 0
        return max(self.staging, sums)

    def fitted(self, problem: Problem, memory: int) -> Tile:
        """The same tile, cut down where the problem is smaller and evened out across it."""
        rows, vectors = min(self.rows, problem.m), min(self.vectors, problem.vectors)
        columns = ceil_div(problem.vectors, vectors)
        across = ceil_div(columns, ceil_div(columns, self.across))
        down = min(self.down * (self.across // across), ceil_div(problem.m, rows))
        slices = min(self.slices, problem.quads)
        depth = min(self.depth, ceil_div(problem.quads, slices))
        return Tile(self.stages, rows, vectors, down, across, slices, depth, memory)

    def groups(self, problem: Problem) -> int:
        tiles = ceil_div(problem.m, self.height) * ceil_div(problem.vectors, self.width)
        return problem.batch * tiles

    def steps(self, problem: Problem) -> int:
        return ceil_div(problem.quads, self.slices * self.depth)

    def trips(self, problem: Problem) -> int:
        return self.steps(problem) + self.depth + self.rows * self.vectors * (self.slices + 3)


TILES = (
    Tile(0, 2, 1, 8, 8),
    Tile(0, 4, 1, 8, 8),
    Tile(0, 4, 2, 8, 4),
    Tile(0, 8, 2, 4, 4),
    Tile(0, 4, 1, 2, 8, 8),
    Tile(0, 4, 1, 2, 4, 32),
    Tile(0, 1, 1, 1, 4, 64, 2),
    Tile(1, 4, 1, 8, 8, 4, 2),
    Tile(1, 4, 1, 16, 16, 1, 4),
    Tile(1, 8, 2, 16, 16, 1, 2),
)


def _gpu_cost(tile: Tile, problem: Problem) -> float:
    threads = tile.groups(problem) * tile.threads
    work = tile.steps(problem) * tile.depth
    loads = (tile.rows + 4 * tile.vectors) * (1 if tile.staged else 3)
    issue = work * (16 * tile.rows * tile.vectors + 4 * loads) + 20 * tile.slices
    return issue * max(1, threads / 16384) + 300 * tile.steps(problem)


def _software_cost(tile: Tile, problem: Problem) -> float:
    """A CPU pays for every load and, dearly, for barriers. Compiling a big tile takes time too."""
    threads = tile.groups(problem) * ceil_div(tile.threads, 8) * 8
    quads = tile.steps(problem) * tile.depth
    size = tile.rows * tile.vectors
    barriers = 1000 * (tile.slices > 1) + 100 * tile.staged * quads
    # One long run of additions loses accuracy that slices keep.
    drift = 100 if quads > 4096 else 1
    work = quads * (size + 2 * tile.rows + 8 * tile.vectors) + 8 * size + barriers
    return drift * (threads * work + 2e6 * size * tile.depth)


@functools.lru_cache(maxsize=1024)
def _ranked(problem: Problem, software: bool, memory: int) -> tuple[tuple[str, Tile], ...]:
    fitted = [(tile.name, tile.fitted(problem, memory)) for tile in TILES]
    cost = _software_cost if software else _gpu_cost
    usable = [pair for pair in fitted if 16 * pair[1].scratch <= memory]
    usable.sort(key=lambda pair: (pair[1].trips(problem) > LOOP_BUDGET, cost(pair[1], problem)))
    distinct: dict[Tile, str] = {}
    for name, tile in usable:
        distinct.setdefault(tile, name)
    return tuple((name, tile) for tile, name in distinct.items())


def candidates(graph: Graph, template: str, problem: Problem, **constants: Any) -> list[Kernel]:
    """Every tile that fits the device, likeliest first."""
    constants |= {"M": problem.m, "K": problem.k, "QUADS": problem.quads}
    constants["VECTORS"] = problem.vectors
    return [
        Kernel(
            name,
            template,
            tile.groups(problem),
            tile.threads,
            {**constants, "tile": tile},
            tile.trips(problem),
        )
        for name, tile in _ranked(problem, graph.target.software, graph.target.workgroup_bytes)
    ]


def padded(graph: Graph, value: Value, *axes: int) -> Value:
    """A constant, laid out in row-major order with zeros up to a multiple of four on these axes."""
    shape = list(value.shape)
    for axis in axes:
        shape[axis] = ceil_div(shape[axis], 4) * 4
    if value.is_whole and tuple(shape) == value.shape:
        return value

    def pack(array: NDArray[Any]) -> NDArray[Any]:
        packed = (np.empty if array.shape == tuple(shape) else np.zeros)(shape, array.dtype)
        # A transpose in one go misses the cache on every element; strips of 64 stay inside it.
        for start in range(0, array.shape[-1], 64):
            strip = array[..., start : start + 64]
            window = (*map(slice, array.shape[:-1]), slice(start, start + strip.shape[-1]))
            packed[window] = strip
        return packed

    return graph.derive(value, shape, pack)
