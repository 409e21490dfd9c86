"""Three ways to compute attention, and which suits a problem.

Many queries take tiles in registers, and one query has its keys dealt out. Blocks in workgroup
memory take whatever is left: a few queries, very wide heads, and software adapters.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.sizes import ceil_div, largest, varies
from wgtorch.ops.core.target import Target
from wgtorch.ops.gemm import MOST_MEMORY

BLOCKS = ((8, 128), (16, 256), (4, 64), (1, 64))
"""Queries and invocations in a workgroup."""
SINGLE_THREADS = 256
SHORTEST_SPAN = 256
"""For tiles. Fewer keys do not repay the pass that joins the spans."""
_MOST_SLAB_MEMORY = 49_152


@dataclass(frozen=True)
class Problem:
    """`heads` counts those of every batch. Features are counted in vectors of four."""

    heads: int
    queries: int
    keys: int
    key_vectors: int
    value_vectors: int

    @property
    def single_chunk(self) -> int:
        """The keys that a workgroup takes for one query. 0 if that kernel does not apply."""
        widest = max(self.key_vectors, self.value_vectors)
        return (
            0 if self.queries != 1 or widest > 64 else min(2048 >> (widest - 1).bit_length(), 128)
        )

    def span(self, target: Target, causal: bool) -> int:
        """The keys of each workgroup, if too few queries would otherwise leave cores idle."""
        if self.single_chunk and not causal:
            return self.single_chunk if largest(self.keys) > self.single_chunk else 0
        if causal or target.software or varies(self.heads, self.queries, self.keys):
            return 0
        groups = self.heads * ceil_div(self.queries, TILES[0].rows)
        splits = min(ceil_div(12 * target.cores, groups), round(self.keys / SHORTEST_SPAN))
        fits = any(tile.fits(self, target) for tile in TILES)
        return ceil_div(self.keys, 64 * splits) * 64 if splits > 1 and fits else 0


@dataclass(frozen=True)
class Tile:
    """Each of the `teams` has four queries, and each of its `members` has `keys` keys at a time.

    Keys pass through workgroup memory `depth` vectors of features at a time. With no `depth` they
    are staged whole, and so are the values. With a `slab`, values pass through that many at a time.
    """

    teams: int
    members: int
    keys: int
    depth: int = 0
    slab: int = 0

    @property
    def name(self) -> str:
        keys = "whole" if self.staged else f"d{self.depth}"
        values = f"-s{self.slab}" if self.slab else ""
        return f"tile-{self.rows}x{self.chunk}-{self.members}-{keys}{values}"

    @property
    def staged(self) -> bool:
        return not self.depth

    @property
    def rows(self) -> int:
        return 4 * self.teams

    @property
    def chunk(self) -> int:
        return self.members * self.keys

    def features(self, problem: Problem) -> int:
        """The vectors of each key that are staged at once, evened out."""
        vectors = problem.key_vectors
        return ceil_div(vectors, ceil_div(vectors, self.depth or vectors))

    def stage(self, problem: Problem) -> int:
        """The vectors that hold first the keys, and then the weights or a slab."""
        later = self.slab * problem.value_vectors or self.chunk * (self.teams | 1)
        return max(self.chunk * (self.features(problem) | 1), later)

    def fits(self, problem: Problem, target: Target) -> bool:
        vectors = self.rows * problem.key_vectors + self.stage(problem) + self.teams * self.members
        vectors += self.staged * self.chunk * problem.value_vectors
        vectors += bool(self.slab) * self.chunk * (self.teams | 1)
        in_registers = problem.value_vectors <= 2 * self.members
        # Slabs leave little waiting to hide, so a discrete GPU's core needs few workgroups.
        most = _MOST_SLAB_MEMORY if self.slab and target.cores > Target.cores else MOST_MEMORY
        return in_registers and 16 * vectors <= min(target.workgroup_bytes, most)


TILES = (Tile(8, 16, 4), Tile(8, 16, 2), Tile(8, 16, 4, 8), Tile(8, 8, 4, 8), Tile(4, 16, 2, 8))
"""In order of preference."""
SLAB_TILES = (Tile(16, 16, 4, 8, 32), Tile(8, 16, 4, 8, 32), Tile(4, 16, 4, 8, 16))
"""For long runs of keys. Likewise."""


def candidates(
    graph: Graph, problem: Problem, span: int, constants: Mapping[str, Any]
) -> list[Kernel]:
    """With a `span`, each kernel gives unscaled sums for that many keys, to be joined."""
    target, queries = graph.target, graph.typical(problem.queries)
    single = [_single(problem, constants)] if problem.single_chunk else []
    single = [] if constants["causal"] else single
    if span and single:
        return single
    heads, keys = graph.typical(problem.heads), graph.typical(problem.keys)

    def waste(tile: Tile) -> tuple[bool, ...]:
        groups = heads * ceil_div(queries, tile.rows) * graph.typical(constants["SPLITS"])
        # Staging saves waiting, but its memory leaves a core room for fewer workgroups.
        crowded = groups > 2 * target.cores
        if keys >= SHORTEST_SPAN:
            return (tile.staged == crowded,)
        return not tile.staged, tile.chunk > 32 and (crowded or keys <= 32)

    fitting = sorted((tile for tile in TILES if tile.fits(problem, target)), key=waste)
    # A slab is read even where a mask hides it. For a narrow head it repays only the tallest tile.
    if min(keys, 2 * queries) >= SHORTEST_SPAN and not constants["mask"]:
        slabs = SLAB_TILES if problem.value_vectors > 16 else SLAB_TILES[:1]
        fitting = sorted([*(t for t in slabs if t.fits(problem, target)), *fitting], key=waste)
    tiles = [tiled(problem, tile, span, constants) for tile in fitting]
    if span:
        return tiles
    ranked = sorted(BLOCKS, key=lambda pair: pair[0] > 2 * queries)
    blocks = [kernel for pair in ranked if (kernel := _blocked(graph, problem, *pair, constants))]
    few = heads * queries < 16 * target.cores and keys < SHORTEST_SPAN
    few = queries < 12 or (few and not any(tile.staged for tile in fitting))
    return single + (blocks + tiles if target.software or few else tiles + blocks)


def _single(problem: Problem, constants: Mapping[str, Any]) -> Kernel:
    groups, settings = problem.heads * constants["SPLITS"], {"CHUNK": problem.single_chunk}
    template, trips = "attention_single.wgsl", 2 * SINGLE_THREADS
    return Kernel("single", template, groups, SINGLE_THREADS, {**constants, **settings}, trips)


def tiled(problem: Problem, tile: Tile, span: int, constants: Mapping[str, Any]) -> Kernel:
    depth = tile.features(problem)
    settings = {**constants, "tile": tile, "DEPTH": depth, "STAGE": tile.stage(problem)}
    groups = problem.heads * ceil_div(problem.queries, tile.rows) * constants["SPLITS"]
    steps = 4 * problem.key_vectors + tile.members + tile.chunk + 8
    trips = ceil_div(span or problem.keys, tile.chunk) * steps + problem.key_vectors + tile.members
    threads = tile.teams * tile.members
    return Kernel(tile.name, "attention_tiled.wgsl", groups, threads, settings, trips)


def _blocked(
    graph: Graph, problem: Problem, block: int, threads: int, constants: Mapping[str, Any]
) -> Kernel | None:
    keys, key_vectors = problem.keys, problem.key_vectors
    room = min(graph.target.workgroup_bytes, 24_576) - 16 * block * key_vectors - 4 * threads
    chunk, wanted = (room - 32) // (4 * block) - 1, largest(keys)
    if varies(keys):  # Room for scores that seldom come would cost occupancy.
        wanted = min(wanted, ceil_div(2 * graph.typical(keys), threads) * threads)
    chunk = wanted if wanted <= chunk else chunk // threads * threads or chunk
    if chunk < min(wanted, 32) or problem.value_vectors > 8 * threads // block:
        return None
    steps = ceil_div(chunk, threads) * (key_vectors + 2) + 3 * chunk + threads // block + 8
    groups = problem.heads * ceil_div(problem.queries, block)
    settings = {**constants, "BLOCK": block, "CHUNK": chunk}
    trips = ceil_div(keys, chunk) * steps + key_vectors
    return Kernel(f"block-{block}", "attention.wgsl", groups, threads, settings, trips)
