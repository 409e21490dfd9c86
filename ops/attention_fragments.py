"""Flash attention with both products on matrix units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wgtorch.ops.attention_kernels import Problem
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.target import Fragment
from wgtorch.ops.core.value import Value
from wgtorch.ops.matrix_units import MOST_THREADS, PREFIX, pitch, quad_bytes

SHAPES = ((8, 2, 32), (4, 2, 16), (4, 2, 32), (4, 2, 64), (4, 1, 32), (2, 2, 32), (2, 2, 64))
"""Subgroups, members and chunk, in order of preference."""
FEWEST_QUERIES = 32
FEWEST_KEYS = 32
_MOST_HELD = 192
"""Registers for an invocation's share of the queries and the sums."""


@dataclass(frozen=True)
class Tile:
    """Keys come a `chunk` at a time, and `members` invocations share each query's scores."""

    subgroups: int
    members: int
    chunk: int
    fragment: Fragment
    key_vectors: int
    value_vectors: int

    @property
    def threads(self) -> int:
        return self.subgroups * self.fragment.lanes

    @property
    def queries(self) -> int:
        return self.threads // self.members

    @property
    def rows(self) -> int:
        """The fragments of queries that a subgroup has."""
        return self.fragment.lanes // self.members // self.fragment.m

    @property
    def depth(self) -> int:
        return ceil_div(4 * self.key_vectors, self.fragment.k)

    @property
    def columns(self) -> int:
        return ceil_div(4 * self.value_vectors, self.fragment.n)

    @property
    def pitches(self) -> tuple[int, ...]:
        """Of keys, values, weights and scores, in elements of workgroup memory."""
        unit = self.fragment
        sides = self.depth * unit.k, self.columns * unit.n, self.chunk
        scores = (self.chunk // 4 + 1) * 16 // quad_bytes(unit)
        return (*(pitch(unit, side // 4) for side in sides), scores)

    @property
    def elements(self) -> int:
        """The queries pass through the same memory first."""
        keys, values, weights, scores = self.pitches
        rest = self.chunk * (keys + values) + self.queries * (weights + scores)
        return max(rest, self.queries * keys)

    def fits(self, memory: int) -> bool:
        unit = self.fragment
        needed = self.elements * quad_bytes(unit) + 4 * self.threads + 8 * self.queries + 16
        held = (self.key_vectors * quad_bytes(unit) // 4 + 4 * self.value_vectors) // self.members
        small = self.threads <= MOST_THREADS and held <= _MOST_HELD and needed <= memory
        return small and self.rows > 0 and self.chunk % max(unit.n, unit.k) == 0


def with_fragments(
    graph: Graph,
    others: list[Kernel],
    unit: Fragment | None,
    operands: tuple[Value, Value],
    problem: Problem,
    constants: Mapping[str, Any],
) -> list[Kernel]:
    """The `others`, and these kernels too if the keys and values are stored as float16."""
    if not (unit and all(value.located().block.half for value in operands)):
        return others
    kernels = []
    for shape in SHAPES:
        tile = Tile(*shape, unit, problem.key_vectors, problem.value_vectors)
        if tile.fits(graph.target.workgroup_bytes):
            name = f"{PREFIX}{tile.subgroups}x{tile.members}-k{tile.chunk}"
            groups = problem.heads * ceil_div(problem.queries, tile.queries) * constants["SPLITS"]
            settings, trips = {**constants, "tile": tile}, ceil_div(problem.keys, tile.chunk)
            template = "attention_fragments.wgsl"
            kernels.append(Kernel(name, template, groups, tile.threads, settings, trips))
    queries, keys = map(graph.typical, (problem.queries, problem.keys))
    large = queries >= FEWEST_QUERIES and keys >= FEWEST_KEYS
    first = large and not graph.target.software
    return kernels + others if first else others + kernels
