"""Keeps each submitted run's fault with that run's results, without waiting for the run."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import wgpu

from wgtorch.errors import WgtorchError, require
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.loaded import LoadedPlan, download

SLOTS = 256


@dataclass(eq=False)
class Verdict:
    """How one run ended. `fault` is None until `settle` is called, and empty for a good run."""

    settle: Callable[[], None] | None
    fault: str | None = None
    reported: bool = False

    def check(self) -> None:
        if settle := self.settle:
            settle()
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
    """Each run copies its status word to a slot of its own. Calls are made under `lock`."""

    def __init__(self, loaded: LoadedPlan, lock: threading.RLock) -> None:
        self._loaded, self._lock = loaded, lock
        self._slots = loaded.own_buffer(4 * SLOTS) if loaded.status else None
        self._pending: list[Verdict] = []
        self._failed: list[Verdict] = []

    def record(self) -> tuple[Verdict, list[native.Copy]]:
        """The next run's verdict, and the copy to submit after that run."""
        if self._loaded.status is None or self._slots is None:
            return Verdict(None, ""), []
        if len(self._pending) == SLOTS:
            self.settle()
        self._pending.append(verdict := Verdict(self._settle_in_turn))
        return verdict, [(self._loaded.status, 0, self._slots, 4 * len(self._pending) - 4, 4)]

    def settle(self) -> None:
        """Wait for the runs submitted so far, and fill in their verdicts."""
        if not self._pending or self._slots is None:
            return
        loaded = self._loaded
        codes = download(loaded.device, self._slots, 4 * len(self._pending)).view(np.uint32)
        for verdict, code in zip(self._pending, codes.tolist(), strict=True):
            verdict.fault, verdict.settle = loaded.plan.faults[code - 1] if code else "", None
        failed = (v for v in (*self._failed, *self._pending) if v.fault and not v.reported)
        self._failed, self._pending = list(failed)[-SLOTS:], []
        if codes.any():  # An interrupted submit leaves its slot as it was.
            loaded.device.gpu.queue.write_buffer(self._slots, 0, bytes(4 * SLOTS))

    def _settle_in_turn(self) -> None:
        with self._lock, self._loaded.device.reporting("run the program"):
            self.settle()

    def close(self) -> None:
        """Results in the caller's own tensors can be read afterwards, unless the device is lost."""
        with contextlib.suppress(WgtorchError):
            self._settle_in_turn()

    def check(self) -> None:
        """Raise the earliest fault that no one has been told of."""
        self.settle()
        failed, self._failed = self._failed, []
        for verdict in failed:
            if not verdict.reported:
                verdict.check()
