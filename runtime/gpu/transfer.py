"""The host path of a run: arrays in, one submit, one wait, arrays out."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.runtime.compiler.plan import Port
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.commands import Commands
from wgtorch.runtime.gpu.loaded import USAGE, LoadedPlan
from wgtorch.runtime.inputs import result_dtype, storage_of

_WIDEN = """
@group(0) @binding(0) var<storage, read> halves: array<vec2<u32>>;
@group(0) @binding(1) var<storage, read_write> floats: array<vec4<f32>>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
  for (var i = id.x; i < arrayLength(&floats); i += groups.x * 256u) {
    floats[i] = vec4(unpack2x16float(halves[i].x), unpack2x16float(halves[i].y));
  }
}
"""


class RoundTrip:
    """Reuses two staging buffers, and encodes later runs' commands while the GPU does this one.

    `widths` are the inputs' bytes per element: float16 arrays travel as they are, and are
    widened on the GPU.
    """

    def __init__(self, loaded: LoadedPlan, widths: Sequence[int]) -> None:
        self._gpu = gpu = loaded.device.gpu
        plan, buffers = loaded.plan, loaded.buffers
        self._inputs, uploaded = _spans(plan.inputs, widths)
        self._outputs, self._status_at = _spans(plan.outputs, [4] * len(plan.outputs))
        self._up = native.Staging(gpu, uploaded, upload=True)
        self._down = native.Staging(gpu, self._status_at + 4, upload=False)
        up, down = self._up.buffer, self._down.buffer

        before = [*loaded.clear_status]
        steps: list[native.Step] = []
        for (port, start, end), width in zip(self._inputs, widths, strict=True):
            destination = buffers[port.buffer]
            if width == 2:
                halves = gpu.create_buffer(size=destination.size // 2, usage=USAGE)
                steps.append(_widening(loaded, halves, destination))
                destination = halves
            before.append((up, start, destination, 0, -(-(end - start) // 4) * 4))
        after = [(buffers[port.buffer], 0, down, a, b - a) for port, a, b in self._outputs]
        if loaded.status:
            after.append((loaded.status, 0, down, self._status_at, 4))
        recording = native.Recording(gpu, before, steps + loaded.steps, after)
        self._commands = Commands(loaded.device, recording)
        self._up.request()
        self._interrupted = False

    def run(self, arrays: Sequence[NDArray[Any]]) -> tuple[list[NDArray[Any]], int]:
        """The outputs, and the status word."""
        if self._interrupted:
            self._down.reset()
            self._up.reset()
            self._up.request()
        self._interrupted = True
        memory = self._up.memory()
        for (_, start, end), array in zip(self._inputs, arrays, strict=True):
            memory[start:end] = array.reshape(-1).view(np.uint8)
        self._up.unmap()
        native.submit(self._gpu, [self._commands.take()])
        self._down.request()
        self._up.request()
        self._commands.prepare()
        memory = self._down.memory()
        outputs = []
        for port, start, end in self._outputs:
            stored = memory[start:end].view(storage_of(port.dtype)).reshape(port.shape)
            outputs.append(stored.astype(result_dtype(port.dtype)))
        status = int(memory[self._status_at :][:4].view(np.uint32)[0])
        self._down.unmap()
        self._interrupted = False
        return outputs, status

    def close(self) -> None:
        with contextlib.suppress(native.DeviceLostError):
            self._up.reset()
            self._down.reset()
            self._commands.close()
            self._up.destroy()
            self._down.destroy()


def _spans(ports: Sequence[Port], widths: Sequence[int]) -> tuple[list[tuple[Port, int, int]], int]:
    """Where each port's bytes start and end in a staging buffer, and the room for them all."""
    sizes = [width * math.prod(port.shape) for port, width in zip(ports, widths, strict=True)]
    *starts, total = itertools.accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    return [(p, at, at + size) for p, at, size in zip(ports, starts, sizes, strict=True)], total


def _widening(loaded: LoadedPlan, halves: wgpu.GPUBuffer, floats: wgpu.GPUBuffer) -> native.Step:
    (pipeline,) = loaded.device.pipelines([_WIDEN])
    bound = loaded.bind_group(pipeline, [(halves, 0, halves.size), (floats, 0, floats.size)])
    return pipeline, bound, (min(-(-floats.size // 4096), 4096), 1, 1)
