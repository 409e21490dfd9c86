"""The host path of a run: arrays in, one submit, one wait, arrays out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.runtime import native
from wgtorch.runtime.inputs import from_storage, storage_of
from wgtorch.runtime.machine import Machine
from wgtorch.runtime.plan import Port


class RoundTrip:
    """Reuses two staging buffers, and encodes each run's commands during the run before.

    A run that is interrupted leaves the staging buffers in an unknown state: make a new one.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine, self._gpu = machine, machine.device.gpu
        plan, buffers = machine.plan, machine.buffers
        self._inputs, self._outputs = _spans(plan.inputs), _spans(plan.outputs)
        self._status_at = _end(self._outputs)
        self._up = native.Staging(self._gpu, _end(self._inputs), upload=True)
        self._down = native.Staging(self._gpu, self._status_at + 4, upload=False)
        up, down = self._up.buffer, self._down.buffer
        before = [(up, a, buffers[port.buffer], 0, b - a) for port, a, b in self._inputs]
        after = [(buffers[port.buffer], 0, down, a, b - a) for port, a, b in self._outputs]
        if machine.status:
            after.append((machine.status, 0, down, self._status_at, 4))
        self._recording = native.Recording(self._gpu, before, machine.steps, after)
        self._up.request()
        self._next = self._recording.encode()

    def run(self, arrays: Sequence[NDArray[Any]]) -> tuple[list[NDArray[Any]], int]:
        """The outputs, and the status word."""
        memory = self._up.memory()
        for (_, start, end), array in zip(self._inputs, arrays, strict=True):
            memory[start:end] = array.reshape(-1).view(np.uint8)
        self._up.unmap()
        native.submit(self._gpu, [self._next])
        self._down.request()
        self._up.request()
        self._next = self._recording.encode()
        memory = self._down.memory()
        outputs = [
            from_storage(memory[start:end].view(storage_of(port.dtype)), port.dtype).reshape(
                port.shape
            )
            for port, start, end in self._outputs
        ]
        status = int(memory[self._status_at :][:4].view(np.uint32)[0])
        self._down.unmap()
        return outputs, status

    def close(self) -> None:
        self._up.destroy()
        self._down.destroy()


def _spans(ports: Sequence[Port]) -> list[tuple[Port, int, int]]:
    """Where each port's bytes start and end in a staging buffer."""
    sizes = [4 * math.prod(port.shape) for port in ports]
    starts = itertools.accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    return [(p, at, at + size) for p, at, size in zip(ports, starts, sizes, strict=False)]


def _end(spans: Sequence[tuple[Port, int, int]]) -> int:
    return spans[-1][2] if spans else 0
