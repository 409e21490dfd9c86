"""The tiles of the matrix-product core, and the rule that ranks them for a problem."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from wgtorch.ops import matrix_units, packed_tiles
from wgtorch.ops.core.graph import Candidates, Graph, Kernel
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.target import LOOP_BUDGET
from wgtorch.ops.core.value import Value
from wgtorch.ops.gemm_problem import MOST_MEMORY as MOST_MEMORY
from wgtorch.ops.gemm_problem import InRegisters
from wgtorch.ops.gemm_problem import Problem as Problem
from wgtorch.ops.matrix_units import MatrixTile
from wgtorch.ops.packed_tiles import PackedTile


@dataclass(frozen=True)
class Tile(InRegisters):
    """How a workgroup shares out its part of the result; kernels/gemm.wgsl explains the terms.

    `depth` is the quads that an invocation multiplies in one step, and `memory` the bytes of
    workgroup memory that the device has. With `b_rows`, B is staged in rows along K, as A is.
    """

    staged: bool
    rows: int
    vectors: int
    down: int
    across: int
    slices: int = 1
    depth: int = 1
    memory: int = 16_384
    b_rows: bool = False
    core = "gemm.wgsl"

    @property
    def name(self) -> str:
        kind = "staged" if self.staged else "direct"
        return f"{kind}-{self.sizes}"

    @property
    def pitch(self) -> int:
        return self.slices * self.depth | 1

    @property
    def staging(self) -> int:
        b_pitch = self.pitch if self.b_rows else self.slices * self.depth
        return self.height * self.pitch + 4 * self.width * b_pitch if self.staged else 0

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
        """The same tile, cut down to the problem and the memory, and evened out."""
        rows, vectors = min(self.rows, problem.m), min(self.vectors, problem.vectors)
        columns = ceil_div(problem.vectors, vectors)
        across = ceil_div(columns, ceil_div(columns, self.across))
        down = min(self.down * (self.across // across), ceil_div(problem.m, rows))
        slices = min(self.slices, problem.quads)
        turns, b_rows = ceil_div(problem.quads, slices), bool(problem.row_bits)
        for most in range(self.depth, 0, -1):
            depth = ceil_div(turns, ceil_div(turns, most)) if self.staged else min(most, turns)
            tile = Tile(self.staged, rows, vectors, down, across, slices, depth, memory, b_rows)
            if 16 * tile.staging <= min(memory, MOST_MEMORY):
                break
        return tile

    def trips(self, problem: Problem) -> int:
        return self.steps(problem) + self.depth + self.rows * self.vectors * (self.slices + 3)


AnyTile = Tile | MatrixTile | PackedTile
TILES = (
    # K split many ways, for small results. The first suits one row.
    Tile(False, 1, 1, 1, 4, slices=64, depth=2),
    Tile(False, 2, 1, 2, 4, slices=32, depth=4),
    Tile(False, 2, 1, 2, 8, slices=8, depth=4),
    Tile(False, 4, 1, 2, 4, slices=16, depth=1),
    Tile(False, 4, 1, 2, 4, slices=16, depth=2),
    Tile(False, 4, 1, 2, 4, slices=32, depth=2),
    Tile(False, 8, 1, 2, 8, slices=8, depth=1),
    # Middling results. Five rows fit the sizes just above a multiple of 32 or 64.
    Tile(True, 4, 1, 4, 8, slices=8, depth=2),
    Tile(True, 4, 1, 8, 8, slices=2, depth=4),
    Tile(True, 4, 2, 4, 8, slices=8, depth=2),
    Tile(True, 5, 1, 8, 8, slices=4, depth=2),
    Tile(True, 5, 2, 8, 8, slices=2, depth=2),
    Tile(True, 8, 2, 4, 8, slices=4, depth=2),
    # Large results.
    Tile(True, 4, 1, 8, 16, depth=4),
    Tile(True, 8, 2, 8, 16, depth=4),
    # No barriers: for a short K, and for software adapters.
    Tile(False, 2, 1, 16, 8, depth=2),
    Tile(False, 4, 2, 8, 4),
    Tile(False, 8, 2, 4, 4),
    # Long steps, which hide a weight's way from memory when a core has only a workgroup or two.
    Tile(True, 3, 1, 8, 4, slices=8, depth=4),
    Tile(True, 4, 1, 8, 8, slices=4, depth=6),
    Tile(True, 5, 1, 4, 8, slices=8, depth=3),
    Tile(True, 5, 1, 8, 8, slices=4, depth=6),
    Tile(True, 5, 1, 8, 16, slices=2, depth=6),
    Tile(True, 7, 1, 2, 8, slices=16, depth=2),
    Tile(True, 7, 1, 4, 8, slices=8, depth=4),
    Tile(True, 8, 1, 8, 8, slices=4, depth=4),
    # Tall ones, which unpack each quantised weight fewer times.
    Tile(True, 4, 2, 16, 8, slices=2, depth=4),
    Tile(True, 8, 2, 16, 8, depth=4),
    Tile(True, 8, 2, 16, 16, depth=4),
)
"""Users' tuning files name these, so none may leave the list."""
ROW_TILES = tuple(tile for tile in TILES if tile.staged)
"""For a B in rows. Where a direct tile would do, `teams` has better."""


def _gpu_cost(tile: Tile, problem: Problem, cores: int) -> float:
    """Cycles: the instructions that a core must issue, against the waiting that it cannot hide.

    The terms count what the kernel does. Their weights are fitted to 7,000 timings of 265 problems,
    each taken in its place in a model: a dispatch that is repeated alone finds its weights in the
    cache, and so favours steps that are too short.
    """
    steps, sums, warps = tile.steps(problem), tile.rows * tile.vectors, ceil_div(tile.threads, 32)
    operands, step_quads = tile.rows + 4 * tile.vectors, tile.slices * tile.depth
    if tile.staged:
        a_loads = ceil_div(tile.height * step_quads, tile.threads)
        b_loads = ceil_div(4 * step_quads * tile.width, tile.threads)
        loading = a_loads * (21 + 49 * problem.gathers) + b_loads * (24 + 27 * problem.is_quantized)
        loading, lines, latency = loading + round(1.4 * operands * tile.depth), 0, 400
    else:
        a_loads, b_loads = tile.rows * tile.depth, 4 * tile.vectors * tile.depth
        loading = a_loads * (5 + 13 * problem.gathers) + b_loads * 5
        lines = a_loads * min(tile.down, ceil_div(32, tile.across))
        lines += b_loads * min(tile.slices, ceil_div(32, tile.across * tile.down))
        latency = 420 + 32 * (a_loads + b_loads)
    step = 16 * sums * tile.depth + loading
    storing = sums * (10 / tile.slices + 26 * (tile.slices > 1))

    groups = tile.groups(problem)
    per_core = 0.78 * ceil_div(groups, cores) + 0.22 * (groups / cores + 0.3)
    per_core = per_core if groups > cores else 1
    traffic = problem.quads * (0.17 * tile.height + 0.232 * tile.width)
    issuing = warps * (steps * math.hypot(step / 4, 0.64 * lines) + storing / 4) + traffic

    registers = min(86 + 4 * sums + 5.2 * operands * tile.staged, 255)
    at_once = max(65_536 / registers / (32 * warps), 1)
    adding_up = 23 * tile.slices + 370 * (tile.slices > 1) * ceil_div(sums * tile.threads, 1024)
    waiting = steps * math.hypot(latency, 1.3 * step) + adding_up + 1.3 * storing
    fetching_code = 3.5 * (step + storing)
    return fetching_code + math.hypot(per_core * issuing, waiting * max(per_core / at_once, 1))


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


def cost(tile: AnyTile, problem: Problem, software: bool, cores: int) -> float:
    if not isinstance(tile, Tile):  # A CPU only imitates matrix units and f16, and slowly.
        return math.inf if software else tile.cost(problem, cores)
    return _software_cost(tile, problem) if software else _gpu_cost(tile, problem, cores)


@functools.lru_cache(maxsize=1024)
def ranked(
    problem: Problem, software: bool, cores: int, memory: int
) -> tuple[tuple[str, AnyTile], ...]:
    def rank(tile: AnyTile) -> tuple[bool, float]:
        return software and tile.trips(problem) > LOOP_BUDGET, cost(tile, problem, software, cores)

    tiles: list[AnyTile] = [*(ROW_TILES if problem.row_bits else TILES)]
    tiles += matrix_units.TILES if problem.fragment else ()
    tiles += packed_tiles.TILES if problem.packs else ()
    fitted = [(tile.name, tile.fitted(problem, memory)) for tile in tiles]
    usable = [(name, tile) for name, tile in fitted if 16 * tile.scratch <= memory]
    usable = [pair for pair in usable if pair[1].threads <= matrix_units.MOST_THREADS]
    usable.sort(key=lambda pair: rank(pair[1]))
    distinct: dict[AnyTile, str] = {}
    for name, tile in usable:
        distinct.setdefault(tile, name)
    return tuple((name, tile) for tile, name in distinct.items())


def of_call(graph: Graph, problem: Problem) -> Problem:
    """With the arithmetic that the call being lowered may use."""
    packs = packed_tiles.suit(graph.calibration, problem)
    return replace(problem, fragment=graph.fragment, packs=packs)


def candidates(graph: Graph, template: str, problem: Problem, **constants: Any) -> Candidates:
    """Every tile that fits the device, likeliest first."""
    target, problem = graph.target, of_call(graph, problem)
    constants |= problem.constants

    def kernels() -> list[Kernel]:
        batch, m, n, k = map(graph.typical, (problem.batch, problem.m, problem.n, problem.k))
        typical = replace(problem, batch=batch, m=m, n=n, k=k)
        tiles = ranked(typical, target.software, target.cores, target.workgroup_bytes)
        return [
            Kernel(
                name,
                template,
                tile.groups(problem),
                tile.threads,
                {**constants, "tile": tile},
                tile.trips(problem),
            )
            for name, tile in tiles
        ]

    return kernels


def padded(graph: Graph, value: Value, *axes: int, shared: bool = False) -> Value:
    """A constant, packed with zeros up to a multiple of four on these axes."""
    shape = list(value.shape)
    for axis in axes:
        shape[axis] = ceil_div(shape[axis], 4) * 4
    return graph.constants.packed(value, shape, shared=shared)
