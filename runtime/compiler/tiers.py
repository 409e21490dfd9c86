"""Ranges of sizes that have kernels of their own. No tile suits both 8 rows and 8,000."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Point, symbols_of
from wgtorch.ops.core.target import Target
from wgtorch.program.contents import Contents

MAX_TIERS = 5
"""Each adds shaders, all of which are compiled before the first run."""
GROWTH = 4


def tiers_of(program: Contents, target: Target) -> list[tuple[int, Point]]:
    """Each tier's greatest product of sizes, and the sizes to choose its kernels for. Ascending."""
    symbols = program.sizes.values()
    example = {symbol.name: symbol.example for symbol in symbols}
    least, most = math.prod(s.min for s in symbols), math.prod(s.max for s in symbols)
    # A software adapter is slow with any tile, and slow to compile.
    limits = [most // GROWTH**n for n in reversed(range(1, 1 if target.software else MAX_TIERS))]
    limits = [*(limit for limit in limits if limit >= 2 * least), most]
    tiers: list[tuple[int, Point]] = []
    for below, limit in itertools.pairwise([0, *limits]):
        middle, _ = with_product(program, limit / math.sqrt(GROWTH))
        tiers.append((limit, example if below < math.prod(example.values()) <= limit else middle))
    return tiers


def with_product(program: Contents, product: float) -> tuple[Point, Point]:
    """Sizes that multiply to about this: first with batches as small as may be, then as large."""
    batches = symbols_of(*(shape[0] for shape in program.input_shapes.values() if len(shape) > 1))
    others = [symbol for symbol in program.sizes.values() if symbol not in batches]
    return _grown(product, others, batches), _grown(product, batches, others)


def _grown(product: float, *turns: Sequence[Symbol]) -> Point:
    point = {symbol.name: symbol.min for growing in turns for symbol in growing}
    for growing in turns:
        room = sum(math.log(symbol.max / symbol.min) for symbol in growing)
        wanted = max(math.log(product / math.prod(point.values())), 0)
        for symbol in growing:
            share = min(wanted / room, 1)
            point[symbol.name] = round(symbol.min * (symbol.max / symbol.min) ** share)
    return point
