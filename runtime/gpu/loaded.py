"""A Plan loaded on a device: its buffers, weights, pipelines and bind groups."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.errors import DeviceError
from wgtorch.ops.core.layout import gather
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.plan import Dispatch, Observation, Plan
from wgtorch.runtime.gpu import backends, native, patches
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.fitting import Fit, Fitter
from wgtorch.runtime.gpu.uploading import upload

Range = tuple[wgpu.GPUBuffer, int, int]
"""A buffer, an offset in it, and a size."""
DOWNLOAD_BYTES = 2**23
USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
UNIFORM = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST


class LoadedPlan:
    def __init__(self, plan: Plan, program: Program, device: Device) -> None:
        self.plan, self.device, self.program = plan, device, program
        self._owned: list[wgpu.GPUBuffer] = []
        """The Plan's buffers in their order, then any others."""
        total = sum(buffer.size for buffer in plan.buffers)
        try:
            with device.reporting(f"load a program of {total:,} bytes"):
                self._load()
        except BaseException:
            self.close()
            raise

    def _load(self) -> None:
        plan, device = self.plan, self.device
        self.buffers = [self.own_buffer(buffer.size) for buffer in plan.buffers]
        self.status = self.buffers[-1] if plan.faults else None
        self.clear_status: list[native.Copy] = []
        """Goes before a run that could otherwise inherit an earlier one's fault."""
        if self.status:
            self.clear_status.append((self.own_buffer(4), 0, self.status, 0, 4))
        self._upload_weights(range(len(plan.buffers)))
        compiled = device.pipelines(plan.shaders)
        if not plan.sizes:
            self.steps = [self.bind(each, compiled[each.shader]) for each in plan.dispatches]
            return
        self.fitter = fitter = Fitter(plan)
        self.sizes = self.own_buffer(max(fitter.size, 16), UNIFORM)
        self._tiers: list[list[native.Step]] = []
        for tier, start, (offsets, _) in zip(plan.tiers, fitter.starts, fitter.places, strict=True):
            places = ((self.sizes, start + offsets.get(each.sizes, 0)) for each in tier.dispatches)
            pairs = zip(tier.dispatches, places, strict=True)
            self._tiers.append([self.bind(each, compiled[each.shader], at) for each, at in pairs])
        for fit in fitter.least():
            self.write_sizes(fit)

    def steps_for(self, fit: Fit | None) -> list[native.Step]:
        """The dispatches of a run, which has a fit if its sizes vary."""
        if fit is None:
            return self.steps
        pairs = zip(self._tiers[fit.tier], fit.groups.tolist(), strict=True)
        return [(pipeline, bound, (x, y, z)) for (pipeline, bound, (_, y, z)), x in pairs]

    def write_sizes(self, fit: Fit) -> None:
        if fit.uniforms.size:
            self.device.gpu.queue.write_buffer(self.sizes, fit.offset, fit.uniforms)

    def own_buffer(self, size: int, usage: int = USAGE) -> wgpu.GPUBuffer:
        """A buffer of zeros that lasts until `close`."""
        made = self.device.gpu.create_buffer(size=size, usage=usage)
        patches.protect(made)
        self._owned.append(made)
        return self._owned[-1]

    def _upload_weights(self, indices: Iterable[int]) -> None:
        pairs = ((self.plan.buffers[index], self.buffers[index]) for index in indices)
        upload(self.device.gpu, self.program, [pair for pair in pairs if pair[0].weights])

    def reset_state(self) -> None:
        gpu, indices = self.device.gpu, [port.buffer for port in self.plan.state]
        encoder = gpu.create_command_encoder()
        for index in indices:
            encoder.clear_buffer(self.buffers[index])
        native.submit(gpu, [encoder.finish()])
        self._upload_weights(indices)

    def bind(
        self,
        dispatch: Dispatch,
        pipeline: wgpu.GPUComputePipeline,
        sizes: tuple[wgpu.GPUBuffer, int] | None = None,
    ) -> native.Step:
        """`sizes` is where the dispatch's lie. Without, they must be plain numbers."""
        ranges = [(self.buffers[each.buffer], each.offset, each.size) for each in dispatch.bindings]
        if dispatch.sizes:
            size = -(-len(dispatch.sizes) // 4) * 16
            if sizes is None:
                sizes = self.own_buffer(size, UNIFORM), 0
                self.device.gpu.queue.write_buffer(*sizes, np.array(dispatch.sizes, np.int32))
            ranges.append((*sizes, size))
        return pipeline, self.bind_group(pipeline, ranges), dispatch.groups

    def bind_group(
        self, pipeline: wgpu.GPUComputePipeline, ranges: Sequence[Range]
    ) -> wgpu.GPUBindGroup:
        entries: Any = [
            {"binding": position, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for position, (buffer, offset, size) in enumerate(ranges)
        ]
        layout = pipeline.get_bind_group_layout(0)
        return self.device.gpu.create_bind_group(layout=layout, entries=entries)

    def execute(
        self, before: Sequence[native.Copy] = (), steps: Sequence[native.Step] = ()
    ) -> None:
        """Submit one-off work, without waiting for it."""
        gpu = self.device.gpu
        native.submit(gpu, [native.Recording(gpu, before, steps).encode()])

    def write(self, buffer: int, array: NDArray[Any]) -> None:
        if array.size:
            words = np.pad(array.reshape(-1), (0, 1)) if array.nbytes % 4 else array.reshape(-1)
            self.device.gpu.queue.write_buffer(self.buffers[buffer], 0, words)

    def read(self, buffer: int, dtype: str) -> NDArray[Any]:
        source = self.buffers[buffer]
        return download(self.device, source, source.size).view(dtype)

    def observe(self, seen: Observation) -> NDArray[Any]:
        """A value's elements. Only the part of the buffer that holds them is read."""
        start, size, layout = seen.window()
        memory = download(self.device, self.buffers[seen.buffer], size, start)
        return gather(memory.view(seen.storage), layout)

    def check_status(self, code: int | None = None, ignored: int = 0) -> None:
        """Raise the fault that a kernel reported in this run, unless it is among the first few."""
        if code is None:
            code = int(self.read(-1, "uint32")[0]) if self.status else 0
        if code > ignored:
            raise DeviceError(self.plan.faults[code - 1])

    def close(self) -> None:
        # Pending writes name these buffers, and a later submit would abort on a destroyed one.
        with contextlib.suppress(*backends.errors()):  # A lost device has nothing pending.
            native.submit(self.device.gpu, [])
            native.wait(self.device.gpu)
        self.steps, self._tiers, self.buffers = [], [], []
        # Another thread may be about to submit a copy of an input or output, which would abort on
        # a destroyed buffer. Those are freed with their last `GpuTensor` instead.
        ports = {port.buffer for port in (*self.plan.inputs, *self.plan.outputs)}
        while self._owned:
            patches.unprotect(buffer := self._owned.pop())
            if len(self._owned) not in ports:
                buffer.destroy()


def download(
    device: Device, buffer: wgpu.GPUBuffer, size: int, offset: int = 0
) -> NDArray[np.uint8]:
    """Read part of a buffer."""
    return download_joined(device, [(buffer, offset, size)])


def download_joined(device: Device, ranges: Sequence[Range]) -> NDArray[np.uint8]:
    """Read ranges end to end, in pieces, through a staging buffer that the device keeps."""
    ends = list(itertools.accumulate(size for _, _, size in ranges))
    with device.reporting("read a buffer"):
        try:  # Taken out while in use: it is not shared, nor reused after an interruption.
            staging = device.idle_staging.pop()
        except IndexError:
            staging = native.Staging(device.gpu, DOWNLOAD_BYTES, upload=False)
        result = np.empty(ends[-1], np.uint8)
        for start in range(0, result.size, DOWNLOAD_BYTES):
            piece, copies = result[start : start + DOWNLOAD_BYTES], []
            for (buffer, offset, size), end in zip(ranges, ends, strict=True):
                first, last = max(end - size, start), min(end, start + piece.size)
                if first < last:
                    source = buffer, offset + first - (end - size)
                    copies.append((*source, staging.buffer, first - start, last - first))
            native.submit(device.gpu, [native.Recording(device.gpu, copies).encode()])
            staging.request()
            piece[:] = staging.memory()[: piece.size]
            staging.unmap()
        device.idle_staging.append(staging)
        return result
