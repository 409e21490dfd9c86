"""Keeps command buffers ready, so that a run starts with a submit and nothing else.

Encoding costs about 6 µs a dispatch, and a small dispatch runs in 3. Two thirds of that cost is
one native call that needs no interpreter lock, so worker threads take it.

wgpu-native frees a command buffer only once it has been submitted, so closing has to run the spare
ones. The stock therefore grows with use, and a software adapter, whose runs are slow, has none.
"""

from __future__ import annotations

import collections
import contextlib

import wgpu

from wgtorch.runtime.gpu import native, workers
from wgtorch.runtime.gpu.device import Device

AHEAD = 4
RUNS_FOR_EACH_SPARE = 2
FEWEST_DISPATCHES = 16
"""Below this, waking a worker takes longer than encoding."""


class Commands:
    """A supply of command buffers for one recording. Its owner serialises the calls."""

    def __init__(self, device: Device, recording: native.Recording) -> None:
        self._gpu, self._recording, self._taken = device.gpu, recording, 0
        self._threaded = len(recording) >= FEWEST_DISPATCHES
        self._most = 0 if device.software else AHEAD if self._threaded else 1
        self._ready: collections.deque[workers.Job[wgpu.GPUCommandBuffer]] = collections.deque()

    def take(self) -> wgpu.GPUCommandBuffer:
        self._taken += 1
        return self._ready.popleft().result() if self._ready else self._recording.encode()

    def prepare(self) -> None:
        """Call this after a submit, while the GPU is busy."""
        while len(self._ready) < min(self._most, self._taken // RUNS_FOR_EACH_SPARE):
            if self._threaded:
                self._ready.append(workers.start(native.finish, self._recording.record()))
            else:
                self._ready.append(workers.Job(self._recording.encode).run())

    def close(self) -> None:
        """The buffers that the recording names must still exist, and be unmapped."""
        while self._ready:
            with contextlib.suppress(wgpu.GPUError):  # It was never made, or the device is lost.
                native.submit(self._gpu, [self._ready.pop().result()])
        self._recording = native.Recording(self._gpu)  # It held every buffer that it names.
