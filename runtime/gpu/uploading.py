"""Streams a Plan's weights to the GPU, through two small staging buffers that take turns."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.program.model import Program
from wgtorch.runtime.compiler.memory import WEIGHT_BUFFER_BYTES
from wgtorch.runtime.compiler.plan import Buffer, Weight
from wgtorch.runtime.compiler.weights import pack_in_parts
from wgtorch.runtime.gpu import native, workers

STAGING_BYTES = WEIGHT_BUFFER_BYTES
_SHARE_BYTES = 2**22
"""What one worker copies."""

_Parts = list[tuple[int, NDArray[np.uint8]]]
"""Bytes, each run with its offset in a buffer."""


def upload(
    gpu: wgpu.GPUDevice, program: Program, targets: Sequence[tuple[Buffer, wgpu.GPUBuffer]]
) -> None:
    """Workers pack the next buffer's weights and fill a staging, while the GPU reads the other."""
    sizes = [min(buffer.size, STAGING_BYTES) for buffer, _ in targets]
    stagings = [native.Staging(gpu, max(sizes), upload=True) for _ in sizes[:2]]
    for staging in stagings:
        staging.request()
    turns, packed = itertools.cycle(stagings), _packed(program, [buffer for buffer, _ in targets])
    for (buffer, destination), parts in zip(targets, packed, strict=True):
        for start in range(0, buffer.size, STAGING_BYTES):
            staging, size = next(turns), min(buffer.size - start, STAGING_BYTES)
            memory = staging.memory()
            shares = [(start + n, memory[n:][:_SHARE_BYTES]) for n in range(0, size, _SHARE_BYTES)]
            for job in [workers.start(_fill, *share, parts, staging) for share in shares]:
                job.result()
            staging.unmap()
            copy = native.Recording(gpu, [(staging.buffer, 0, destination, start, size)])
            native.submit(gpu, [copy.encode()])
            staging.request()
    for staging in stagings:
        staging.destroy()


def _packed(program: Program, buffers: Sequence[Buffer]) -> Iterator[_Parts]:
    def pack(weight: Weight) -> _Parts:
        parts = pack_in_parts(weight, program)
        offsets = itertools.accumulate(map(len, parts), initial=weight.offset)
        return list(zip(offsets, parts, strict=False))

    started = ([workers.start(pack, weight) for weight in buffer.weights] for buffer in buffers)
    for jobs, _ in itertools.pairwise(itertools.chain(started, [[]])):
        yield [part for job in jobs for part in job.result()]


def _fill(start: int, memory: NDArray[np.uint8], parts: _Parts, owner: native.Staging) -> None:
    """`owner` keeps the memory mapped, even if loading is abandoned meanwhile."""
    for offset, part in parts:
        first, last = max(offset, start), min(offset + len(part), start + len(memory))
        if first < last:
            memory[first - start : last - start] = part[first - offset : last - offset]
