"""Continuous batching: which tokens of which sequences each step reads, with several in flight."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import DeviceError, WgtorchError
from wgtorch.ops.core.sizes import largest
from wgtorch.ops.sampling import NO_TOKEN, Choice
from wgtorch.program.generation import SETTINGS, TOKEN
from wgtorch.program.steps import (
    FEATURES,
    LENGTH,
    PICTURED,
    PLACES,
    ROWS,
    SHIFTS,
    SOURCE,
    START,
    TOKENS,
    TOTAL,
    Row,
    tables,
)
from wgtorch.runtime.gpu.stepper import Stepper
from wgtorch.tasks.generation.cache import Memory, Slot
from wgtorch.tasks.generation.features import pictured, readable, runs, shifts_of

Arrays = Mapping[str, NDArray[Any]]
Source = tuple[NDArray[Any], dict[str, int]]
"""An encoder's input as it is stored, and its sizes."""
NO_CHOICE = (
    "no token can follow: the logits are NaN or infinite, or every token is banned. If this is an "
    "fp16 program, `wgtorch verify` finds the overflow."
)


@dataclass(eq=False)
class Job:
    """Up to `count` tokens to choose after a prompt. They are added to `tokens`.

    `results` has, for each, this sequence's row of the outputs that `reads` names. `inputs` gives
    its row of other inputs, for the next choice: only the sampler of that step waits for them.
    A recurrent model keeps its state at `checkpoint` tokens, for a later prompt to start from.
    """

    tokens: list[int]
    count: int
    choice: Choice
    ends: Collection[int] = ()
    source: Source | None = None
    checkpoint: int | None = None
    reads: Sequence[str] = ()
    inputs: Callable[[Job], Arrays] | None = None
    results: list[Arrays] = field(default_factory=list)
    reused: int = 0
    error: WgtorchError | None = None
    closed: bool = False
    alone: bool = False
    """It shared a step that failed, and now has its own, to find whose fault that was."""

    def __post_init__(self) -> None:
        self.length = len(self.tokens)
        if self.checkpoint is None:
            # The same prompt again must run something. Two tokens, as Mamba-2 tells one from many.
            self.checkpoint = self.length - 2

    @functools.cached_property
    def shifts(self) -> NDArray[np.int32]:
        return shifts_of(self.tokens[: self.length])

    @property
    def made(self) -> int:
        return len(self.tokens) - self.length

    @property
    def is_done(self) -> bool:
        ended = self.made >= self.count or (self.made and self.tokens[-1] in self.ends)
        return bool(ended or self.closed or self.error)

    def close(self) -> None:
        """Any thread may, at any time."""
        self.closed = True


_Step = list[tuple[Job, Row]]


class Scheduler:
    """Its owner serialises the calls, but for `submit`."""

    def __init__(self, stepper: Stepper, memory: Memory, context: int, slots: int) -> None:
        self._stepper, self._memory, self._context = stepper, memory, context
        self._shapes = stepper.program.input_shapes
        self._most_rows = largest(self._shapes[ROWS][0])
        self._free = [Slot(number, memory) for number in range(slots)]
        """The one that has been idle longest comes first."""
        self._slots = tuple(self._free)
        self._waiting: list[Job] = []
        self._running: dict[Job, Slot] = {}
        self._pending: collections.deque[_Step] = collections.deque()
        self._source: Source | None = None
        self._settled = True
        self._paused = False
        """The newest step has begun, and its sampler waits for inputs that follow from a token."""
        self._steady: tuple[dict[str, int], tuple[str, ...]] | None = None
        """The sizes and reads of the newest step, if one like it needs only new tables."""
        self.submit = self._waiting.append

    def end_all(self) -> None:
        for job in (*self._waiting, *self._running):
            job.close()

    def advance(self, wanted: Job) -> None:
        """Start what steps there is room for, and finish the oldest. Other jobs share them."""
        if not self._settled:
            self._recover()
        self._settled = False
        if not self._pending:
            self._admit()
        if self._paused and len(self._pending) == 1:
            self._stepper.resume(self._own_inputs(self._pending[0]), _reads(self._pending[0]))
            self._paused = False
        while not self._paused and self._stepper.has_room:
            if self._goes_on():
                self._repeat()
            elif counts := self._next_step(wanted):
                self._start(counts)
            else:
                break
        self._settled = not self._pending or self._finish()

    def _goes_on(self) -> bool:
        """Whether the next step is the newest again, a position further on, as nearly all are.

        This and `_repeat` only spare time: a small model's step takes no longer than the host's.
        """
        if not (self._steady and self._pending) or self._waiting:
            return False
        step = self._pending[-1]
        return len(step) == len(self._running) and all(
            job.made and not job.is_done and row.past + 2 < job.length + job.count
            for job, row in step
        )

    def _repeat(self) -> None:
        assert self._steady is not None
        step = [(job, self._running[job].take(1)) for job, _ in self._pending[-1]]
        rows = [row for _, row in step]
        self._pending.append(step)
        arrays = tables(rows, self._context)
        self._stepper.start(self._steady[0], arrays, self._steady[1], max(r.past for r in rows) + 1)

    def _recover(self) -> None:
        """After a fault or an interruption, go back to what is known to have ended well."""
        self._stepper.abandon()
        self._pending.clear()
        self._paused = False
        self._free = [slot for slot in self._slots if slot not in self._running.values()]
        for job, slot in self._running.items():
            slot.begin(job.tokens)

    def _admit(self) -> None:
        for job in [job for job in self._running if job.is_done]:
            self._free.append(self._running.pop(job))
        for job in [job for job in self._waiting if job.is_done or job in self._running]:
            self._waiting.remove(job)
        while jobs := self._admissible()[: len(self._free)]:
            pairs = ((job, slot) for job in jobs for slot in self._free)
            job, slot = max(pairs, key=lambda pair: _worth(*pair))
            if job.source is None or job.source is self._source or self._encode(job):
                job.reused, self._running[job] = slot.begin(job.tokens), slot
                self._free.remove(slot)
            self._waiting.remove(job)

    def _admissible(self) -> list[Job]:
        """Jobs that run together have one source, as the beams of a search do."""
        waiting = list(self._waiting)
        source = waiting[0].source if waiting and not self._running else self._source
        return [job for job in waiting if job.source is source]

    def _encode(self, job: Job) -> bool:
        """No job is running, and what the slots hold followed from the last source."""
        assert job.source is not None
        self._source, point = None, {**job.source[1], START: 1, LENGTH: 1, ROWS: 1}
        for slot in self._slots:
            slot.tokens = []
        try:
            self._stepper.hold({SOURCE: job.source[0]}, point)
        except WgtorchError as error:
            job.error = error
            return False
        self._source = job.source
        return True

    def _next_step(self, wanted: Job) -> dict[Job, int]:
        """How many tokens of each job it reads. None, if it must wait for the steps in flight."""
        running = self._running
        going = [job for job in running if not job.is_done]
        if self._pending and len(going) < len(self._slots) and self._admissible():
            return {}
        ready = [job for job in going if running[job].past < job.length + job.count - 1]
        for job in () if self._pending else (job for job in ready if running[job].must_reread):
            running[job].begin(job.tokens)
        if not ready or any(running[job].must_reread for job in ready):
            return {}
        if len(ready) > 1:
            lead = wanted if wanted in ready else ready[0]
            others = (job for job in ready if job is not lead and self._may_share(lead, job))
            chosen = [lead, *others][: self._most_rows]
            ready = [job for job in ready if job in chosen]
        unread = {job: len(job.tokens) - running[job].past for job in ready}
        if min(unread.values()) <= 0:
            # The next token is still on the GPU, where the last step left one for each of its rows.
            # Running ahead waits for a first token, which it would delay.
            fed = [job for job, _ in self._pending[-1]] == ready and max(unread.values()) <= 0
            free = all(job.made for job in ready)
            return dict.fromkeys(ready, 1) if fed and free else {}
        room, counts = self._memory.chunk - len(ready), {}
        for job, count in unread.items():
            before = (job.checkpoint or 0) - running[job].past
            count = min(count, before) if self._memory.recurrent and before > 0 else count
            if count := readable(job.tokens, running[job].past, min(count, room + 1)):
                counts[job], room = count, room - count + 1
        return counts

    def _may_share(self, first: Job, second: Job) -> bool:
        return not (first.alone or second.alone) and self._is_long(first) == self._is_long(second)

    def _is_long(self, job: Job) -> bool:
        slot = self._running[job]
        return slot.long or self._memory.is_long(slot.past + 1)

    def _start(self, counts: Mapping[Job, int]) -> None:
        long = self._is_long(next(iter(counts)))
        step = [(job, self._running[job].take(n, job.checkpoint)) for job, n in counts.items()]
        arrays = tables([row for _, row in step], self._context)
        arrays[SETTINGS] = np.array([job.choice for job in counts], np.float32)
        if tokens := [t for job, row in step for t in job.tokens[row.past : row.past + row.count]]:
            arrays[TOKENS] = np.array(tokens, np.int32)
        if FEATURES in self._shapes:
            arrays[PICTURED] = pictured(tokens, arrays[PLACES])
            pieces = [(tile.features, row, at, count) for tile, row, at, count in runs(tokens)]
            self._stepper.fill(FEATURES, pieces)
        if SHIFTS in self._shapes:
            own = (j.shifts.take(range(r.past, r.past + r.count), 0, mode="clip") for j, r in step)
            arrays[SHIFTS] = np.concatenate([*own])
        if switch := self._memory.switch:
            arrays[TOTAL] = np.array([switch.length + 1 if long else 1], np.int32)
        point = {LENGTH: sum(counts.values()), ROWS: len(step)}
        point |= self._source[1] if self._source else {}
        if START in self._shapes:
            point[START] = step[0][1].past + 1
        keys = max(row.past + row.count for _, row in step)
        self._pending.append(step)
        self._paused = any(j.inputs and row.past >= len(j.tokens) for j, row in step)
        plain = not (tokens or self._paused or switch or START in point)
        self._steady = (point, _reads(step)) if plain else None
        if self._paused:
            self._stepper.begin(point, arrays, keys)
        else:
            self._stepper.start(point, arrays | self._own_inputs(step), _reads(step), keys)

    def _own_inputs(self, step: _Step) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {}
        for number, (job, row) in enumerate(step):
            chooses = row.past + row.count == len(job.tokens)
            for name, own in job.inputs(job).items() if job.inputs and chooses else ():
                if name not in arrays:
                    arrays[name] = np.zeros((len(step), own.size), own.dtype)
                arrays[name][number] = own
        return arrays

    def _finish(self) -> bool:
        """Whether the oldest step ended well."""
        step = self._pending.popleft()
        try:
            outputs = self._stepper.finish()
        except WgtorchError as error:
            for job, _ in step:
                job.alone, job.error = True, job.error if step[1:] or job.is_done else error
            return False
        for number, (job, row) in enumerate(step):
            self._running[job].confirm(row, job.tokens)
            if job.is_done or row.past + row.count < len(job.tokens):
                continue
            if (token := int(outputs[TOKEN][number, 0])) == NO_TOKEN:
                job.error = DeviceError(NO_CHOICE)
                continue
            if job.reads:
                job.results[job.made :] = [{name: outputs[name][number] for name in job.reads}]
            job.tokens.append(token)
        return True


def _reads(step: _Step) -> tuple[str, ...]:
    return tuple(dict.fromkeys((TOKEN, *(name for job, _ in step for name in job.reads))))


def _worth(job: Job, slot: Slot) -> int:
    """A short prefix, such as a system message, is no reason to evict another conversation."""
    count = slot.reusable(job.tokens)
    return count if 2 * count >= len(slot.tokens) else 0
