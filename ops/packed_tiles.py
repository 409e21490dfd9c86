"""The tiles of the matrix-product core that multiply in packed f16."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from wgtorch.ops.core.calibration import Calibration
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.gemm_problem import MOST_MEMORY, InRegisters, Problem

PREFIX = "packed-"
"""Starts the name of every kernel that adds up in f16."""
TERMS = 32
"""The most that are added up in f16, before their sum is added to one in f32."""
ROUNDINGS = math.sqrt(TERMS / 2)
"""The error of such a sum, in roundings to float16: each term rounds a sum that grows."""
GROWTH = 3
"""How many times that may multiply the error of rounding a layer's weights and its result."""
SHORTEST = 4 * TERMS
"""The K below which the error would be over half that of adding up everything in f16."""


def suit(known: Calibration | None, problem: Problem) -> bool:
    """Whether the outputs can take the error, and the samples would not overflow."""
    if known is None or known.slack < GROWTH or varies(problem.k) or problem.k < SHORTEST:
        return False
    return max(known.operand_peak, known.result_peak) * problem.lift <= 2**15


@dataclass(frozen=True)
class PackedTile(InRegisters):
    """The fields are those of a staged `gemm.Tile`, whose `rows` are always four.

    A quad adds two terms to each half of a sum. Longer steps, and larger tiles, were slower.
    """

    vectors: int
    down: int
    across: int
    slices: int = 1
    depth: int = TERMS // 2
    b_rows: bool = False
    rows = 4
    core = "gemm_packed.wgsl"

    @property
    def name(self) -> str:
        return PREFIX + self.sizes

    @property
    def a_pitch(self) -> int:
        return self.height // 2 + 2

    @property
    def b_pitch(self) -> int:
        return 2 * self.width + 2 * self.b_rows

    @property
    def scratch(self) -> int:
        """The 16 bytes of workgroup memory: for a step's operands, and later the slices' sums."""
        sums = 2 * self.threads * self.vectors if self.slices > 1 else 0
        return max(self.quads * (self.a_pitch + self.b_pitch), sums)

    def fitted(self, problem: Problem, memory: int) -> PackedTile:
        """Cut down to the memory, and evened out along K."""
        turns = ceil_div(problem.quads, self.slices)
        for most in range(self.depth, 0, -4):
            depth = 4 * ceil_div(turns, 4 * ceil_div(turns, most))
            tile = replace(self, depth=depth, b_rows=bool(problem.row_bits))
            if 16 * tile.scratch <= min(memory, MOST_MEMORY):
                break
        return tile

    def trips(self, problem: Problem) -> int:
        """If every result has to be worked out again."""
        results = ceil_div(self.rows * self.vectors, self.slices)
        return self.steps(problem) + results * (problem.quads + 4)

    def cost(self, problem: Problem, cores: int) -> float:
        """Cycles, as `gemm.cost` counts them. The weights are fitted to timings of 17 problems."""
        if problem.fragment:  # Matrix units round less, and are meant to be faster.
            return math.inf
        steps, sums = self.steps(problem), self.rows * self.vectors
        a_loads = ceil_div(self.height // 4 * self.quads, self.threads)
        b_loads = ceil_div(self.width * self.quads, self.threads)
        loading = a_loads * (108 + 110 * problem.gathers)
        loading += b_loads * (108 + 104 * problem.is_quantized)
        each = steps * (sums * (8.8 * self.depth + 20) + loading) + 111 * sums
        rounds = ceil_div(self.groups(problem), cores) * self.threads / 128
        return 7100 + each * math.hypot(rounds, 0.74 * max(rounds / 2, 1))


TILES = (
    PackedTile(2, 16, 8),
    PackedTile(1, 16, 16),
    PackedTile(1, 16, 8),
    PackedTile(1, 8, 8, slices=2),
    PackedTile(2, 8, 4, slices=4, depth=8),
)
"""Users' tuning files name these, so none may leave the list."""
