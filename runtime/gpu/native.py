"""Every private call into wgpu-py and wgpu-native.

The public API costs three times as much for each encoded dispatch, allocates a staging buffer
for each transfer, and waits through a second thread. pyproject.toml pins the wgpu versions that
this file knows, and tests/runtime/test_native.py notices when one of these names changes.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from wgtorch.errors import require
from wgtorch.runtime.gpu import patches

Copy = tuple[wgpu.GPUBuffer, int, wgpu.GPUBuffer, int, int]
"""Source, its offset, destination, its offset, and size."""
Step = tuple[wgpu.GPUComputePipeline, wgpu.GPUBindGroup, tuple[int, int, int]]

_checked: Any = _api.libf  # The same functions as `lib`, raising what the device reports.
_map_results: dict[int, int] = {}
_map_tickets = itertools.count(1)
_interrupted = threading.local()
_probes: weakref.WeakKeyDictionary[wgpu.GPUDevice, Any] = weakref.WeakKeyDictionary()


patches.parse_types_quickly(ffi)
_NOTHING = ffi.new("char[]", 4)


def _defer(kind: type, error: BaseException, traceback: object) -> None:
    """Ctrl-C can land inside the callback, where cffi would print it and carry on."""
    _interrupted.error = error


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", onerror=_defer)  # type: ignore[untyped-decorator]
def _on_mapped(status: int, message: object, ticket: object, unused: object) -> None:
    _map_results[int(ffi.cast("uintptr_t", ticket))] = status


def owner(buffer: wgpu.GPUBuffer) -> wgpu.GPUDevice:
    device: wgpu.GPUDevice = buffer._device
    return device


def is_destroyed(unmapped: wgpu.GPUBuffer) -> bool:
    """Unmapping is the one harmless call whose complaint tells. A submit would abort instead."""
    return "has been destroyed" in _try_unmap(unmapped)


def _try_unmap(buffer: wgpu.GPUBuffer) -> str:
    """The device's complaint, if it has one."""
    try:
        _checked.wgpuBufferUnmap(buffer._internal)
    except wgpu.GPUValidationError as error:
        # wgpu's errors form a cycle with their tracebacks, which would keep every caller's arrays.
        return str(error.with_traceback(None))
    return ""


def timestamp_period(device: wgpu.GPUDevice) -> float:
    """Nanoseconds in one tick of a timestamp query."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal))


def unchecked_shader(device: wgpu.GPUDevice, code: str) -> wgpu.GPUShaderModule:
    """A module without naga's index clamps and loop counters, which keep loops from unrolling."""
    text = ffi.new("char[]", encoded := code.encode())
    chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
    source = ffi.new("WGPUShaderSourceWGSL *", {"chain": chain, "code": [text, len(encoded)]})
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
    handle = _checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    return _api.GPUShaderModule("", handle, device)


class Recording:
    """Copies, then dispatches, then copies. A command buffer runs once, so each run encodes one."""

    def __init__(
        self,
        device: wgpu.GPUDevice,
        before: Sequence[Copy] = (),
        steps: Sequence[Step] = (),
        after: Sequence[Copy] = (),
    ) -> None:
        self._device = device
        self._alive = before, steps, after
        self._before, self._after = (
            [(a._internal, i, b._internal, j, size) for a, i, b, j, size in copies if size]
            for copies in (before, after)
        )
        self._steps = [(p._internal, bound._internal, *groups) for p, bound, groups in steps]

    def record(self) -> wgpu.GPUCommandEncoder:
        """The quick part of encoding, which needs Python. `finish` does the rest."""
        null, copy = ffi.NULL, lib.wgpuCommandEncoderCopyBufferToBuffer
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device._internal, null)
        owned = _api.GPUCommandEncoder("", encoder, self._device)
        for arguments in self._before:
            copy(encoder, *arguments)
        if self._steps:
            compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
            try:
                for pipeline, bound, x, y, z in self._steps:
                    set_pipeline(compute, pipeline)
                    set_bind_group(compute, 0, bound, 0, null)
                    dispatch(compute, x, y, z)
                lib.wgpuComputePassEncoderEnd(compute)
            finally:
                lib.wgpuComputePassEncoderRelease(compute)
        for arguments in self._after:
            copy(encoder, *arguments)
        return owned

    def encode(self) -> wgpu.GPUCommandBuffer:
        return finish(self.record())

    def __len__(self) -> int:
        return len(self._steps)


def finish(encoder: wgpu.GPUCommandEncoder) -> wgpu.GPUCommandBuffer:
    """Raises what is invalid in a recording, bar destroyed buffers. A submit would abort on it."""
    handle = _checked.wgpuCommandEncoderFinish(encoder._internal, ffi.NULL)
    return _api.GPUCommandBuffer("", handle, encoder._device)


def submit(device: wgpu.GPUDevice, commands: Sequence[wgpu.GPUCommandBuffer]) -> None:
    # A submit to a lost device aborts the process. An empty write raises instead, and never
    # reaches the driver.
    if (probe := _probes.get(device)) is None:
        probe = _probes[device] = device.create_buffer(size=4, usage="COPY_DST")
        probe._device = None
    _checked.wgpuQueueWriteBuffer(device.queue._internal, probe._internal, 0, _NOTHING, 0)
    handles = [each._internal for each in commands]
    lib.wgpuQueueSubmit(device.queue._internal, len(handles), handles)


def wait(device: wgpu.GPUDevice) -> None:
    """Block until the device has finished all that was submitted."""
    lib.wgpuDevicePoll(device._internal, True, ffi.NULL)
    if (error := _interrupted.__dict__.pop("error", None)) is not None:
        raise error


class Staging:
    """A reusable buffer that the host maps, to write uploads into or to read results from."""

    def __init__(self, device: wgpu.GPUDevice, size: int, *, upload: bool) -> None:
        usage = wgpu.BufferUsage
        flags = usage.MAP_WRITE | usage.COPY_SRC if upload else usage.MAP_READ | usage.COPY_DST
        self.buffer = device.create_buffer(size=max(size, 16), usage=flags)
        self._device = device
        self._mode = lib.WGPUMapMode_Write if upload else lib.WGPUMapMode_Read
        self._ticket = 0

    def request(self) -> None:
        """Ask for the mapping, which comes once the work submitted so far is done with it."""
        self._ticket = next(_map_tickets)
        callback = {
            "mode": lib.WGPUCallbackMode_AllowProcessEvents,
            "callback": _on_mapped,
            "userdata1": ffi.cast("void *", self._ticket),
        }
        info = ffi.new("WGPUBufferMapCallbackInfo *", callback)[0]
        _checked.wgpuBufferMapAsync(self.buffer._internal, self._mode, 0, self.buffer.size, info)

    def memory(self) -> NDArray[np.uint8]:
        """Wait for the requested mapping. The array is valid until `unmap`."""
        while self._ticket not in _map_results:
            wait(self._device)
        mapped = _map_results.pop(self._ticket) == lib.WGPUMapAsyncStatus_Success
        require(mapped, "the GPU device was lost, or ran out of memory, during a transfer")
        address = lib.wgpuBufferGetMappedRange(self.buffer._internal, 0, self.buffer.size)
        return np.frombuffer(ffi.buffer(address, self.buffer.size), np.uint8)

    def unmap(self) -> None:
        lib.wgpuBufferUnmap(self.buffer._internal)

    def reset(self) -> None:
        """Leave it unmapped, whatever state an interruption left it in."""
        wait(self._device)
        _map_results.pop(self._ticket, None)
        _try_unmap(self.buffer)

    def destroy(self) -> None:
        self.reset()
        self.buffer.destroy()
