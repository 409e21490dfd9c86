"""The tiles of the matrix-product core that run on matrix units (tensor cores)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.target import Fragment
from wgtorch.ops.gemm_problem import Problem, Tiling

PREFIX = "matrix-"
"""Starts the name of every kernel that may round its operands to f16."""
MOST_THREADS = 256
NVIDIA = Fragment(16, 16, 16, 32)
"""The only kind that has been run on hardware."""
APPLE = Fragment(8, 8, 8, 32, "f32")
INTEL = Fragment(8, 16, 16, 32)
_RATES = {"f16": 233, "f32": 64}
"""A subgroup's multiply-adds in a cycle, where plain arithmetic does 32.

The first is NVIDIA's. The second is Apple's, on which llama.cpp reports a gain of about two.
"""


def quad_bytes(fragment: Fragment) -> int:
    return 8 if fragment.operand == "f16" else 16


def pitch(fragment: Fragment, quads: int) -> int:
    """Rows lie an odd multiple of 16 bytes apart, which puts neighbours in different banks."""
    size = 16 // quad_bytes(fragment)
    return (ceil_div(quads, size) | 1) * size


@dataclass(frozen=True)
class MatrixTile(Tiling):
    """A workgroup has `down` x `across` x `slices` subgroups, each with `rows` x `columns` sums.

    Each sum is a fragment. Slices split K between them, and a step takes `step` of K for each.
    """

    rows: int
    columns: int
    down: int
    across: int
    slices: int = 1
    step: int = 32
    fragment: Fragment = NVIDIA
    b_rows: bool = False
    core = "gemm_fragments.wgsl"

    @property
    def name(self) -> str:
        subgroups = f"{self.down}x{self.across}x{self.slices}"
        return f"{PREFIX}{self.rows}x{self.columns}-{subgroups}-k{self.step}"

    @property
    def height(self) -> int:
        return self.down * self.rows * self.fragment.m

    @property
    def width(self) -> int:
        """In vectors of four columns."""
        return self.across * self.columns * self.fragment.n // 4

    @property
    def subgroups(self) -> int:
        return self.down * self.across * self.slices

    @property
    def threads(self) -> int:
        return self.subgroups * self.fragment.lanes

    @property
    def quads(self) -> int:
        """Those of K in one step."""
        return self.slices * self.step // 4

    @property
    def a_pitch(self) -> int:
        return pitch(self.fragment, self.quads)

    @property
    def b_pitch(self) -> int:
        return self.a_pitch if self.b_rows else pitch(self.fragment, self.width)

    @property
    def scratch(self) -> int:
        """The vec4s of workgroup memory: for a step's operands, and later for a row of sums."""
        b_rows = 4 * (self.width if self.b_rows else self.quads)
        quads = self.height * self.a_pitch + b_rows * self.b_pitch
        sums = self.slices * self.down * self.fragment.m * (self.width + 2)
        return max(quads * quad_bytes(self.fragment) // 16, sums) + 1

    def fitted(self, problem: Problem, memory: int) -> MatrixTile:
        """For the device's fragments, cut down to the problem and the memory, and evened out."""
        assert problem.fragment
        unit = problem.fragment
        down = min(self.down, ceil_div(problem.m, unit.m))
        across = min(self.across, ceil_div(problem.n, unit.n))
        rows = _evened(self.rows, ceil_div(problem.m, down * unit.m))
        columns = _evened(self.columns, ceil_div(problem.n, across * unit.n))
        slices = min(self.slices, ceil_div(problem.k, unit.k))
        depth = min(ceil_div(self.step, unit.k), ceil_div(problem.k, slices * unit.k))
        b_rows = bool(problem.row_bits)
        tile = MatrixTile(rows, columns, down, across, slices, depth * unit.k, unit, b_rows)
        while 16 * tile.scratch > memory and tile.step % (2 * unit.k) == 0:
            tile = replace(tile, step=tile.step // 2)
        return tile

    def trips(self, problem: Problem) -> int:
        """The driver that cuts loops short has no matrix units."""
        return self.steps(problem)

    def cost(self, problem: Problem, cores: int) -> float:
        """Cycles, as `gemm.cost` counts them. The weights are fitted to timings of 54 problems."""
        unit, steps = self.fragment, self.steps(problem)
        depth, sums = self.step // unit.k, self.rows * self.columns
        a_loads = ceil_div(self.height * self.quads, self.threads)
        b_loads = ceil_div(4 * self.width * self.quads, self.threads)
        loading = a_loads * (61 + 4 * problem.gathers) + b_loads * (61 + 22 * problem.is_quantized)
        multiplying = sums * self.step * unit.m * unit.n / _RATES[unit.operand]
        reading = 0.236 * (self.rows + self.columns) * depth
        storing = 85 * self.height * self.width / self.threads * (1 + 0.3 * self.slices)

        groups = self.groups(problem)
        per_core = 0.7 * ceil_div(groups, cores) + 0.3 * max(groups / cores, 1)
        step = math.hypot(multiplying, loading + reading)
        issuing = self.threads / 128 * (steps * step + storing)

        registers = min(88 + sums * unit.m * unit.n / unit.lanes + 3 * (a_loads + b_loads), 255)
        at_once = max(min(65_536 // (registers * self.threads), 14_000 // self.scratch), 1)
        waiting = steps * (250 + 0.69 * (multiplying + reading) + 0.97 * loading)
        waiting += 380 * self.rows + 0.72 * storing
        return 950 + math.hypot(per_core * issuing, waiting * max(per_core / at_once, 1))


def _evened(most: int, count: int) -> int:
    return ceil_div(count, ceil_div(count, most))


USUAL = MatrixTile(2, 2, 2, 2)
TILES = (
    MatrixTile(4, 4, 2, 2),
    MatrixTile(4, 2, 2, 4),
    MatrixTile(4, 2, 2, 4, step=64),
    MatrixTile(2, 4, 2, 2, step=64),
    USUAL,
    MatrixTile(2, 2, 2, 2, step=64),
    MatrixTile(2, 2, 2, 2, slices=2, step=64),
    MatrixTile(2, 2, 1, 2, slices=4),
    MatrixTile(2, 2, 1, 1, slices=4),
    MatrixTile(2, 2, 1, 1, slices=8),
    MatrixTile(1, 2, 1, 1, slices=8),
    MatrixTile(1, 1, 1, 1, slices=8, step=64),
)
"""Users' tuning files name these, so none may leave the list."""
