"""Gives every block a place: inputs and state own a buffer, weights share a few, others pools."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from wgtorch.errors import WgtorchError
from wgtorch.ops.core.sizes import largest
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.value import Block
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.arrangement import Arrangement
from wgtorch.runtime.compiler.plan import Buffer, Storage, Weight, item_bytes
from wgtorch.runtime.compiler.weights import initial_weights, weight_of

ALIGNMENT = 256
POOLS_TRIED = 64
NEIGHBOURS_TRIED = 128
"""These bound the search, so that planning stays linear with thousands of blocks live at once."""
WEIGHT_BUFFER_BYTES = 2**25
"""Few buffers make a dispatch cheap to encode; smallish ones keep uploads and downloads flowing."""


class TooLargeError(WgtorchError):
    """A tensor does not fit one binding."""

    size: int


@dataclass(frozen=True)
class Region:
    buffer: int
    offset: int
    size: int
    storage: Storage


@dataclass
class _Use:
    """The dispatches that read a block, and those that write it."""

    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)

    @functools.cached_property
    def life(self) -> range:
        return range(min(self.reads + self.writes), max(self.reads + self.writes) + 1)


class _Tenant(NamedTuple):
    """The first and last dispatch of a block's life, and the bytes that it takes meanwhile."""

    first: int
    last: int
    start: int
    end: int


@dataclass
class _Pool:
    """A buffer that blocks share, at different times or at different offsets.

    WebGPU refuses a dispatch that binds one buffer both read-only and writable, even at disjoint
    ranges. Making every binding writable would cost the read-only cache, so instead a block that
    a dispatch reads never shares a pool with another that it writes.
    """

    size: int
    tenants: dict[int, list[_Tenant]] = field(default_factory=dict)
    """By the power of two that their lives are shorter than, and then in order of birth."""
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    offsets: dict[Block, int] = field(default_factory=dict)

    def room(self, size: int, use: _Use) -> int | None:
        """The lowest offset that is free for all of a block's life."""
        if not (self.reads.isdisjoint(use.writes) and self.writes.isdisjoint(use.reads)):
            return None
        taken: list[tuple[int, int]] = []
        for tenant in self._neighbours(use.life):
            fills = tenant.start < size and tenant.end + size > self.size
            if fills or len(taken) == NEIGHBOURS_TRIED:
                return None
            taken.append((tenant.start, tenant.end))
        offset = 0
        for start, end in sorted(taken):
            if offset + size <= start:
                break
            offset = max(offset, _round_up(end, ALIGNMENT))
        return offset if offset + size <= self.size else None

    def add(self, block: Block, offset: int, size: int, use: _Use) -> None:
        self.offsets[block] = offset
        self.reads.update(use.reads)
        self.writes.update(use.writes)
        peers = self.tenants.setdefault(1 << len(use.life).bit_length(), [])
        bisect.insort(peers, _Tenant(use.life[0], use.life[-1], offset, offset + size))

    def _neighbours(self, life: range) -> Iterator[_Tenant]:
        """The tenants that are live at some time in a life."""
        for longest, peers in self.tenants.items():
            born = (bisect.bisect(peers, (at,)) for at in (life.start - longest, life.stop))
            yield from (peers[n] for n in range(*born) if peers[n].last >= life.start)


def allocate(
    program: Program, arrangement: Arrangement, target: Target, describe: Callable[[Block], str]
) -> tuple[list[Buffer], dict[Block, Region]]:
    """The buffers, and the region of each block that has memory of its own."""
    lowered, groups = arrangement.lowered, arrangement.timeline
    outputs = lowered.schedules[0].outputs
    buffers: list[Buffer] = []
    regions: dict[Block, Region] = {}

    def assign(block: Block, offset: int = 0) -> int:
        size = _size(block)
        limit = min(target.binding_bytes, target.buffer_bytes)
        if size > limit:
            problem = f"{describe(block)} takes {size:,} bytes"
            error = TooLargeError(f"{problem}, and this device binds at most {limit:,} at once")
            error.size = size
            raise error
        regions[block] = Region(len(buffers), offset, size, _storage(block))
        return size

    for block in lowered.inputs.values():
        buffers.append(Buffer("input", assign(block)))
    for each, block in zip(program.state, lowered.state, strict=True):
        initial = initial_weights(program, each, _storage(block))
        buffers.append(Buffer("state", assign(block), initial))

    uses: dict[Block, _Use] = defaultdict(_Use)
    for position, group in enumerate(groups):
        for value in group.reads:
            uses[value.located().block].reads.append(position)
        for block in group.stored:
            uses[block.whole.located().block].writes.append(position)
    for block in (*outputs, *arrangement.held_results):
        uses[block].reads.append(len(groups))

    constants = [block for block in uses if block.recipe is not None][::-1]
    while constants:
        weights: list[Weight] = []
        end = 0
        while constants and (not end or end + _size(constants[-1]) <= WEIGHT_BUFFER_BYTES):
            block, offset = constants.pop(), _round_up(end, ALIGNMENT)
            end = offset + assign(block, offset)
            weights.append(weight_of(block, offset, regions[block].storage))
        buffers.append(Buffer("weights", end, tuple(weights)))

    ports = set(outputs)
    scratch = {block: use for block, use in uses.items() if block not in regions}
    for pool in _share(scratch, ports):
        for block, offset in pool.offsets.items():
            assign(block, offset)
        buffers.append(Buffer("scratch" if ports.isdisjoint(pool.offsets) else "output", pool.size))
    return buffers, regions


def _share(uses: dict[Block, _Use], outputs: set[Block]) -> list[_Pool]:
    """Largest first, each into the first pool with room. An output must start its buffer."""
    pools: list[_Pool] = []
    for block in sorted(uses, key=lambda block: -_size(block)):
        size, use = _size(block), uses[block]
        for pool in pools[:POOLS_TRIED]:
            offset = pool.room(size, use)
            if offset == 0 or (offset and block not in outputs):
                break
        else:
            pools.append(pool := _Pool(size))
            offset = 0
        pool.add(block, offset or 0, size, use)
    return pools


def _storage(block: Block) -> Storage:
    if block.dtype != "float32":
        return "int32"
    return "float16" if block.half else "float32"


def _size(block: Block) -> int:
    return _round_up(max(largest(block.size), 1) * item_bytes(_storage(block)), 16)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
