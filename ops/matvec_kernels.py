"""The teams of the matrix-vector kernel, and the rule that ranks them beside the core's tiles."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from wgtorch.ops import gemm, packed_tiles
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.target import LOOP_BUDGET, Target
from wgtorch.ops.gemm import Problem

FEW_ROWS = 4
"""A decoder lays a float weight out in rows if A can have as few as this."""
MANY_ROWS = 48
"""With more, teams read each weight too often, by more than their cost function knows."""
BATCH_ROWS = 8
"""So few leave most of a tile of the core empty, and share the unpacking of a quantised weight."""


def chunk_of(problem: Problem) -> int:
    """The weights in one load: 16 bytes of levels, or four floats."""
    return 128 // problem.row_bits if problem.is_quantized else 4


def chunks_of(problem: Problem) -> int:
    return ceil_div(problem.k, chunk_of(problem))


@dataclass(frozen=True)
class Teams:
    """How a workgroup shares out its part of the result; kernels/matvec.wgsl explains the terms.

    A team has `along * slices` members, and each loads `depth` chunks of each column in a step.
    A gated layer has two `weights`. If A is `normed`, its squares are added up as well.
    A `looped` one takes a chunk's levels a few at a time, and may multiply them `packed` in f16.
    """

    rows: int
    columns: int
    along: int
    teams: int
    slices: int = 1
    depth: int = 1
    subgroup: bool = False
    weights: int = 1
    normed: bool = False
    looped: bool = False
    packed: bool = False

    @property
    def name(self) -> str:
        kind = "subgroup" if self.subgroup else "looped" if self.looped else "teams"
        kind = packed_tiles.PREFIX * self.packed + kind
        lanes = f"{self.along}x{self.teams}x{self.slices}"
        return f"{kind}-{self.rows}x{self.columns}-{lanes}-d{self.depth}"

    @property
    def members(self) -> int:
        return self.along * self.slices

    @property
    def threads(self) -> int:
        return self.members * self.teams

    @property
    def width(self) -> int:
        return self.columns * self.teams

    @property
    def results(self) -> int:
        return self.rows * self.width

    @property
    def sums(self) -> int:
        return self.weights * self.results + self.normed

    @property
    def pitch(self) -> int:
        return self.members | 1

    @property
    def scratch(self) -> int:
        """The floats of workgroup memory."""
        return self.sums * self.pitch if self.members > 1 else 0

    @property
    def shares(self) -> int:
        """How many sums the last invocation to touch a result adds up."""
        folders = min(self.threads // self.sums, math.isqrt(self.members))
        return folders if self.members > 32 and folders >= 4 else self.members

    def fitted(self, problem: Problem) -> Teams:
        """The same teams, cut down where the problem is smaller and evened out along K."""
        chunks, columns = chunks_of(problem), min(self.columns, problem.n)
        teams = min(self.teams, ceil_div(problem.n, columns))
        along = self.along if self.subgroup else min(self.along, chunks)
        turns = ceil_div(chunks, along * self.slices)
        # Floats come in chunks of half the size or less, so more of them must be on their way.
        deepest = self.depth * (1 if problem.is_quantized else 2)
        depth = ceil_div(turns, ceil_div(turns, deepest))
        slices = ceil_div(chunks, along * turns)
        sizes = min(self.rows, problem.m), columns, along, teams, slices, depth
        return Teams(*sizes, self.subgroup, self.weights, self.normed, self.looped, self.packed)

    def groups(self, problem: Problem) -> int:
        return ceil_div(problem.m, self.rows) * ceil_div(problem.n, self.width)

    def steps(self, problem: Problem) -> int:
        return ceil_div(chunks_of(problem), self.members * self.depth)

    def trips(self, problem: Problem) -> int:
        again = self.packed * problem.quads * ceil_div(self.results, self.threads)
        loops = self.steps(problem) * (1 + 5 * self.looped) + again
        return loops + (2 * self.members + 4) * 3 * ceil_div(self.sums, self.threads)


TEAMS = (
    # One row: from many members for each column, for a small N, to few.
    Teams(1, 1, 8, 4, slices=8, depth=2),
    Teams(1, 2, 4, 4, slices=16, depth=2),
    Teams(1, 2, 16, 2, slices=4, depth=2),
    Teams(1, 4, 4, 8, slices=4),
    Teams(1, 4, 8, 4, slices=8, depth=2),
    Teams(1, 4, 32, 1, slices=8, depth=2),
    Teams(1, 4, 32, 1, depth=2, subgroup=True),
    # A few rows, which share the unpacking of each weight.
    Teams(4, 2, 4, 4, slices=8),
    Teams(4, 4, 4, 8, slices=4),
    # No barriers: for a short K, and for software adapters.
    Teams(4, 4, 1, 16),
)
BATCH_TEAMS = (Teams(8, 2, 4, 4, slices=8, looped=True), Teams(8, 2, 4, 4, slices=16, looped=True))


def _batch_teams(problem: Problem, cores: int, packs: bool) -> list[Teams]:
    """The larger team comes first where the smaller would leave a core too little to do."""
    small = BATCH_TEAMS[0]
    idle = small.groups(problem) <= (4 if small.steps(problem) > 2 else 2) * cores
    teams = BATCH_TEAMS[::-1] if idle else BATCH_TEAMS
    return [*(replace(each, packed=True) for each in teams if packs), *teams]


def _loop_repays(problem: Problem, cores: int) -> bool:
    """In f32, where there is much code to fetch, and a core runs it for only a few workgroups."""
    few = BATCH_TEAMS[0].groups(problem) <= 16 * cores
    return few and problem.m > FEW_ROWS and problem.k >= 1024


def _gpu_cost(tile: Teams, problem: Problem, cores: int) -> float:
    """Cycles, as `gemm.cost` counts them."""
    chunk, steps, columns = chunk_of(problem), tile.steps(problem), tile.weights * tile.columns
    turns, warps, sums = steps * tile.depth, ceil_div(tile.threads, 32), tile.rows * columns
    unpacking = columns * (2.75 * chunk + 12 if problem.is_quantized else 8)
    a_loads = tile.rows * chunk * (2.3 if tile.normed else 1)
    instructions = turns * (sums * chunk + unpacking + 1.9 * a_loads) + 4 * sums
    # The cache gives a warp a line of 128 bytes at a time.
    distinct = max(32 // tile.teams, min(tile.along, 32))
    a_lines = a_loads / 4 * max(4, distinct * chunk / 32)
    b_lines = columns * max(4, 32 / tile.along) * (1 + problem.is_quantized)
    groups = tile.groups(problem)
    per_core = groups / cores + 0.3 if groups > cores else 1
    issuing = per_core * warps * max(instructions / 4, 0.42 * turns * (a_lines + b_lines))

    registers = min(32 + 2 * sums + 7.7 * columns * tile.depth + 8 * tile.rows, 255)
    at_once = min(min(65_536 / registers, 2048) / (32 * warps), 32)
    waiting = steps * 420 + 5.4 * instructions
    return math.hypot(issuing, waiting * max(per_core / at_once, 1))


def _software_cost(tile: Teams, problem: Problem) -> float:
    """In the units of `gemm.cost`."""
    threads = tile.groups(problem) * ceil_div(tile.threads, 8) * 8
    quads = tile.steps(problem) * tile.depth * chunk_of(problem) // 4
    size = tile.rows * tile.columns / 4
    drift = 100 if quads > 4096 else 1
    work = quads * (size + 2 * tile.rows + 2 * tile.columns) + 1000 * (tile.members > 1)
    return drift * threads * work


@functools.lru_cache(maxsize=1024)
def _ranked(
    problem: Problem,
    software: bool,
    subgroups: bool,
    cores: int,
    memory: int,
    weights: int,
    normed: bool,
    half: bool,
) -> tuple[tuple[str, Teams | gemm.AnyTile], ...]:
    batch = problem.is_quantized and 1 < problem.m <= BATCH_ROWS

    def rank(tile: Teams | gemm.AnyTile) -> tuple[bool, float]:
        if isinstance(tile, gemm.AnyTile):
            cost = gemm.cost(tile, problem, software, cores)
            cost = math.inf if batch and not software else cost
        elif tile.looped:
            leads = not software and (tile.packed or _loop_repays(problem, cores))
            cost = 0 if leads else math.inf
        else:
            cost = _software_cost(tile, problem) if software else _gpu_cost(tile, problem, cores)
            cost = math.inf if problem.m > MANY_ROWS and not software else cost
        return tile.trips(problem) > LOOP_BUDGET, cost

    distinct: dict[Teams | gemm.AnyTile, str] = {}
    looped = _batch_teams(problem, cores, half and problem.packs) if batch else []
    for teams in (*TEAMS, *looped):
        fitted = replace(teams, weights=weights, normed=normed).fitted(problem)
        if 4 * fitted.scratch <= memory and teams.subgroup <= subgroups:
            distinct.setdefault(fitted, teams.name)
    if problem.m > FEW_ROWS:
        distinct.update(
            (tile, name) for name, tile in gemm.ranked(problem, software, cores, memory)
        )
    return tuple((distinct[tile], tile) for tile in sorted(distinct, key=rank))


def ranked(
    target: Target, problem: Problem, weights: int = 1, normed: bool = False, half: bool = False
) -> tuple[tuple[str, Teams | gemm.AnyTile], ...]:
    """`half` says that A is stored as float16."""
    device = target.software, target.subgroups, target.cores, target.workgroup_bytes
    return _ranked(problem, *device, weights, normed, half)
