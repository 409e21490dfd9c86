"""Times work on the GPU's own clock, with timestamp queries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.loaded import download

MAX_PASSES = 512
"""In one command buffer. Metal loses the device at about 1,364."""


class NoTimestampsError(WgtorchError):
    """The adapter cannot time its work."""


def time_passes(device: Device, passes: Sequence[Sequence[native.Step]]) -> NDArray[np.float64]:
    """Run each list of dispatches as one compute pass, in order, and return its seconds."""
    if "timestamp-query" not in device.gpu.features:
        raise NoTimestampsError(f"{device.name} has no timestamp queries")
    seconds = [np.zeros(0)]
    for first in range(0, len(passes), MAX_PASSES):
        with device.reporting("time the kernels"):
            ticks = _timestamps(device, passes[first : first + MAX_PASSES])
        if not ticks.all():  # Some versions of macOS offer the queries, and never write them.
            raise NoTimestampsError(f"{device.name} cannot time kernels: its timestamps are zero")
        tick = device.backend.timestamp_period(device.gpu) * 1e-9
        seconds.append((ticks[1::2] - ticks[::2]) * tick)
    return np.concatenate(seconds)


def _timestamps(device: Device, passes: Sequence[Sequence[native.Step]]) -> NDArray[np.int64]:
    """Each pass's start and end."""
    gpu, count = device.gpu, 2 * len(passes)
    queries = gpu.create_query_set(type="timestamp", count=count)
    usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
    resolved = gpu.create_buffer(size=8 * count, usage=usage)
    encoder = gpu.create_command_encoder()
    for position, steps in enumerate(passes):
        writes: Any = {
            "query_set": queries,
            "beginning_of_pass_write_index": 2 * position,
            "end_of_pass_write_index": 2 * position + 1,
        }
        compute = encoder.begin_compute_pass(timestamp_writes=writes)
        for pipeline, bound, groups in steps:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bound)
            compute.dispatch_workgroups(*groups)
        compute.end()
    encoder.resolve_query_set(queries, 0, count, resolved, 0)
    native.submit(gpu, [encoder.finish()])
    return download(device, resolved, resolved.size).view(np.int64)
