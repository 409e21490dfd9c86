"""Cuts a long run into several submissions, by the measured speed of its own dispatches.

Linux and Windows kill a submission after 2 s, which on an integrated GPU is less than a chunk of a
prompt takes. The dispatches are the same however they are cut, and so are the results.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.fitting import Fit
from wgtorch.runtime.gpu.loaded import LoadedPlan

SECONDS = 0.25
"""For one submission. `Dispatch.work` is only an estimate, hence the margin."""
FIRST_RATE, FIRST_SOFTWARE_RATE = 5e10, 2e9
"""The work that a device is taken to do in a second, until it has been timed."""
_MOST_GAIN = 8
"""One timing may have been of dispatches whose work is overestimated."""


class Pacer:
    """In a generator's step, no token attends to more than `keys`."""

    def __init__(self, loaded: LoadedPlan) -> None:
        self._loaded, plan = loaded, loaded.plan
        self._rate = FIRST_SOFTWARE_RATE if loaded.device.software else FIRST_RATE
        self._fixed = np.array([] if plan.sizes else [d.work for d in plan.dispatches], float)
        self._totalled: Fit | None = None
        self._totals = float(self._fixed.sum()), 0.0
        """Its work besides attention's, and for each key."""
        self._per_key = [np.array([d.is_per_key for d in t.dispatches]) for t in plan.tiers]

    def is_long(self, fit: Fit | None, keys: int = 1) -> bool:
        if fit is not self._totalled:  # A generator asks at every token, of the same fit.
            work, per_key = self._work(fit, 1), self._per_key[fit.tier if fit else 0]
            each = float(work @ per_key)
            self._totalled, self._totals = fit, (float(work.sum()) - each, each)
        return self._totals[0] + keys * self._totals[1] > SECONDS * self._rate

    def last_commands(
        self,
        fit: Fit | None,
        before: Sequence[native.Copy],
        steps: Sequence[native.Step],
        after: Sequence[native.Copy] = (),
        keys: int = 1,
    ) -> wgpu.GPUCommandBuffer:
        """Run all but the last part of a recording, and return that. Its steps may be any."""
        gpu, own = self._loaded.device.gpu, self._loaded.steps_for(fit)
        costs = {id(step[1]): n for step, n in zip(own, self._work(fit, keys), strict=True)}
        ends = np.cumsum([0, *(costs.get(id(step[1]), 0) for step in steps)])

        def stop_from(first: int) -> int:
            fitting = np.searchsorted(ends, ends[first] + SECONDS * self._rate, "right") - 1
            return max(int(fitting), first + 1)

        done = 0
        native.wait(gpu)
        try:
            while (stop := stop_from(done)) < len(steps):
                part = native.Recording(gpu, before, steps[done:stop]).encode()
                work, began = ends[stop] - ends[done], time.perf_counter()
                native.submit(gpu, [part])
                before, done = (), stop
                native.wait(gpu)
                # A part that is cut short by one large dispatch may be all overhead.
                taken = time.perf_counter() - began
                if taken > SECONDS or work > SECONDS * self._rate / _MOST_GAIN:
                    self._rate = min(max(work, 1) / taken, _MOST_GAIN * self._rate)
        except KeyboardInterrupt:  # Half a run would leave a state half changed.
            while done and done < len(steps):
                self._loaded.execute(steps=steps[done : (done := stop_from(done))])
            raise
        return native.Recording(gpu, before, steps[done:], after).encode()

    def _work(self, fit: Fit | None, keys: int) -> NDArray[np.float64]:
        if fit is None:
            return self._fixed
        return fit.work if keys == 1 else np.where(self._per_key[fit.tier], keys, 1) * fit.work
