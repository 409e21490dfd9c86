"""Gives every block a place: ports own a buffer, weights share a few, and scratch is reused."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.target import Target
from wgtorch.ops.value import Block
from wgtorch.runtime.fusion import Group
from wgtorch.runtime.plan import Buffer, Storage, Weight

WEIGHT_ALIGNMENT = 256
WEIGHT_BUFFER_BYTES = 2**25
"""Few buffers make a dispatch cheap to encode; smallish ones keep uploads and downloads flowing."""


@dataclass(frozen=True)
class Region:
    buffer: int
    offset: int
    size: int
    storage: Storage


@dataclass
class _Pool:
    size: int
    lifetimes: list[tuple[int, int]] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)

    def is_free(self, first: int, last: int) -> bool:
        before = bisect.bisect_right(self.lifetimes, last, key=lambda lifetime: lifetime[0])
        return before == 0 or self.lifetimes[before - 1][1] < first


def allocate(
    groups: list[Group],
    inputs: list[Block],
    outputs: list[Block],
    target: Target,
    describe: Callable[[Block], str],
) -> tuple[list[Buffer], dict[Block, Region]]:
    """Buffers, starting with one for each input and output, and each root block's region."""
    buffers: list[Buffer] = []
    regions: dict[Block, Region] = {}

    def assign(block: Block, offset: int = 0) -> int:
        size = _size(block, target)
        limit = min(target.binding_bytes, target.buffer_bytes)
        if size > limit:
            problem = f"{describe(block)} takes {size:,} bytes"
            raise WgtorchError(f"{problem}, and this device binds at most {limit:,} at once")
        regions[block] = Region(len(buffers), offset, size, _storage(block, target))
        return size

    for block in inputs:
        buffers.append(Buffer("input", assign(block)))
    for block in outputs:
        buffers.append(Buffer("output", assign(block)))

    lifetimes: dict[Block, tuple[int, int]] = {}
    for position, group in enumerate(groups):
        for value in group.reads + [block.whole for block in group.stored]:
            block = value.located().block
            if block not in regions:
                lifetimes[block] = (lifetimes.get(block, (position,))[0], position)

    constants = [block for block in lifetimes if block.contents is not None][::-1]
    while constants:
        weights: list[Weight] = []
        end = 0
        while constants and (not end or end + _size(constants[-1], target) <= WEIGHT_BUFFER_BYTES):
            block, offset = constants.pop(), _round_up(end, WEIGHT_ALIGNMENT)
            end = offset + assign(block, offset)
            weights.append(_weight(block, regions[block]))
        buffers.append(Buffer("weights", end, tuple(weights)))

    pools: list[_Pool] = []
    scratch = [block for block in lifetimes if block.contents is None]
    # Largest first, each into the smallest pool that is free for all of its life.
    for block in sorted(scratch, key=lambda block: -_size(block, target)):
        pool = next((pool for pool in reversed(pools) if pool.is_free(*lifetimes[block])), None)
        if pool is None:
            pools.append(pool := _Pool(_size(block, target)))
        bisect.insort(pool.lifetimes, lifetimes[block])
        pool.blocks.append(block)
    for pool in pools:
        for block in pool.blocks:
            assign(block)
        buffers.append(Buffer("scratch", pool.size))
    return buffers, regions


def _storage(block: Block, target: Target) -> Storage:
    if block.dtype != "float32":
        return "int32"
    # Without shader-f16 a shader can still unpack f16 weights, but not write half a word.
    return "float16" if block.half and (target.f16 or block.contents is not None) else "float32"


def _size(block: Block, target: Target) -> int:
    return _round_up(max(block.size, 1) * np.dtype(_storage(block, target)).itemsize, 16)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _weight(block: Block, region: Region) -> Weight:
    def pack() -> NDArray[Any]:
        assert block.contents is not None
        return narrow(block.contents(), region.storage, "a constant")

    return Weight(region.offset, block.size * np.dtype(region.storage).itemsize, pack)


def narrow(array: NDArray[Any], storage: Storage, what: str) -> NDArray[Any]:
    """A contiguous array of the storage type. A value that would not survive is an error."""
    if storage == "int32" and array.size and not np.can_cast(array.dtype, np.int32):
        worst = max(int(array.min()), int(array.max()), key=lambda n: max(n, -n - 1))
        require(-(2**31) <= worst < 2**31, f"{what} holds {worst}, but integers have 32 bits here")
    if array.dtype.kind == "f" and array.dtype.itemsize > 4:
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
        require(largest <= np.finfo(np.float32).max, f"{what} holds {largest}, beyond float32")
    return np.asarray(array, storage, order="C")
