"""The private calls that are the same in wgpu and in Dawn. backends.py has the others.

The public API costs three times as much for each encoded dispatch, allocates a staging buffer
for each transfer, and waits through a second thread. pyproject.toml pins the versions that
this file knows, and tests/runtime/test_native.py notices when one of these names changes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.environment import variable
from wgtorch.errors import require
from wgtorch.runtime.gpu import backends
from wgtorch.runtime.gpu.backends import Backend

Copy = tuple[wgpu.GPUBuffer, int, wgpu.GPUBuffer, int, int]
"""Source, its offset, destination, its offset, and size."""
Step = tuple[wgpu.GPUComputePipeline, wgpu.GPUBindGroup, tuple[int, int, int]]
Encoded: TypeAlias = wgpu.GPUCommandBuffer | tuple[wgpu.GPUCommandBuffer, ...]
"""A recording's commands, or those of each of its parts."""

TIMEOUT_SECONDS = 60.0
SECONDS_FOR_EACH_SUBMIT = 2.0
"""Added to the timeout, so that a long queue is not taken for a GPU that has hung."""
SPIN_SECONDS = 0.02
"""Poll without a pause for this long. After that, a sleep costs about a hundredth of the wait."""
FIRST_PART, PART_GROWTH = 12, 3
"""In dispatches. The GPU takes about as long over those so far as Dawn does to submit the next."""

_results: dict[int, int] = {}
_tickets = itertools.count(1)
_interrupted = threading.local()
_queues: weakref.WeakKeyDictionary[wgpu.GPUDevice, _Queue] = weakref.WeakKeyDictionary()


class DeviceLostError(wgpu.GPUError):  # type: ignore[misc]
    """The device is gone, or has hung. Nothing more will run on it."""


@dataclasses.dataclass
class _Queue:
    """What is known of a device's queue. It must not keep the device alive."""

    backend: Backend
    probe: Any
    software: bool
    timeout: float
    submits: int = 0
    lost: str = ""


def _queue(device: wgpu.GPUDevice) -> _Queue:
    if (queue := _queues.get(device)) is None:
        timeout = _timeout()
        probe: Any = device.create_buffer(size=4, usage="COPY_DST")
        probe._device = None
        software = device.adapter.info["adapter_type"] == "CPU"
        queue = _queues[device] = _Queue(backends.of(device), probe, software, timeout)
    return queue


def _timeout() -> float:
    text, seconds = variable("WGTORCH_TIMEOUT") or TIMEOUT_SECONDS, math.nan
    with contextlib.suppress(ValueError):
        seconds = float(text)
    require(seconds > 0, f"WGTORCH_TIMEOUT must be a positive number of seconds, not {text!r}")
    return seconds


def _defer(kind: type, error: BaseException, traceback: object) -> None:
    """Ctrl-C can land inside the callback, where cffi would print it and carry on."""
    _interrupted.error = error


def _on_done(status: int, message: object, ticket: object, unused: object) -> None:
    _results[int(backends.WGPU.ffi.cast("uintptr_t", ticket))] = status


@functools.cache
def _callback(backend: Backend, kind: str) -> Any:
    return backend.ffi.callback(kind, _on_done, onerror=_defer)


def _callback_info(backend: Backend, kind: str, ticket: int) -> Any:
    ffi, mode = backend.ffi, backend.lib.WGPUCallbackMode_AllowProcessEvents
    fields = {"callback": _callback(backend, kind), "userdata1": ffi.cast("void *", ticket)}
    return ffi.new(f"{kind}Info *", {"mode": mode, **fields})[0]


def owner(buffer: wgpu.GPUBuffer) -> wgpu.GPUDevice:
    device: wgpu.GPUDevice = buffer._device
    return device


def is_destroyed(unmapped: wgpu.GPUBuffer) -> bool:
    """Unmapping is the one harmless call whose complaint tells, where a submit would abort.

    Dawn does not complain, and its submit raises.
    """
    return "has been destroyed" in _try_unmap(unmapped)


def _try_unmap(buffer: wgpu.GPUBuffer) -> str:
    """The device's complaint, if it has one."""
    backend = backends.of(buffer)
    try:
        backend.checked.wgpuBufferUnmap(buffer._internal)
    except backend.package.GPUValidationError as error:
        # wgpu's errors form a cycle with their tracebacks, which would keep every caller's arrays.
        return str(error.with_traceback(None))
    return ""


class Recording:
    """Copies, then dispatches, then copies. A command buffer runs once, so each run encodes one.

    Dawn spends microseconds on each dispatch as it submits, before the GPU may start. So a
    recording that is `awaited`, by a host with nothing else in flight, goes in growing parts.
    """

    def __init__(
        self,
        device: wgpu.GPUDevice,
        before: Sequence[Copy] = (),
        steps: Sequence[Step] = (),
        after: Sequence[Copy] = (),
        *,
        awaited: bool = False,
    ) -> None:
        self._device, self._backend = device, backends.of(device)
        self._alive = before, steps, after
        self._before, self._after = (
            [(a._internal, i, b._internal, j, size) for a, i, b, j, size in copies if size]
            for copies in (before, after)
        )
        self._steps = [(p._internal, bound._internal, *groups) for p, bound, groups in steps]
        self._parts: list[Recording] = []
        if awaited and self._backend.translates_at_submit:
            start, stop = 0, FIRST_PART
            while stop + FIRST_PART <= len(steps):
                self._parts.append(Recording(device, before, steps[start:stop]))
                before, start, stop = (), stop, stop * PART_GROWTH
            self._parts.append(Recording(device, before, steps[start:], after))

    def record(self) -> wgpu.GPUCommandEncoder:
        """The quick part of encoding, which needs Python. `finish` does the rest."""
        lib, null = self._backend.lib, self._backend.ffi.NULL
        copy = lib.wgpuCommandEncoderCopyBufferToBuffer
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device._internal, null)
        owned: wgpu.GPUCommandEncoder = self._backend.api.GPUCommandEncoder(
            "", encoder, self._device
        )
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

    def encode(self) -> Encoded:
        return tuple(finish(part.record()) for part in self._parts) or finish(self.record())

    def __len__(self) -> int:
        return len(self._steps)


def finish(encoder: wgpu.GPUCommandEncoder) -> wgpu.GPUCommandBuffer:
    """Raises what is invalid in a recording, bar destroyed buffers. A submit would abort on it."""
    backend = backends.of(encoder)
    handle = backend.checked.wgpuCommandEncoderFinish(encoder._internal, backend.ffi.NULL)
    return backend.api.GPUCommandBuffer("", handle, encoder._device)


def submit(device: wgpu.GPUDevice, commands: Sequence[Encoded]) -> None:
    queue = _queue(device)
    _require_alive(device, queue)
    batches: list[list[Any]] = [[]]
    for each in commands:
        first, *later = each if isinstance(each, tuple) else (each,)
        batches[-1].append(first._internal)
        batches += ([part._internal] for part in later)
    queue.submits += len(batches)
    send = functools.partial(queue.backend.lib.wgpuQueueSubmit, device.queue._internal)
    list(map(send, map(len, batches), batches))  # No Python runs, so Ctrl-C cannot split a run.
    queue.backend.check_submitted()


def wait(device: wgpu.GPUDevice) -> None:
    """Block until the device has finished all that was submitted."""
    _require_alive(device, queue := _queue(device))
    ticket = next(_tickets)
    info = _callback_info(queue.backend, "WGPUQueueWorkDoneCallback", ticket)
    queue.backend.lib.wgpuQueueOnSubmittedWorkDone(device.queue._internal, info)
    _await(device, ticket)
    _require_alive(device, queue)


def is_lost(device: wgpu.GPUDevice) -> bool:
    """Whether a submit or a wait has found it so."""
    return device in _queues and bool(_queues[device].lost)


def _require_alive(device: wgpu.GPUDevice, queue: _Queue) -> None:
    """A submit to a lost device aborts in wgpu, and does nothing in Dawn."""
    if not queue.lost and not queue.backend.is_alive(device, queue.probe):
        queue.lost = "the device was lost or destroyed. Make a new Runner."
    if queue.lost:
        raise DeviceLostError(queue.lost)


def _await(device: wgpu.GPUDevice, ticket: int) -> int:
    """Poll until a callback has come, and return its status.

    wgpu's blocking poll has no time limit, ignores Ctrl-C, and on Metal never returns once the
    system has killed the work. Only a software adapter gets it, because that has no watchdog, may
    rightly take minutes, and needs the core that spinning would take.
    """
    if ticket not in _results:
        queue, start = _queue(device), time.monotonic()
        limit = queue.timeout + SECONDS_FOR_EACH_SUBMIT * queue.submits
        while ticket not in _results:
            if queue.lost:
                raise DeviceLostError(queue.lost)
            if queue.backend.poll(device, queue.software):
                queue.submits = 0
            if _interrupted.__dict__:
                raise _interrupted.__dict__.pop("error")
            if (waited := time.monotonic() - start) > SPIN_SECONDS and ticket not in _results:
                _require_alive(device, queue)
                if waited > limit and not queue.software:
                    _give_up(device, queue, waited)
                time.sleep(min(waited / 200, 0.01))
    return _results.pop(ticket)


def _give_up(device: wgpu.GPUDevice, queue: _Queue, waited: float) -> None:
    # Releasing a device waits for its work, so this one is never released.
    queue.backend.lib.wgpuDeviceAddRef(device._internal)
    queue.backend.lib.wgpuQueueAddRef(device.queue._internal)
    queue.lost = (
        f"the GPU gave no answer in {waited:.0f} s. The system may have stopped work that took too "
        "long: try smaller inputs, in a new Runner. If it is only slow, set WGTORCH_TIMEOUT to "
        "more seconds."
    )


class Staging:
    """A reusable buffer that the host maps, to write uploads into or to read results from."""

    def __init__(self, device: wgpu.GPUDevice, size: int, *, upload: bool) -> None:
        usage = wgpu.BufferUsage
        flags = usage.MAP_WRITE | usage.COPY_SRC if upload else usage.MAP_READ | usage.COPY_DST
        self.buffer = device.create_buffer(size=max(size, 16), usage=flags)
        self._device, self._backend = device, backends.of(device)
        lib = self._backend.lib
        self._mode = lib.WGPUMapMode_Write if upload else lib.WGPUMapMode_Read
        self._range = lib.wgpuBufferGetMappedRange if upload else lib.wgpuBufferGetConstMappedRange
        self._ticket = 0
        self._info = _callback_info(self._backend, "WGPUBufferMapCallback", self._ticket)

    def request(self) -> None:
        """Ask for the mapping, which comes once the work submitted so far is done with it."""
        self._ticket = next(_tickets)
        backend, buffer, info = self._backend, self.buffer, self._info
        info.userdata1 = backend.ffi.cast("void *", self._ticket)
        backend.checked.wgpuBufferMapAsync(buffer._internal, self._mode, 0, buffer.size, info)

    def memory(self) -> NDArray[np.uint8]:
        """Wait for the requested mapping. The array is valid until `unmap`."""
        mapped = _await(self._device, self._ticket) == self._backend.lib.WGPUMapAsyncStatus_Success
        address = mapped and self._range(self.buffer._internal, 0, self.buffer.size)
        if not address:
            _require_alive(self._device, _queue(self._device))
        require(address, "the GPU device was lost, or ran out of memory, during a transfer")
        return np.frombuffer(self._backend.ffi.buffer(address, self.buffer.size), np.uint8)

    def unmap(self) -> None:
        self._backend.lib.wgpuBufferUnmap(self.buffer._internal)

    def reset(self) -> None:
        """Leave it unmapped, whatever state an interruption left it in."""
        wait(self._device)
        _results.pop(self._ticket, None)
        _try_unmap(self.buffer)

    def destroy(self) -> None:
        self.reset()
        self.buffer.destroy()
