"""Runs a program whose one output, a number, is the next run's first input.

The number is fed back on the GPU, so several runs are in flight while the host reads the oldest.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.sizes import Point
from wgtorch.program.model import Program
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.commands import SizedCommands
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.runner import Runner

IN_FLIGHT = 3


class Stepper(Runner):
    """Its runs skip the work on held inputs, which `hold` does."""

    def __init__(self, program: Program, device: DeviceChoice) -> None:
        super().__init__(program, device)
        self._ports = {port.name: port for port in self.plan.inputs}
        # A software adapter gains nothing by running ahead, and would finish what is abandoned.
        count = 1 if self.device.software else IN_FLIGHT
        self._slots = [native.Staging(self.device.gpu, 16, upload=False) for _ in range(count)]
        self._idle = list(self._slots)
        self._pending: collections.deque[native.Staging] = collections.deque()

    @property
    def has_room(self) -> bool:
        return bool(self._idle)

    def abandon(self) -> None:
        """Forget the runs in flight, wherever an interruption left them."""
        with self._turn():
            self._pending.clear()
            if len(self._idle) < len(self._slots):
                for slot in self._slots:
                    slot.reset()
                self._idle = list(self._slots)

    def write(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Inputs by name, as they are stored. Each stays until it is written again."""
        with self._turn():
            for name, array in arrays.items():
                self._loaded.write(self._ports[name].buffer, array)

    def hold(self, point: Point) -> None:
        with self._turn():
            loaded, fit = self._loaded, self._loaded.fitter.fit(point)
            loaded.write_sizes(fit)
            loaded.execute(loaded.clear_status, loaded.steps_for(fit)[: self.plan.held])
            loaded.check_status()

    def start(self, point: Point) -> None:
        with self._turn():
            loaded, gpu, slot = self._loaded, self.device.gpu, self._idle.pop()
            loaded.write_sizes(fit := loaded.fitter.fit(point))
            result, fed = (loaded.buffers[p[0].buffer] for p in (fit.outputs, fit.inputs))
            copies = [(result, 0, slot.buffer, 0, 4), (result, 0, fed, 0, 4)]
            copies += [(loaded.status, 0, slot.buffer, 4, 4)] if loaded.status else []
            native.submit(gpu, [self._resident.take(fit), native.Recording(gpu, copies).encode()])
            slot.request()
            self._pending.append(slot)
            self._resident.prepare()

    def finish(self) -> int:
        """Wait for the oldest run in flight, and return its number."""
        with self._turn():
            slot = self._pending.popleft()
            result, status = slot.memory()[:8].view(np.int32).tolist()
            slot.unmap()
            self._idle.append(slot)
            self._loaded.check_status(status)
            return int(result)

    def _sized_commands(self) -> SizedCommands:
        return SizedCommands(self._loaded, skip=self.plan.held)
