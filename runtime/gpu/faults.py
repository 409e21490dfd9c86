"""Keeps each submitted run's fault with that run's results, without waiting for the run."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.loaded import LoadedPlan, Range, download_joined

SLOTS = 256
_LOG = """
@group(0) @binding(0) var<storage, read_write> status: u32;
@group(0) @binding(1) var<storage, read_write> slots: Slots;
struct Slots { runs: u32, codes: array<u32> }

@compute @workgroup_size(1)
fn main() {
  slots.codes[slots.runs % arrayLength(&slots.codes)] = status;
  slots.runs += 1u;
  status = 0u;
}
"""


@dataclass(eq=False)
class Verdict:
    """How one run ended. `fault` is None until its `log` is settled, and empty for a good run."""

    log: FaultLog | None
    fault: str | None = None
    reported: bool = False

    def check(self) -> None:
        if log := self.log:
            log.settle()
        self.reported = True
        require(not self.fault, self.fault or "")


def outstanding(verdicts: Iterable[Verdict]) -> frozenset[Verdict]:
    """Those that can still matter. A state that is fed back for ever must not gather them all."""
    kept = frozenset(verdict for verdict in verdicts if verdict.fault != "")
    failed = next((verdict for verdict in kept if verdict.fault), None)
    return frozenset([failed]) if failed else kept


@dataclass(eq=False)
class History:
    """The runs that led to a buffer's contents, whichever `GpuTensor` stands for the buffer."""

    verdicts: frozenset[Verdict] = frozenset()
    is_result: bool = False
    """Only its runner writes it."""
    exposed: bool = False
    """The caller has the buffer itself, and may refill it unseen."""

    def inherited(self) -> Iterable[Verdict]:
        """What a run that reads the buffer takes on. Once raised, a fault may have been mended."""
        if self.exposed and not self.is_result:
            return (verdict for verdict in self.verdicts if not verdict.reported)
        return self.verdicts


_histories: weakref.WeakKeyDictionary[wgpu.GPUBuffer, History] = weakref.WeakKeyDictionary()


def history_of(buffer: wgpu.GPUBuffer) -> History:
    return _histories.setdefault(buffer, History())


class FaultLog:
    """Each run ends with `steps`, which move its status word to the next slot of a ring.

    The GPU counts the runs itself, so they can be encoded ahead like those of a program that has
    no faults. Calls are made under `lock`.
    """

    def __init__(self, loaded: LoadedPlan, lock: threading.RLock) -> None:
        self._loaded, self._lock = loaded, lock
        self.steps: list[native.Step] = []
        self._slots = loaded.own_buffer(4 + 4 * SLOTS) if loaded.status else None
        if loaded.status and self._slots:
            (pipeline,) = loaded.device.pipelines([_LOG])
            ranges = [(loaded.status, 0, 4), (self._slots, 0, self._slots.size)]
            self.steps.append((pipeline, loaded.bind_group(pipeline, ranges), (1, 1, 1)))
        self._settled = 0
        """The GPU's count of runs before those that are pending."""
        self.next_run: int | None = None
        """The number of a run that directly follows one which left no status. Runners set it."""
        self._pending: list[Verdict] = []
        self._failed: list[Verdict] = []

    def begin(self, run: int) -> None:
        """Clear the status for a run, unless the last is known to have left it clear."""
        follows, self.next_run = run == self.next_run, None
        if self._slots and not follows:
            self.settle()  # An interrupted submit has a verdict, and may have no slot.
            self._loaded.execute(self._loaded.clear_status)

    def record(self, run: int) -> Verdict:
        """The verdict of the run that is about to be submitted."""
        if self._slots is None:
            return Verdict(None, "")
        self.begin(run)
        if len(self._pending) == SLOTS:
            self.settle()
        self._pending.append(verdict := Verdict(self))
        return verdict

    def settle(self) -> None:
        """Wait for the runs submitted so far, and fill in their verdicts."""
        with self._lock:
            if self._pending:
                self.settle_and_read()

    def settle_and_read(self, *ranges: Range) -> NDArray[np.uint8]:
        """Results that are read along with the log cost no second round trip."""
        assert self._slots is not None
        log, device = (self._slots, 0, self._slots.size), self._loaded.device
        with self._lock, device.reporting("run the program"):
            if not self._pending:  # The runner may have closed, and freed the log.
                return download_joined(device, ranges)
            data = download_joined(device, [*ranges, log])
            self._fill_in(*data[-self._slots.size :].view(np.uint32).tolist())
        return data[: -self._slots.size]

    def _fill_in(self, runs: int, *codes: int) -> None:
        for at, verdict in enumerate(self._pending):
            code = codes[(self._settled + at) % SLOTS] if at < (runs - self._settled) % 2**32 else 0
            verdict.fault, verdict.log = self._loaded.plan.faults[code - 1] if code else "", None
        failed = (v for v in (*self._failed, *self._pending) if v.fault and not v.reported)
        self._failed, self._pending, self._settled = list(failed)[-SLOTS:], [], runs

    def close(self) -> None:
        """Results in the caller's own tensors can be read afterwards, unless the device is lost."""
        with contextlib.suppress(WgtorchError):
            self.settle()

    def check(self) -> None:
        """Raise the earliest fault that no one has been told of."""
        self.settle()
        failed, self._failed = self._failed, []
        for verdict in failed:
            if not verdict.reported:
                verdict.check()
