"""Ranges of sizes that have kernels of their own. No tile suits both 8 rows and 8,000."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Point, symbols_of
from wgtorch.ops.core.target import Target
from wgtorch.program.contents import Contents, Tensor
from wgtorch.program.steps import ROWS, is_packed

MAX_TIERS = 5
"""Each adds shaders, all of which are compiled before the first run."""
GROWTH = 4


def load_of(program: Contents) -> list[Symbol]:
    """The sizes that say how much a run takes in: not those of empty or held inputs alone."""
    fresh = (program.values[index] for index in program.input_ids if index not in program.held_ids)
    shapes = (entry.shape for entry in fresh if isinstance(entry, Tensor) and entry.size)
    symbols = symbols_of(*itertools.chain(*shapes))
    return [symbol for symbol in symbols if symbol.name not in _rows_at(program, 1)]


def single_step(program: Contents) -> Point:
    """The sizes at which a program with state takes one item, if it can.

    That is how such programs mostly run, and one row calls for other operators' kernels and other
    views than many do. So it is lowered on its own, as the first tier.
    """
    load = load_of(program)
    can = program.state and all(symbol.min == 1 for symbol in load)
    return {symbol.name: 1 for symbol in load} | _rows_at(program, 1) if can else {}


def _rows_at(program: Contents, tokens: float) -> dict[str, int]:
    """A generator's rows share its tokens. A few tokens are a batch, and many are a prompt."""
    if not (is_packed(program) and ROWS in program.sizes):
        return {}
    return {ROWS: max(round(tokens), 1) if tokens <= program.sizes[ROWS].max else 1}


def tiers_of(program: Contents, target: Target) -> list[tuple[int, Point]]:
    """Each tier's greatest load, and the sizes to choose its kernels for. Ascending."""
    symbols = load_of(program)
    example = {symbol.name: symbol.example for symbol in symbols}
    least, most = math.prod(s.min for s in symbols), math.prod(s.max for s in symbols)
    # A software adapter is slow with any tile, and slow to compile.
    limits = [most // GROWTH**n for n in reversed(range(1, 1 if target.software else MAX_TIERS))]
    limits = [*(limit for limit in limits if limit >= 2 * least), most]
    limits = [1, *limits] if single_step(program) else limits
    tiers: list[tuple[int, Point]] = []
    for below, limit in itertools.pairwise([0, *limits]):
        # A long input is fed to a program with state in pieces of the largest size.
        whole = program.state and limit == most and not target.software
        # And a generator's batch is mostly full.
        whole = whole or _rows_at(program, limit).get(ROWS, 1) > 1
        middle, _ = with_load(program, limit if whole else limit / math.sqrt(GROWTH))
        usual = below < math.prod(example.values()) <= limit and not is_packed(program)
        tiers.append((limit, {**middle, **example} if usual else middle))
    return tiers


def with_load(program: Contents, load: float) -> tuple[Point, Point]:
    """Sizes of about this load: first with batches as small as may be, then as large.

    Sizes that are no part of the load are at their largest.
    """
    symbols, rest = load_of(program), {s.name: s.max for s in program.sizes.values()}
    rest |= _rows_at(program, load)
    leading = symbols_of(*(shape[0] for shape in program.input_shapes.values() if len(shape) > 1))
    batches = [symbol for symbol in leading if symbol in symbols]
    others = [symbol for symbol in symbols if symbol not in batches]
    return rest | _grown(load, others, batches), rest | _grown(load, batches, others)


def _grown(product: float, *turns: Sequence[Symbol]) -> dict[str, int]:
    point = {symbol.name: symbol.min for growing in turns for symbol in growing}
    for growing in turns:
        room = sum(math.log(symbol.max / symbol.min) for symbol in growing)
        wanted = max(math.log(product / math.prod(point.values())), 0)
        for symbol in growing:
            share = min(wanted / room, 1)
            point[symbol.name] = round(symbol.min * (symbol.max / symbol.min) ** share)
    return point
