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

MOST_MASKED = 1024
"""With a mask and more keys, the tiles in f32 may gain more by skipping those that are hidden."""
_MOST_SUMMED = 3 * TERMS
"""Features, or keys of a chunk. Each half of a sum takes every other one."""
LARGE_SCORE = 8
"""Scores of this mean magnitude are worked out in f32: f16 could move their weights by 1%."""


@dataclass(frozen=True)
class Tile:
    """Each of the `teams` has eight queries, and each of its members four keys at a time."""

    key_vectors: int
    value_vectors: int
    teams = 16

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
        return 4 * self.members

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
        """How many of a product's quads are unrolled. More would spill registers."""
        return max(count for count in range(1, 6) if quads % count == 0)

    def most_bulk(self, scale: float) -> float:
        """For the sum of the magnitudes of two queries' products with a member's keys."""
        return min(8 * LARGE_SCORE / max(abs(scale), 2**-10), 2.0**15)


def with_packed(
    graph: Graph,
    others: list[Kernel],
    known: Calibration | None,
    operands: tuple[Value, Value],
    problem: Problem,
    constants: Mapping[str, Any],
) -> list[Kernel]:
    """The `others`, and this kernel too where calibration allows and the operands are float16."""
    tile, target = Tile(problem.key_vectors, problem.value_vectors), graph.target
    allowed = known and known.slack >= GROWTH and all(v.located().block.half for v in operands)
    if not (allowed and tile.fits(target.workgroup_bytes)):
        return others
    name, settings = f"{PREFIX}{tile.rows}x4", {**constants, "tile": tile}
    groups = problem.heads * ceil_div(problem.queries, tile.rows) * constants["SPLITS"]
    trips = (ceil_div(problem.keys, tile.chunk) + 1) * 2 * (problem.key_vectors + tile.chunk)
    kernel = Kernel(name, "attention_packed.wgsl", groups, tile.threads, settings, trips)

    queries, keys, groups = map(graph.typical, (problem.queries, problem.keys, groups))
    filled = queries / tile.rows / ceil_div(queries, tile.rows)
    large = filled > 0.75 and keys >= 128 and groups >= target.cores and tile.members >= 5
    first = large and not target.software and not (constants["mask"] and keys > MOST_MASKED)
    return [kernel, *others] if first else [*others, kernel]
