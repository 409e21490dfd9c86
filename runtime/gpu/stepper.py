"""Runs a program whose first output, a few numbers, can be the next run's first input.

They are fed back on the GPU, so several runs are in flight while the host reads the oldest.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.ops.core.sizes import Point
from wgtorch.program.generation import BIASES, MASK
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.plan import Port
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.commands import SizedCommands
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.fitting import Fit
from wgtorch.runtime.gpu.loaded import LoadedPlan
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.runtime.inputs import storage_of

IN_FLIGHT = 3
LATE = (BIASES, MASK)
_LEAST_STAGING = 256


class _Supplies(SizedCommands):
    """Commands for whole runs, and once any is asked for, for runs as far as their `stops`."""

    def __init__(self, loaded: LoadedPlan) -> None:
        super().__init__(loaded, skip=loaded.plan.held)
        late = {port.buffer for port in loaded.plan.inputs if port.name in LATE}
        self.stops = [
            next(
                (at for at, each in enumerate(own) if late & {b.buffer for b in each.bindings}),
                len(own),
            )
            for own in (tier.dispatches for tier in loaded.plan.tiers)
        ]

    @functools.cached_property
    def heads(self) -> SizedCommands:
        return SizedCommands(self._loaded, skip=self._loaded.plan.held, stops=self.stops)

    def close(self) -> None:
        if heads := vars(self).pop("heads", None):
            heads.close()
        super().close()


class Stepper(Runner):
    """Its runs skip the work on held inputs, which `hold` does.

    A run can begin before its `LATE` inputs are known, and goes as far as it can without them.
    """

    def __init__(self, program: Program, device: DeviceChoice) -> None:
        super().__init__(program, device)
        self._ports = {port.name: port for port in self.plan.inputs}
        # A software adapter gains nothing by running ahead, and would finish what is abandoned.
        self.in_flight = 1 if self.device.software else IN_FLIGHT
        self._stagings: list[native.Staging] = []
        self._idle: list[native.Staging] = []
        self._pending: collections.deque[tuple[native.Staging, list[Port]]] = collections.deque()
        self._endings: dict[Hashable, native.Recording] = {}
        """What ends a run at the sizes last fitted."""
        self._written: dict[str, bytes] = {}
        self._fitted_at: Fit | None = None
        """What the inputs and the sizes hold. From one token to the next, most stay the same."""

    @property
    def has_room(self) -> bool:
        return len(self._pending) < self.in_flight

    def abandon(self) -> None:
        """Forget the runs in flight, wherever an interruption left them."""
        with self._turn():
            self._pending.clear()
            self._written, self._fitted_at = {}, None
            for staging in self._stagings:
                staging.reset()
            self._idle = list(self._stagings)

    def hold(self, arrays: Mapping[str, NDArray[Any]], point: Point) -> None:
        with self._turn():
            loaded, fit = self._loaded, self._fit_at(point)
            for name, array in arrays.items():
                loaded.write(self._ports[name].buffer, array)
            steps = loaded.steps_for(fit)[: self.plan.held]
            last = self._pacer.last_commands(fit, loaded.clear_status, steps)
            native.submit(self.device.gpu, [last])
            loaded.check_status()

    def fill(self, name: str, pieces: Sequence[tuple[GpuTensor, int, int, int]]) -> None:
        """Copy rows into an input of the next run: from a matrix's row, to a row, so many."""
        if not pieces:
            return
        with self._turn():
            gpu, target = self.device.gpu, self._loaded.buffers[self._ports[name].buffer]
            size = 4 * pieces[0][0].shape[1]
            copies = [
                (matrix._idle_buffer(), size * row, target, size * at, size * count)
                for matrix, row, at, count in pieces
            ]
            native.submit(gpu, [native.Recording(gpu, copies).encode()])

    def start(
        self, point: Point, arrays: Mapping[str, NDArray[Any]], reads: Sequence[str], keys: int
    ) -> None:
        """`arrays` are inputs as they are stored, and any other stays as it was.

        `reads` names the outputs that `finish` gives. No token attends to more than `keys`.
        """
        with self._turn():
            fit = self._fit_at(point)
            self._write(arrays)
            self._end(reads, [self._commands(fit, keys, self._supplies, None)])
            self._supplies.prepare()

    def begin(self, point: Point, arrays: Mapping[str, NDArray[Any]], keys: int) -> None:
        """Start a run without its late inputs. `resume` must come before the next one starts."""
        with self._turn():
            fit = self._fit_at(point)
            self._write(arrays)
            heads, stop = self._supplies.heads, self._supplies.stops[fit.tier]
            native.submit(self.device.gpu, [self._commands(fit, keys, heads, stop)])
            heads.prepare()

    def resume(self, arrays: Mapping[str, NDArray[Any]], reads: Sequence[str]) -> None:
        with self._turn():
            self._write(arrays)
            self._end(reads, [])

    def _commands(
        self, fit: Fit, keys: int, supply: SizedCommands, stop: int | None
    ) -> wgpu.GPUCommandBuffer:
        """What is left to submit of a run's dispatches, as far as `stop`."""
        if not self._pacer.is_long(fit, keys):
            return supply.take(fit)
        steps = self._loaded.steps_for(fit)[self.plan.held : stop]
        return self._pacer.last_commands(fit, self._loaded.clear_status, steps, keys=keys)

    def _write(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        buffers, fed = self._loaded.buffers, self.plan.inputs[0].name
        for name, array in arrays.items():
            if (data := array.tobytes()) != self._written.get(name) or name == fed:
                self.device.gpu.queue.write_buffer(buffers[self._ports[name].buffer], 0, data)
                self._written[name] = data

    def _end(self, reads: Sequence[str], before: Sequence[wgpu.GPUCommandBuffer]) -> None:
        """With nothing `before`, the run has only begun."""
        fit = self._fitted_at
        assert fit is not None
        ports = [port for port in fit.outputs if port.name in reads]
        staging = self._staging(4 + sum(map(_bytes, ports)))
        if (key := (staging, not before, *reads)) not in self._endings:
            self._endings[key] = self._ending(fit, ports, staging, resumes=not before)
        native.submit(self.device.gpu, [*before, self._endings[key].encode()])
        staging.request()
        self._pending.append((staging, ports))

    def _ending(
        self, fit: Fit, ports: Sequence[Port], staging: native.Staging, *, resumes: bool
    ) -> native.Recording:
        loaded, result, fed, at = self._loaded, fit.outputs[0], fit.inputs[0], 4
        copies = [(loaded.buffers[result.buffer], 0, loaded.buffers[fed.buffer], 0, _bytes(result))]
        copies += [(loaded.status, 0, staging.buffer, 0, 4)] if loaded.status else []
        for port in ports:
            copies.append((loaded.buffers[port.buffer], 0, staging.buffer, at, _bytes(port)))
            at += _bytes(port)
        steps = loaded.steps_for(fit)[self._supplies.stops[fit.tier] :] if resumes else ()
        return native.Recording(self.device.gpu, (), steps, copies)

    def finish(self) -> dict[str, NDArray[Any]]:
        """Wait for the oldest run in flight, and return the outputs that it was to read."""
        with self._turn():
            staging, ports = self._pending.popleft()
            words, outputs, at = staging.memory().view(np.int32), {}, 1
            status = int(words[0]) if self._loaded.status else 0
            for port in ports:
                own = words[at : (at := at + math.prod(port.shape))]
                outputs[port.name] = own.view(storage_of(port.dtype)).reshape(port.shape).copy()
            staging.unmap()
            self._idle.append(staging)
            self._loaded.check_status(status)
            return outputs

    def close(self) -> None:
        self._endings = {}
        super().close()

    def _fit_at(self, point: Point) -> Fit:
        if self._fitted_at is None or self._fitted_at.point != point:
            self._loaded.write_sizes(fit := self._loaded.fitter.fit(point))
            self._fitted_at, self._endings = fit, {}
        return self._fitted_at

    def _staging(self, size: int) -> native.Staging:
        size = max(1 << (size - 1).bit_length(), _LEAST_STAGING)
        for at, staging in enumerate(self._idle):
            if staging.buffer.size == size:
                return self._idle.pop(at)
        self._stagings.append(native.Staging(self.device.gpu, size, upload=False))
        return self._stagings[-1]

    def _sized_commands(self) -> SizedCommands:
        self._supplies = _Supplies(self._loaded)
        return self._supplies


def _bytes(port: Port) -> int:
    return 4 * math.prod(port.shape)
