"""Keeps command buffers ready, so that a run starts with a submit and nothing else.

Encoding a small dispatch takes longer than running it. Two thirds of that cost is one native
call that needs no interpreter lock, so worker threads take it. In Dawn that call is
the submit, and handing the rest to a thread would cost more than doing it.

wgpu-native frees a command buffer only once it has been submitted, so closing has to run the spare
ones. The stock therefore grows with use, and a software adapter, whose runs are slow, has none.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from wgtorch.ops.core.sizes import largest, varies
from wgtorch.runtime.compiler.plan import MAX_GROUPS
from wgtorch.runtime.compiler.tiers import GROWTH, with_load
from wgtorch.runtime.gpu import backends, native, workers
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.fitting import Fit
from wgtorch.runtime.gpu.loaded import LoadedPlan

AHEAD = 4
RUNS_FOR_EACH_SPARE = 2
FEWEST_DISPATCHES = 16
"""Below this, waking a worker takes longer than encoding."""
RUNGS = 3
"""Recordings for each tier of a Plan whose sizes vary."""
Copies = tuple[Sequence[native.Copy], Sequence[native.Copy]]


class Commands:
    """A supply of command buffers for one recording. Its owner serialises the calls."""

    def __init__(self, device: Device, recording: native.Recording) -> None:
        self._gpu, self._recording, self._taken = device.gpu, recording, 0
        self._threaded = len(recording) >= FEWEST_DISPATCHES
        self._threaded &= not device.backend.translates_at_submit
        self._most = 0 if device.software else AHEAD if self._threaded else 1
        self._ready: collections.deque[workers.Job[native.Encoded]] = collections.deque()

    def take(self, fit: Fit | None = None) -> native.Encoded:
        self._taken += 1
        return self._ready.popleft().result() if self._ready else self._recording.encode()

    def prepare(self, least: int = 0) -> None:
        """Call this after a submit, while the GPU is busy."""
        while len(self._ready) < min(self._most, max(self._taken // RUNS_FOR_EACH_SPARE, least)):
            if self._threaded:
                self._ready.append(workers.start(native.finish, self._recording.record()))
            else:
                self._ready.append(workers.Job(self._recording.encode).run())

    def close(self) -> None:
        """The buffers that the recording names must still exist, and be unmapped."""
        while self._ready:
            with contextlib.suppress(*backends.errors()):  # Never made, or the device is lost.
                native.submit(self._gpu, [self._ready.pop().result()])
        self._recording = native.Recording(self._gpu)  # It held every buffer that it names.


class SizedCommands:
    """The same for a Plan whose sizes vary, although the next run's are not known.

    A surplus workgroup returns at once, and a surplus element is copied but never read. So commands
    are encoded for a ladder of sizes, and a run takes the lowest rung that has enough of both.
    Indirect dispatch would need no ladder, but wgpu checks each such dispatch with another.
    """

    def __init__(
        self,
        loaded: LoadedPlan,
        copies: Callable[[Fit], Copies] | None = None,
        skip: int = 0,
        last: Sequence[native.Step] = (),
        stops: Sequence[int] = (),
        awaited: bool = False,
    ) -> None:
        """`copies` gives those before and after the dispatches, of which `skip` are left out.

        The `last` steps follow the Plan's own, which end for each tier where it `stops`, if given.
        """
        self._loaded, self._skip, self._last, self._stops = loaded, skip, last, stops
        self._awaited = awaited
        self._copies = copies or (lambda fit: (loaded.clear_status, ()))
        self._ladders: list[list[tuple[Fit, Commands]]] = []
        for position, tier in enumerate(loaded.plan.tiers):
            steps = () if loaded.device.software else reversed(range(RUNGS))
            rungs = [self._rung(position, tier.limit / GROWTH ** (n / RUNGS)) for n in steps]
            self._ladders.append([(r, Commands(loaded.device, self._recording(r))) for r in rungs])
        self._used = [commands for ladder in self._ladders for _, commands in ladder]

    def take(self, fit: Fit | None) -> native.Encoded:
        assert fit is not None
        for rung, commands in self._ladders[fit.tier]:
            if (fit.demands <= rung.demands).all():
                self._used.append(commands)
                return commands.take()
        return self._recording(fit).encode()

    def prepare(self) -> None:
        while self._used:
            self._used.pop().prepare(least=1)

    def close(self) -> None:
        while self._ladders:
            for _, commands in self._ladders.pop():
                commands.close()

    def _rung(self, tier: int, product: float) -> Fit:
        """Sizes of one product round up to tiles differently, hence the margin."""
        loaded = self._loaded
        fits = [loaded.fitter.fit(point, tier) for point in with_load(loaded.program, product)]
        demands = np.max([fit.demands for fit in fits], axis=0).astype(np.int64)
        ports, dispatches = (
            (*loaded.plan.inputs, *loaded.plan.outputs),
            loaded.plan.tiers[tier].dispatches,
        )
        most = [largest(math.prod(port.shape)) for port in ports]
        # Only a count that varies has a guard against surplus workgroups.
        most += [MAX_GROUPS if varies(each.groups[0]) else each.groups[0] for each in dispatches]
        demands = np.minimum(demands * 9 // 8 + 8, most)
        return dataclasses.replace(fits[0], demands=demands.astype(np.int32))

    def _recording(self, fit: Fit) -> native.Recording:
        (before, after), stop = self._copies(fit), self._stops[fit.tier] if self._stops else None
        steps = [*self._loaded.steps_for(fit)[self._skip : stop], *self._last]
        gpu = self._loaded.device.gpu
        return native.Recording(gpu, before, steps, after, awaited=self._awaited)
