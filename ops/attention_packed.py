"""Flash attention with both products in packed f16."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wgtorch.ops.attention_kernels import Problem
from wgtorch.ops.core.calibration import Calibration
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.value import Value
from wgtorch.ops.matrix_units import MOST_THREADS
from wgtorch.ops.packed_tiles import GROWTH, PREFIX, TERMS

SHAPES = ((16, 8, 4), (16, 4, 10))
"""Teams, keys for each member, and the most quads to unroll, in order of preference."""
MOST_MASKED = 1024
"""With a mask and more keys, the tiles in f32 may gain more by skipping those that are hidden."""
_MOST_SUMMED = 3 * TERMS
"""Features, or keys of a chunk. Each half of a sum takes every other one."""
LARGE_SCORE = 8
"""Scores of this mean magnitude are worked out in f32: f16 could move their weights by 1%."""


@dataclass(frozen=True)
class Tile:
    """Each of the `teams` has eight queries, and each of its members `keys` keys at a time."""

    teams: int
    keys: int
    most: int
    key_vectors: int
    value_vectors: int

    @property
    def members(self) -> int:
        return ceil_div(self.value_vectors, 2)

    @property
    def threads(self) -> int:
        return self.teams * self.members

    @property
    def rows(self) -> int:
        return 8 * self.teams

    @property
    def chunk(self) -> int:
        return self.members * self.keys

    @property
    def query_pitch(self) -> int:
        """That of their weights too."""
        return self.rows // 2

    @property
    def key_pitch(self) -> int:
        return self.chunk // 2 + 2

    @property
    def value_pitch(self) -> int:
        return 4 * self.members

    @property
    def stage(self) -> int:
        return max(2 * self.key_vectors * self.key_pitch, self.chunk // 2 * self.query_pitch)

    def fits(self, memory: int) -> bool:
        halves = self.rows * self.key_vectors + self.stage + self.chunk // 2 * self.value_pitch
        small = self.threads <= MOST_THREADS and 8 * halves + 32 * self.threads <= memory
        return small and max(4 * self.key_vectors, self.chunk) <= _MOST_SUMMED

    def at_once(self, quads: int) -> int:
        """How many of a product's quads are unrolled."""
        return max(count for count in range(1, self.most + 1) if quads % count == 0)

    def most_bulk(self, scale: float) -> float:
        """For the sum of the magnitudes of two queries' products with a member's keys."""
        return min(2 * self.keys * LARGE_SCORE / max(abs(scale), 2**-10), 2.0**15)


def with_packed(
    graph: Graph,
    others: list[Kernel],
    known: Calibration | None,
    operands: tuple[Value, Value],
    problem: Problem,
    constants: Mapping[str, Any],
) -> list[Kernel]:
    """The `others`, and these kernels too where calibration allows and the operands are float16."""
    if not (known and known.slack >= GROWTH and all(v.located().block.half for v in operands)):
        return others
    tiles = [Tile(*shape, problem.key_vectors, problem.value_vectors) for shape in SHAPES]
    tiles = [tile for tile in tiles if tile.fits(graph.target.workgroup_bytes)]
    # With fewer members, each would hold more of the next chunk than it has registers for.
    tiles.sort(key=lambda tile: tile.keys > tile.members)
    kernels = [_kernel(tile, problem, constants) for tile in tiles]
    if not tiles or graph.target.software:
        return others + kernels
    queries, keys, groups = map(graph.typical, (problem.queries, problem.keys, kernels[0].groups))
    filled = queries / tiles[0].rows / ceil_div(queries, tiles[0].rows)
    large = filled > 0.75 and keys >= 128 and groups >= graph.target.cores
    first = large and tiles[0].members >= 4 and not (constants["mask"] and keys > MOST_MASKED)
    return kernels + others if first else others + kernels


def _kernel(tile: Tile, problem: Problem, constants: Mapping[str, Any]) -> Kernel:
    name, settings = f"{PREFIX}{tile.rows}x{tile.keys}", {**constants, "tile": tile}
    groups = problem.heads * ceil_div(problem.queries, tile.rows) * constants["SPLITS"]
    trips = (ceil_div(problem.keys, tile.chunk) + 1) * 2 * (problem.key_vectors + tile.chunk)
    return Kernel(name, "attention_packed.wgsl", groups, tile.threads, settings, trips)
