"""Products with a weight that has a row for each column of the result.

That is how a matrix-vector kernel wants its weight, and how a quantised one is stored. With many
rows of A, the staged tiles of the matrix-product core read the same array.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from wgtorch.ops import gemm
from wgtorch.ops.core.graph import Graph, Kernel, Pointwise
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.target import LOOP_BUDGET, Target
from wgtorch.ops.core.value import Value
from wgtorch.ops.gemm import Problem

FEW_ROWS = 4
"""A decoder lays a float weight out in rows if A can have as few as this."""
MANY_ROWS = 48
"""With more, teams read each weight too often, by more than their cost function knows."""
MOST_NORMED = 2**19
"""Weights for each core. With more, each team's own RMS norm costs more than a dispatch for it."""


def _chunk(problem: Problem) -> int:
    """The weights in one load: 16 bytes of levels, or four floats."""
    return 128 // problem.row_bits if problem.is_quantized else 4


def _chunks(problem: Problem) -> int:
    return ceil_div(problem.k, _chunk(problem))


@dataclass(frozen=True)
class Teams:
    """How a workgroup shares out its part of the result; kernels/matvec.wgsl explains the terms.

    A team has `along * slices` members, and each loads `depth` chunks of each column in a step.
    A gated layer has two `weights`. If A is `normed`, its squares are added up as well.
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

    @property
    def name(self) -> str:
        kind = "subgroup" if self.subgroup else "teams"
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
        chunks, columns = _chunks(problem), min(self.columns, problem.n)
        teams = min(self.teams, ceil_div(problem.n, columns))
        along = self.along if self.subgroup else min(self.along, chunks)
        turns = ceil_div(chunks, along * self.slices)
        # Floats come in chunks of half the size or less, so more of them must be on their way.
        deepest = self.depth * (1 if problem.is_quantized else 2)
        depth = ceil_div(turns, ceil_div(turns, deepest))
        slices = ceil_div(chunks, along * turns)
        sizes = min(self.rows, problem.m), columns, along, teams, slices, depth
        return Teams(*sizes, self.subgroup, self.weights, self.normed)

    def groups(self, problem: Problem) -> int:
        return ceil_div(problem.m, self.rows) * ceil_div(problem.n, self.width)

    def steps(self, problem: Problem) -> int:
        return ceil_div(_chunks(problem), self.members * self.depth)

    def trips(self, problem: Problem) -> int:
        return self.steps(problem) + (2 * self.members + 4) * 3 * ceil_div(self.sums, self.threads)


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


def _gpu_cost(tile: Teams, problem: Problem, cores: int) -> float:
    """Cycles, as `gemm.cost` counts them."""
    chunk, steps, columns = _chunk(problem), tile.steps(problem), tile.weights * tile.columns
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
    quads = tile.steps(problem) * tile.depth * _chunk(problem) // 4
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
) -> tuple[tuple[str, Teams | gemm.Tile], ...]:
    def rank(tile: Teams | gemm.Tile) -> tuple[bool, float]:
        if isinstance(tile, gemm.Tile):
            cost = gemm.cost(tile, problem, software, cores)
        else:
            cost = _software_cost(tile, problem) if software else _gpu_cost(tile, problem, cores)
            cost = math.inf if problem.m > MANY_ROWS and not software else cost
        return tile.trips(problem) > LOOP_BUDGET, cost

    distinct: dict[Teams | gemm.Tile, str] = {}
    for teams in TEAMS:
        fitted = replace(teams, weights=weights, normed=normed).fitted(problem)
        if 4 * fitted.scratch <= memory and teams.subgroup <= subgroups:
            distinct.setdefault(fitted, teams.name)
    if problem.m > FEW_ROWS:
        distinct.update(
            (tile, name) for name, tile in gemm.ranked(problem, software, cores, memory)
        )
    return tuple((distinct[tile], tile) for tile in sorted(distinct, key=rank))


def ranked(
    target: Target, problem: Problem, weights: int = 1, normed: bool = False
) -> tuple[tuple[str, Teams | gemm.Tile], ...]:
    device = target.software, target.subgroups, target.cores, target.workgroup_bytes
    return _ranked(problem, *device, weights, normed)


def described(
    a: Value, weight: Mapping[str, Value], n: int, bits: int
) -> tuple[Problem, dict[str, Any]]:
    """The problem, and the constants of its kernels."""
    row_bits = bits or (16 if weight["b"].block.half else 32)
    problem = Problem(1, a.shape[1], n, a.shape[2], row_bits=row_bits)
    group = weight["words"].shape[1] * 32 // bits // weight["scales"].shape[1] if bits else 0
    constants = {**problem.constants, "bits": bits, "group": group}
    return problem, constants | {"N": n, "CHUNKS": _chunks(problem), "chunk": _chunk(problem)}


@dataclass(frozen=True)
class RmsNorm:
    """The origin of rows that are those of `x`, each over its root mean square."""

    x: Value
    eps: float


@dataclass(frozen=True)
class _Product:
    a: Value
    weight: Mapping[str, Value]
    n: int
    bits: int


def launch(graph: Graph, a: Value, weight: Mapping[str, Value], n: int, bits: int = 0) -> Value:
    """[1, m, k] times the transpose of `b`, or with `bits` of `words` and `scales`."""
    result = _launch(graph, product := _Product(a, weight, n, bits))
    graph.origins[result.block] = product
    return result


def gated(graph: Graph, gate: Value, up: Value) -> Value | None:
    """`gate * up` as one kernel, if they are an activated product and another, of the same row."""
    activation, second = graph.origin(gate), graph.origin(up)
    if not isinstance(activation, Pointwise) or len(activation.operands) != 1:
        return None
    first = graph.origin(activation.reads[0]) if activation.reads else None
    if not (isinstance(first, _Product) and isinstance(second, _Product)):
        return None
    kinds = [{name: part.shape for name, part in each.weight.items()} for each in (first, second)]
    alike = (first.a, first.bits, gate.shape) == (second.a, second.bits, up.shape)
    movable = first.a.shape[1] == 1 and not graph.may_change(first.a)
    if not (alike and kinds[0] == kinds[1] and gate.is_float and movable):
        return None
    ups = {f"{name}_up": part for name, part in second.weight.items()}
    both = replace(first, weight={**first.weight, **ups})
    return _launch(graph, both, activation.expression).reshape(up.shape)


def _launch(graph: Graph, product: _Product, activation: str | None = None) -> Value:
    problem, constants = described(product.a, product.weight, product.n, product.bits)
    weights, inputs = 2 if activation else 1, {"a": product.a, **product.weight}
    small = weights * problem.n * problem.k <= MOST_NORMED * graph.target.cores
    norm, gain = _norm_of(graph, product.a) if problem.m == 1 and small else (None, {})
    if norm:
        inputs |= {"a": norm.x.reshape(product.a.shape), **gain}
    constants |= {"activation": activation, "eps": norm and norm.eps, "gain": bool(gain)}

    def kernels() -> list[Kernel]:
        typical = replace(problem, m=graph.typical(problem.m))
        return [
            Kernel(
                name,
                "matvec.wgsl" if isinstance(tile, Teams) else "matmul.wgsl",
                tile.groups(problem),
                tile.threads,
                {**constants, "tile": tile},
                tile.trips(problem),
            )
            for name, tile in ranked(graph.target, typical, weights, bool(norm))
        ]

    family, shape = "quantized" if product.bits else "matmul", (1, problem.m, problem.n)
    return graph.launch(family, kernels, inputs, shape, flops=weights * problem.flops)


def _norm_of(graph: Graph, a: Value) -> tuple[RmsNorm | None, dict[str, Value]]:
    """The norm that made one row, if one did, and any gain that its result was multiplied by."""
    made = graph.origin(a)
    choices: list[tuple[object, dict[str, Value]]] = [(made, {})]
    if isinstance(made, Pointwise) and made.expression == "a * b" and len(made.reads) == 2:
        pairs = (made.reads, made.reads[::-1])
        choices = [(graph.origin(x), {"gain": gain.reshape(a.shape)}) for x, gain in pairs]
    for norm, gain in choices:
        if not isinstance(norm, RmsNorm) or any(map(graph.may_change, (norm.x, *gain.values()))):
            continue
        if norm.x.shape == a.shape[1:]:
            return norm, gain
    return None, {}
