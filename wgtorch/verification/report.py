"""The verdict of `verify`, over its rows and outputs."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.sizes import describe
from wgtorch.verification.isolation import Reproduction
from wgtorch.verification.rows import Check, Layer, Outcome, Output, Picture, Row

# Pickles name all of these as this module's.
__all__ = ["Layer", "Outcome", "Output", "Picture", "Report", "Row"]

VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    """A row for each call of the chain, and a verdict. `print` it for the short version.

    Where sizes vary, the rows and outputs are those at `sizes`. `others` are the reports at any
    other sizes that were tried, and none of them fails unless this one does. With state, they
    are those of the earlier steps, and `state` judges what this `step` leaves.
    """

    rows: tuple[Row, ...]
    outputs: tuple[Output, ...]
    checks: tuple[Check, ...]
    device: str
    dispatches: int
    notes: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = field(default=(), compare=False)
    reproduction: Reproduction | None = field(default=None, compare=False)
    sizes: Mapping[str, int] | None = field(default=None, hash=False)
    others: tuple[Report, ...] = ()
    step: int | None = None
    state: tuple[Output, ...] = ()

    @staticmethod
    def worst_of(reports: Sequence[Report]) -> Report:
        """Of steps, or sizes from the smallest up, the first to fail or be blank, or the last."""
        failed, blank = (r for r in reports if r.failed), (r for r in reports if not r.ok)
        worst = next(itertools.chain(failed, blank), reports[-1])
        others = tuple(report for report in reports if report is not worst)
        notes = (
            f"At {r.where}: {note}" for r in others for note in r.notes if note not in worst.notes
        )
        return replace(worst, others=others, notes=(*worst.notes, *notes))

    @property
    def where(self) -> str:
        sizes = describe(self.sizes or {})
        return f"step {self.step}" + f" ({sizes})" * bool(sizes) if self.step else sizes

    @property
    def shown_outputs(self) -> list[Output]:
        """The outputs, and the part of the state that is furthest off."""
        worst = sorted(self.state, key=lambda each: (each.ok, -each.error.relative))
        return [*self.outputs, *worst[:1]]

    @property
    def ok(self) -> bool:
        """Whether the program was shown to be right. An inconclusive report is not ok.

        It is also the truth value of the report.
        """
        return not self.failed and not self.blank_outputs

    @property
    def failed(self) -> bool:
        """Whether a call or an output was shown to be wrong."""
        return bool(self.failures) or not all(output.ok for output in self.shown_outputs)

    @property
    def failures(self) -> list[Row]:
        """The rows of the calls that failed a check, in order."""
        return [row for row in self.rows if not row.ok]

    @property
    def first_failure(self) -> Row | None:
        """The row of the first call that failed, with its `index`, `op` and `source`, or None."""
        return next(iter(self.failures), None)

    @property
    def blank_outputs(self) -> list[Output]:
        """Those in which nothing could be compared. They make the report inconclusive."""
        return [output for output in self.outputs if output.blank]

    @property
    def verdict(self) -> str:
        """The result in words: that all is well, or which call is to blame and why."""
        at = f"at {self.where}, " if self.where else ""
        if first := self.first_failure:
            more = len(self.failures) - 1
            # Alone, a call is compiled for one size, so only the Plan shows a stale one.
            stale = self.sizes and first.result == "fails plan" and not first.near_overflow
            return (
                f"FAILED: {at}{first.describe()}"
                + " With fixed shapes it is right, so suspect a stale size too." * bool(stale)
                + f" Later calls that fail: {more}." * (more > 0)
            )
        if wrong := [output for output in self.shown_outputs if not output.ok]:
            return f"FAILED: {at}output '{wrong[0].name}' differs from the {wrong[0].against}."
        if blank := ", ".join(f"'{output.name}'" for output in self.blank_outputs):
            return (
                f"INCONCLUSIVE: {at}no call fails, but nothing was compared in output {blank}: "
                "it is all NaN or infinite on both sides."
            )
        against = "eager torch and the module" if "module" in self.checks else "eager torch"
        tried = "; ".join(report.where for report in (*self.others, self))
        if self.step:
            against += f" over {self.step} step{'s in a row' * (self.step > 1)}"
        elif self.sizes:
            against += f" at {tried}"
        return f"OK: {len(self.rows)} calls in {self.dispatches} dispatches match {against}."

    @property
    def elsewhere(self) -> list[str]:
        """A line for each of the other sizes or steps."""
        lines = []
        for other in self.others:
            error = max((output.error.relative for output in other.outputs), default=0.0)
            found = "nothing was compared" if other.blank_outputs else "no call fails"
            if other.failed:
                first = other.first_failure
                found = f"call {first.index} {first.result}" if first else "an output differs"
            measured = f", and the outputs' relative L2 error is {error:.1e}" * bool(other.outputs)
            lines.append(f"At {other.where}, {found}{measured}.")
        return lines

    def describe(self, output: Output) -> str:
        text = output.describe()
        return f"At {self.where}, {text[0].lower()}{text[1:]}" if self.where else text

    def to_json(self) -> dict[str, Any]:
        """Everything but the pictures, as strict JSON data. An infinite error is "inf"."""
        first = self.first_failure
        rows = [
            {
                **dataclasses.asdict(row),
                "ok": row.ok,
                "result": row.result,
                "module": row.module,
                "error": row.error and dataclasses.asdict(row.error),
                "headroom": row.headroom,
            }
            for row in self.rows
        ]
        report: dict[str, Any] = _strict(
            {
                "version": VERSION,
                "ok": self.ok,
                "verdict": self.verdict,
                "first_failure": first and rows[first.index],
                "device": self.device,
                "checks": self.checks,
                "dispatches": self.dispatches,
                "sizes": dict(self.sizes or {}),
                "step": self.step,
                "others": [other.to_json() for other in self.others],
                "notes": self.notes,
                "outputs": [dataclasses.asdict(output) for output in self.outputs],
                "state": [dataclasses.asdict(output) for output in self.state],
                "rows": rows,
            }
        )
        return report

    def to_html(self, title: str = "Verification") -> str:
        """One page that needs no other file and no network."""
        from wgtorch.verification.html_report import render  # Pillow is slow to import.

        return render(self, title)

    def save_failure(self, folder: str | os.PathLike[str]) -> Path:
        """Write the first failing call as a program, with its inputs and the right answer."""
        require(self.failed, "nothing failed, so there is no call to save")
        require(self.reproduction, "this failure needs the whole program: no one call shows it")
        assert self.reproduction is not None
        return self.reproduction.save(folder)

    def __bool__(self) -> bool:
        """So that `assert verify(...)` cannot pass on a failed report."""
        return self.ok

    def __str__(self) -> str:
        outputs = [self.describe(output) for output in self.shown_outputs]
        return "\n".join([self.verdict, *outputs, *self.elsewhere, *self.notes])

    def __repr__(self) -> str:
        return f"<Report {self.verdict}>"


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
