"""When each tensor is live, and a memory plan in which tensors take turns in pools."""

from __future__ import annotations

import bisect
import heapq
from dataclasses import replace

from wgtorch.ops.core.sizes import largest
from wgtorch.program.contents import AnyProgram, Contents, Tensor
from wgtorch.program.inference import ITEM_BYTES


def byte_size(tensor: Tensor) -> int:
    """At the largest sizes."""
    return largest(tensor.size) * ITEM_BYTES[tensor.dtype]


def lifetimes(program: Contents) -> dict[int, tuple[int, int]]:
    """The first and last chain position of each input and result, in order of definition.

    Inputs and state start at -1. Outputs and new state last until after the final call.
    """
    first = {i: -1 for i in program.given_ids if isinstance(program.values[i], Tensor)}
    last = {}
    for position, call in enumerate(program.chain):
        last.update(dict.fromkeys(program.reads(call), position))
        first.update(dict.fromkeys(program.writes(call), position))
    last.update(dict.fromkeys(program.kept_ids, len(program.chain)))
    return {index: (start, last.get(index, start)) for index, start in first.items()}


def plan_memory(program: AnyProgram) -> AnyProgram:
    """Give each tensor the smallest free pool that holds it, or else grow the largest free one."""
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # (size, pool), sorted
    busy: list[tuple[int, int]] = []  # (last use, pool), a heap
    assigned = {}
    for index, (start, end) in lifetimes(program).items():
        while busy and busy[0][0] < start:
            _, pool = heapq.heappop(busy)
            bisect.insort(free, (sizes[pool], pool))
        needed = -(-byte_size(program.tensor(index)) // 4) * 4
        if not needed:
            continue
        if free:
            _, pool = free.pop(min(bisect.bisect_left(free, (needed, 0)), len(free) - 1))
            sizes[pool] = max(sizes[pool], needed)
        else:
            pool = len(sizes)
            sizes.append(needed)
        heapq.heappush(busy, (end, pool))
        assigned[index] = pool
    values = tuple(
        replace(entry, pool=assigned.get(index)) if isinstance(entry, Tensor) else entry
        for index, entry in enumerate(program.values)
    )
    return replace(program, values=values, pools=dict(enumerate(sizes)))
