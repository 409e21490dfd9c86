"""A Plan loaded on a device: its buffers, weights, pipelines and bind groups."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError
from wgtorch.runtime import native
from wgtorch.runtime.device import Device
from wgtorch.runtime.plan import Buffer, Dispatch, Plan, Weight

USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class Machine:
    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.device = plan, device
        self.buffers: list[wgpu.GPUBuffer] = []
        total = sum(buffer.size for buffer in plan.buffers)
        try:
            with device.reporting(f"load a program of {total:,} bytes"):
                self._load()
        except BaseException:
            self.close()
            raise
        self.status = self.buffers[-1] if plan.faults else None

    def _load(self) -> None:
        plan, device = self.plan, self.device
        for buffer in plan.buffers:
            self.buffers.append(device.gpu.create_buffer(size=buffer.size, usage=USAGE))
        with ThreadPoolExecutor(1 + (os.cpu_count() or 1)) as pool:
            pipelines = pool.submit(device.pipelines, plan.shaders)
            self._upload_weights(pool)
            compiled = pipelines.result()
        self.steps = [self.bind(each, compiled[each.shader]) for each in plan.dispatches]

    def _upload_weights(self, pool: ThreadPoolExecutor) -> None:
        """Pack a buffer's weights on every core, straight into one reused staging buffer."""
        pairs = zip(self.plan.buffers, self.buffers, strict=True)
        targets: list[tuple[Buffer, wgpu.GPUBuffer]] = [pair for pair in pairs if pair[0].weights]
        if not targets:
            return
        gpu = self.device.gpu
        staging = native.Staging(gpu, max(buffer.size for buffer, _ in targets), upload=True)

        def pack(weight: Weight) -> NDArray[np.uint8]:
            return weight.pack().reshape(-1).view(np.uint8)

        try:
            for buffer, destination in targets:
                staging.request()
                packed = pool.map(pack, buffer.weights)
                memory = staging.memory()
                for weight, data in zip(buffer.weights, packed, strict=True):
                    memory[weight.offset : weight.offset + weight.size] = data
                staging.unmap()
                self.execute(before=[(staging.buffer, 0, destination, 0, buffer.size)])
        finally:
            staging.destroy()

    def bind(self, dispatch: Dispatch, pipeline: wgpu.GPUComputePipeline) -> native.Step:
        ranges = [(self.buffers[each.buffer], each.offset, each.size) for each in dispatch.bindings]
        return pipeline, self.bind_group(pipeline, ranges), dispatch.groups

    def bind_group(
        self, pipeline: wgpu.GPUComputePipeline, ranges: Sequence[tuple[wgpu.GPUBuffer, int, int]]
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
            self.device.gpu.queue.write_buffer(self.buffers[buffer], 0, array.reshape(-1))

    def read(self, buffer: int, dtype: str) -> NDArray[Any]:
        source = self.buffers[buffer]
        return download(self.device, source, source.size).view(dtype)

    def check_status(self, code: int | None = None) -> None:
        """Raise the fault that a kernel reported, and clear it."""
        if self.status is None:
            return
        last = len(self.buffers) - 1
        if code := int(self.read(last, "uint32")[0]) if code is None else code:
            self.write(last, np.zeros(4, np.uint32))
            raise WgtorchError(self.plan.faults[code - 1])

    def close(self) -> None:
        # Pending writes name these buffers, and a later submit would abort on a destroyed one.
        native.submit(self.device.gpu, [])
        native.wait(self.device.gpu)
        self.steps = []
        while self.buffers:
            self.buffers.pop().destroy()


def download(device: Device, buffer: wgpu.GPUBuffer, size: int) -> NDArray[np.uint8]:
    """Read the start of a buffer, through a staging buffer made for the purpose."""
    with device.reporting("read a buffer"):
        staging = native.Staging(device.gpu, size, upload=False)
        try:
            copy = native.Recording(device.gpu, [(buffer, 0, staging.buffer, 0, size)])
            native.submit(device.gpu, [copy.encode()])
            staging.request()
            return staging.memory()[:size].copy()
        finally:
            staging.destroy()
