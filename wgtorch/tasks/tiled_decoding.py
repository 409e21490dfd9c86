"""Decoding latents in overlapping tiles, by the rules of diffusers' `enable_tiling`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.program.model import Program
from wgtorch.program.sizing import specialised

Pixels = NDArray[np.float32]
"""Height x width x 3."""
_OVERLAP = 4
"""Neighbours share one part in this many."""


def decoders(program: Program) -> Iterator[Program]:
    """First with the whole picture's fixed shapes, then for ever smaller tiles of sides that vary.

    A tile's side is a power of two, and is the largest that the sides of its program can be.
    """
    yield program.specialise()
    sizes = program.sizes.values()
    side = 2 ** max(((size.max - 1).bit_length() for size in sizes), default=0)
    while (side := side // 2) >= max([_OVERLAP, *(size.min for size in sizes)]):
        if any((size.max - 1) % (side - side // _OVERLAP) + 1 < size.min for size in sizes):
            continue  # The last tile would be too small.
        most = {size: min(size.max, side) for size in sizes}
        tile = {s.name: Size.of(Symbol(f"tile_{s.name}", s.min, n, n)) for s, n in most.items()}
        yield specialised(program, tile)


def in_tiles(decode: Callable[[Any], Pixels], latents: Any, side: int, scale: int) -> Pixels:
    """`side` is in latents, each of which becomes `scale` pixels each way."""
    stride = side - side // _OVERLAP
    kept, overlap = stride * scale, (side - stride) * scale
    rows: list[list[Pixels]] = []
    for top in range(0, latents.shape[2], stride):
        row: list[Pixels] = []
        for left in range(0, latents.shape[3], stride):
            tile = decode(latents[:, :, top : top + side, left : left + side])
            if rows:
                _fade_in(rows[-1][len(row)], tile, overlap)
            if row:
                _fade_in(row[-1].swapaxes(0, 1), tile.swapaxes(0, 1), overlap)
            row.append(tile)
        rows.append(row)
    return np.vstack([np.hstack([tile[:kept, :kept] for tile in row]) for row in rows])


def _fade_in(before: Pixels, tile: Pixels, overlap: int) -> None:
    """In place, from the last lines of the tile before it."""
    count = min(len(before), len(tile), overlap)
    share = (np.arange(count) / count)[:, None, None]
    tile[:count] = (1 - share) * before[-count:] + share * tile[:count]
