"""Large arrays on the host, whose copies can take longer than the run between them."""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from wgtorch.runtime.gpu import workers

PIECE_BYTES = 2**20
"""Less is copied sooner than a worker wakes."""
MOST_PIECES = 8
RECYCLED_BYTES = 2**19


def copy(destination: NDArray[Any], source: NDArray[Any]) -> None:
    """Between flat arrays, on several cores: one alone cannot use all of the memory's speed."""
    pieces = min(source.nbytes // PIECE_BYTES, MOST_PIECES)
    if pieces < 2:
        np.copyto(destination, source, "unsafe")
        return
    step = -(-len(source) // pieces)
    first, *rest = (slice(start, start + step) for start in range(0, len(source), step))
    jobs = []
    try:
        for part in rest:
            jobs.append(workers.start(np.copyto, destination[part], source[part], "unsafe"))
        np.copyto(destination[first], source[first], "unsafe")
    finally:  # Even after Ctrl-C, no worker may touch mapped memory once this has returned.
        _finish(jobs)


def _finish(jobs: list[workers.Job[Any]]) -> None:
    try:
        for job in jobs:
            job.result()
    except KeyboardInterrupt:
        _finish(jobs)
        raise


class Recycler:
    """New arrays in the memory of those that the user has let go. Fresh pages cost a fault each."""

    def __init__(self, most: int) -> None:
        self._spare: collections.deque[bytearray] = collections.deque(maxlen=2 * most)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < RECYCLED_BYTES:
            return np.empty(shape, dtype)
        for _ in range(len(self._spare)):
            if size <= len(memory := self._spare.popleft()) <= 2 * size:
                break
            self._spare.append(memory)
        else:
            grain = 2 ** (size.bit_length() - 3)  # A size that varies may grow a little.
            memory = bytearray(-(-size // grain) * grain)
        # Every view of it, however made, keeps this array alive.
        owner = np.frombuffer(memory, dtype, math.prod(shape))
        weakref.finalize(owner, self._spare.append, memory).atexit = False
        return owner.reshape(shape)
