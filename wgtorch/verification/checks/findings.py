"""Gathers the checks' outcomes into a report, keeping of each tensor only what the report shows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from wgtorch.program.messages import describe_call
from wgtorch.reference.distance import HALF_MAX, HEADROOM, distance, gaps, magnitudes
from wgtorch.reference.flow import Array, Flow
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.verification.isolation import Reproduction, extract
from wgtorch.verification.report import Report
from wgtorch.verification.rounding.replay import Replay
from wgtorch.verification.rows import Check, Layer, Outcome, Output, Picture, Row

PICTURE_SIDE = 256
PICTURES = 6


class Findings:
    def __init__(
        self, whole: Flow, inputs: Sequence[Array], dispatch_of: Mapping[int, int], step: int | None
    ) -> None:
        self.notes: list[str] = []
        self._whole, self._sizes, self._step = whole, whole.sizes_of(inputs), step
        self._flow, self._dispatch_of = whole.at(inputs), dispatch_of
        self._rows: list[Row] = []
        self._pending: dict[Check, Outcome] = {}
        self._pictures: list[Picture] = []
        self._first: tuple[int, Reproduction] | None = None
        self._carried: dict[int, tuple[float, float, int]] = {}
        """For each value: its error so far, the largest rise on the way, and the call of that."""
        self._suspects: list[tuple[Output, int]] = []

    @property
    def is_clean(self) -> bool:
        return all(row.ok for row in self._rows)

    @property
    def first_failure(self) -> Row | None:
        return next((row for row in self._rows if not row.ok), None)

    def add(
        self, outcome: Outcome, replay: Replay, index: int, actual: Array, expected: Array
    ) -> None:
        """Note a check of the current call, before `replay` adopts the result."""
        self.add_bare(outcome)
        if not outcome.ok and self._first is None:
            position, segment = len(self._rows), replay.segment(index)
            # Only the Plan runs kernels whose sizes vary, and a fault of theirs needs those.
            flow = self._whole if outcome.check == "plan" else self._flow
            part, inputs = extract(flow, segment.positions, segment.leaves, [index])
            arrays = [segment.leaves[leaf] for leaf in inputs]
            arrays += [np.zeros(self._sizes[name], np.float32) for name in flow.program.sizes]
            self._first = position, Reproduction(part, arrays, expected)
            self._draw(f"Call {position}, the first to fail", actual, expected)

    def add_bare(self, outcome: Outcome) -> None:
        """Of a call's several results, the worst stands for all."""
        known = self._pending.get(outcome.check)
        if known is None or outcome.used > known.used:
            self._pending[outcome.check] = outcome

    def add_row(
        self,
        position: int,
        reference: Mapping[int, Array],
        observed: Mapping[int, Array],
        wanted: Mapping[int, Array],
        layers: tuple[Layer, ...],
        *,
        unmatched: bool,
    ) -> None:
        flow, program = self._flow, self._flow.program
        call, results = program.chain[position], flow.results(position)
        errors = {i: distance(real, wanted.get(i, reference[i])) for i, real in observed.items()}
        before = [self._carried[i] for i in program.reads(call) if i in self._carried]
        error = max((carried[0] for carried in before), default=0.0)
        rise, culprit = max((carried[1:] for carried in before), default=(0.0, position))
        for index in results:
            now = errors[index].relative if index in errors else error
            worse = now > error + rise
            self._carried[index] = (now, now - error, position) if worse else (now, rise, culprit)

        arrays = [observed.get(index, reference[index]) for index in results]
        finite = [array[np.isfinite(array)] for array in arrays]
        floats = [reference[index] for index in results if flow.is_float(index)]
        sizes = [magnitudes(array) for array in floats]
        shown = finite[0] if finite else np.empty(0)
        self._rows.append(
            Row(
                index=position,
                op=call.name,
                source=call.source,
                shape=program.tensor(results[0]).shape if results else (),
                dtype=program.tensor(results[0]).dtype if results else "",
                dispatch=self._dispatch_of.get(position),
                checks=tuple(self._pending.values()),
                accumulated=max(errors.values(), key=lambda e: e.relative, default=None),
                minimum=float(shown.min()) if shown.size else None,
                maximum=float(shown.max()) if shown.size else None,
                peak=max((float(size.max(initial=0)) for size in sizes), default=None),
                non_finite=sum(a.size - f.size for a, f in zip(arrays, finite, strict=True)),
                near_overflow=sum(int((size > HALF_MAX / HEADROOM).sum()) for size in sizes),
                layers=layers,
                unmatched=unmatched,
            )
        )
        self._pending = {}

    def amend(self, position: int, outcome: Outcome) -> None:
        """Fail a call that is already in the report, unless the same check has failed it."""
        row = self._rows[position]
        if all(known.ok for known in row.checks if known.check == outcome.check):
            others = (known for known in row.checks if known.check != outcome.check)
            self._rows[position] = replace(row, checks=(*others, outcome))

    def add_fault(self, message: str) -> None:
        """Fail the call that the run's fault names, unless a check has shown the cause."""
        if all(each.ok for row in self._rows for each in row.checks if each.check == "plan"):
            names = (describe_call(self._flow.program, row.index) for row in self._rows)
            position = next((at for at, name in enumerate(names) if message.startswith(name)), -1)
            self.amend(position, Outcome.failure("plan", f"the run stopped: {message}"))

    def add_output(self, output: Output, index: int | None, actual: Array, expected: Array) -> None:
        """`index` is given for an output whose error built up along the chain, past its limit."""
        if not output.ok or (_is_spatial(expected.shape) and not output.is_state):
            self._draw(f"Output '{output.name}'", actual, expected)
        if index is not None and index in self._carried:
            self._suspects.append((output, self._carried[index][2]))

    def report(self, outputs: Sequence[Output], checks: Sequence[Check], runner: Runner) -> Report:
        for output, position in self._suspects if self.is_clean else ():
            reason = (
                f"no call is out of tolerance, but output '{output.name}' is off by "
                f"{output.error.relative:.2g} (relative L2), and the limit is {output.limit:g}"
            )
            self.amend(position, Outcome.failure("outputs", reason))
        if tight := [row for row in self._rows if row.dtype == "float16" and row.near_overflow]:
            worst = max(tight, key=lambda row: row.peak or 0)
            self.notes.append(
                f"Call {worst.index} reaches {worst.peak:.3g}, and float16 ends at 65504. Results "
                f"with under {HEADROOM:g} times' headroom: {len(tight)}."
            )
        first = self.first_failure and self.first_failure.index
        return Report(
            rows=tuple(self._rows),
            outputs=tuple(output for output in outputs if not output.is_state),
            checks=tuple(checks),
            device=runner.device.name,
            dispatches=len(runner.plan.tiers[runner.plan.tier_at(self._sizes)].dispatches),
            notes=tuple(self.notes),
            pictures=tuple(self._pictures),
            reproduction=self._first[1] if self._first and self._first[0] == first else None,
            sizes=self._sizes or None,
            step=self._step,
            state=tuple(output for output in outputs if output.is_state),
        )

    def _draw(self, title: str, actual: Array, expected: Array) -> None:
        if expected.size and len(self._pictures) < PICTURES:
            planes = _plane(magnitudes(expected)), _plane(gaps(actual, expected))
            self._pictures.append(Picture(title, *planes))


def _is_spatial(shape: Sequence[int]) -> bool:
    return len(shape) >= 2 and min(shape[-2:]) >= 4


def _plane(array: Array) -> Array:
    """Shrunk by the maximum, so that one wrong element is still seen."""
    if not _is_spatial(array.shape):  # Laid out like text, in lines of a round length.
        width = min(array.size, 10 ** math.ceil(math.log10(array.size) / 2))
        array = np.pad(array.reshape(-1), (0, -array.size % width)).reshape(-1, width)
    plane: Array = array.reshape(-1, *array.shape[-2:]).max(0)
    for axis, length in enumerate(plane.shape):
        starts = np.arange(0, length, math.ceil(length / PICTURE_SIDE))
        plane = np.maximum.reduceat(plane, starts, axis)
    return plane
