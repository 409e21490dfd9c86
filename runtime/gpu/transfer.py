"""The host path of a run: arrays in, one submit, one wait, arrays out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.ops.core.sizes import largest
from wgtorch.runtime.compiler.plan import Port
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.commands import Commands, Copies, SizedCommands
from wgtorch.runtime.gpu.fitting import Fit
from wgtorch.runtime.gpu.host_memory import Recycler, copy
from wgtorch.runtime.gpu.loaded import USAGE, LoadedPlan
from wgtorch.runtime.gpu.pacing import Pacer
from wgtorch.runtime.inputs import result_dtype, storage_of

_Parts = tuple[Sequence[native.Copy], Sequence[native.Step], Sequence[native.Copy]]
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

    def __init__(self, loaded: LoadedPlan, pacer: Pacer, widths: Sequence[int]) -> None:
        self._loaded, self._pacer, self._gpu = loaded, pacer, loaded.device.gpu
        gpu, plan = self._gpu, loaded.plan
        *self._input_starts, self._sizes_at = _starts(plan.inputs, widths)
        *self._output_starts, self._status_at = _starts(plan.outputs, [4] * len(plan.outputs))
        sizes = loaded.fitter.size if plan.sizes else 0
        self._up = native.Staging(gpu, self._sizes_at + sizes, upload=True)
        self._down = native.Staging(gpu, self._status_at + 4, upload=False)
        self._commands: Commands | SizedCommands
        self._fixed: _Parts = (), (), ()
        if plan.sizes:
            self._stage_least_sizes()
            # A bound method would make a cycle, which holds memory until a collection.
            copies = functools.partial(RoundTrip._copies, weakref.proxy(self))
            self._commands = SizedCommands(loaded, copies, awaited=True)
        else:
            self._fixed = self._parts(widths)
            recording = native.Recording(gpu, *self._fixed, awaited=True)
            self._commands = Commands(loaded.device, recording)
        self._up.request()
        self._interrupted, self._results = False, Recycler(len(plan.outputs))

    def _parts(self, widths: Sequence[int]) -> _Parts:
        loaded, plan = self._loaded, self._loaded.plan
        before: list[native.Copy] = []
        steps: list[native.Step] = []
        for port, start, width in zip(plan.inputs, self._input_starts, widths, strict=True):
            destination = loaded.buffers[port.buffer]
            if width == 2:
                halves = self._gpu.create_buffer(size=destination.size // 2, usage=USAGE)
                steps.append(_widening(loaded, halves, destination))
                destination = halves
            size = -(-width * math.prod(port.shape) // 4) * 4
            before.append((self._up.buffer, start, destination, 0, size))
        after = self._downloads([math.prod(port.shape) for port in plan.outputs])
        return before, steps + loaded.steps, after

    def _copies(self, fit: Fit) -> Copies:
        loaded, up, lengths = self._loaded, self._up.buffer, fit.lengths
        inputs = [
            (up, start, loaded.buffers[port.buffer], 0, 4 * length)
            for port, start, length in zip(fit.inputs, self._input_starts, lengths, strict=False)
        ]
        sizes = (up, self._sizes_at + fit.offset, loaded.sizes, fit.offset, fit.uniforms.nbytes)
        return [*inputs, sizes], self._downloads(lengths[len(inputs) :])

    def _downloads(self, lengths: Sequence[int]) -> list[native.Copy]:
        loaded, down = self._loaded, self._down.buffer
        status = [(loaded.status, 0, down, self._status_at, 4)] if loaded.status else []
        return status + [
            (loaded.buffers[port.buffer], 0, down, start, 4 * length)
            for port, start, length in zip(
                loaded.plan.outputs, self._output_starts, lengths, strict=True
            )
        ]

    def _stage_least_sizes(self) -> None:
        """For the spare commands, which closing runs."""
        self._up.request()
        memory = self._up.memory()
        for fit in self._loaded.fitter.least():
            self._stage_sizes(memory, fit)
        self._up.unmap()

    def _commands_for(self, fit: Fit | None) -> native.Encoded:
        if not self._pacer.is_long(fit):
            return self._commands.take(fit)
        if fit is None:
            return self._pacer.last_commands(fit, *self._fixed)
        before, after = self._copies(fit)
        return self._pacer.last_commands(fit, before, self._loaded.steps_for(fit), after)

    def _stage_sizes(self, memory: NDArray[np.uint8], fit: Fit) -> None:
        memory[self._sizes_at + fit.offset :][: fit.uniforms.nbytes] = fit.uniforms.view(np.uint8)

    def run(
        self, arrays: Sequence[NDArray[Any]], fit: Fit | None
    ) -> tuple[list[NDArray[Any]], int]:
        """The outputs, and the status word."""
        gpu, ports = self._gpu, (fit or self._loaded.plan).outputs
        if self._interrupted:
            self._down.reset()
            self._up.reset()
            self._up.request()
        self._interrupted = True
        memory = self._up.memory()
        for start, array in zip(self._input_starts, arrays, strict=True):
            copy(memory[start : start + array.nbytes], array.reshape(-1).view(np.uint8))
        if fit:
            self._stage_sizes(memory, fit)
        self._up.unmap()
        native.submit(gpu, [self._commands_for(fit)])
        self._down.request()
        self._up.request()
        self._commands.prepare()
        memory = self._down.memory()
        outputs = []
        for port, start in zip(ports, self._output_starts, strict=True):
            stored = memory[start : start + 4 * math.prod(port.shape)].view(storage_of(port.dtype))
            outputs.append(self._results.empty(port.shape, result_dtype(port.dtype)))
            copy(outputs[-1].reshape(-1), stored)
        status = int(memory[self._status_at :][:4].view(np.uint32)[0])
        self._down.unmap()
        self._interrupted = False
        return outputs, status

    def close(self) -> None:
        self._fixed = (), (), ()
        with contextlib.suppress(native.DeviceLostError):
            self._up.reset()
            self._down.reset()
            if self._loaded.plan.sizes:
                self._stage_least_sizes()
            self._commands.close()
            self._up.destroy()
            self._down.destroy()


def _starts(ports: Sequence[Port], widths: Sequence[int]) -> list[int]:
    """Where each port's bytes start in a staging buffer, and then the room for them all."""
    sizes = (width * largest(math.prod(p.shape)) for p, width in zip(ports, widths, strict=True))
    return list(itertools.accumulate((-(-size // 256) * 256 for size in sizes), initial=0))


def _widening(loaded: LoadedPlan, halves: wgpu.GPUBuffer, floats: wgpu.GPUBuffer) -> native.Step:
    (pipeline,) = loaded.device.pipelines([_WIDEN])
    bound = loaded.bind_group(pipeline, [(halves, 0, halves.size), (floats, 0, floats.size)])
    return pipeline, bound, (min(-(-floats.size // 4096), 4096), 1, 1)
