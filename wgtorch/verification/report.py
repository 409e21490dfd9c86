"""What `verify` found."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from wgtorch.errors import require
from wgtorch.ops.core.sizes import describe
from wgtorch.program.model import Source
from wgtorch.reference.distance import HALF_MAX, Distance
from wgtorch.reference.flow import Array
from wgtorch.verification.isolation import Reproduction

VERSION = 1
Check = Literal["alone", "plan", "module", "outputs"]

SUSPECTS: dict[Check, str] = {
    "module": "differs from the module: suspect the exporter or stale weights",
    "alone": "is wrong on its own: suspect its kernel or the driver",
    "plan": "is wrong as it really runs: suspect fusion, layout, storage or buffer reuse",
    "outputs": "adds the most to an output error that is over the limit",
}


@dataclass(frozen=True)
class Outcome:
    """One check of one call. `calls` are all those that it could not tell apart.

    `tolerance` is the relative part of the rule, and `used` the largest share of its allowance
    that any element took. If `probed`, the allowance was widened by what rounding could do to
    these very inputs, but only until everything fitted.
    """

    check: Check
    ok: bool
    error: Distance | None
    tolerance: float | None = None
    used: float = math.inf
    probed: bool = False
    calls: tuple[int, ...] = ()
    reason: str = ""

    @staticmethod
    def failure(check: Check, reason: str) -> Outcome:
        return Outcome(check, ok=False, error=None, reason=reason)

    def because(self, reason: str) -> Outcome:
        return replace(self, reason=reason)


@dataclass(frozen=True)
class Layer:
    """A submodule: its path, and the name of its class."""

    path: str
    kind: str


@dataclass(frozen=True)
class Row:
    """One call of the chain. `dispatch` is the one that does its work, if any is needed.

    `accumulated` is how far its result in the real run is from the module's, or else from the
    reference's. It is None for a result that is fused away. `peak` is the reference's largest
    finite magnitude, and `near_overflow` counts values above an eighth of float16's limit.
    `layers` are the submodules whose work it does, which are known if a module was given.
    """

    index: int
    op: str
    source: Source | None
    shape: tuple[int, ...]
    dtype: str
    dispatch: int | None
    checks: tuple[Outcome, ...]
    accumulated: Distance | None
    minimum: float | None
    maximum: float | None
    peak: float | None
    non_finite: int
    near_overflow: int
    layers: tuple[Layer, ...] = ()

    @property
    def ok(self) -> bool:
        return all(outcome.ok for outcome in self.checks)

    @property
    def module(self) -> str:
        return self.source.module if self.source else ""

    @property
    def place(self) -> str:
        """Its module with its type, and any other that was folded into the same call."""
        kinds = {self.module: ""} | {layer.path: f" ({layer.kind})" for layer in self.layers}
        names = (f"{'layer ' * path[0].isdigit()}{path}{kinds[path]}" for path in kinds if path)
        return " + ".join(names)

    @property
    def result(self) -> str:
        if self.failure:
            return f"fails {self.failure.check}"
        return "nothing finite" if self.non_finite and self.minimum is None else "ok"

    @property
    def short_op(self) -> str:
        return self.op.removeprefix("aten.").removeprefix("et_vk.").removesuffix(".default")

    @property
    def failure(self) -> Outcome | None:
        """The failed check that says most: a bad kernel fails in the Plan as well."""
        failed = [outcome for outcome in self.checks if not outcome.ok]
        return min(failed, key=lambda outcome: list(SUSPECTS).index(outcome.check), default=None)

    @property
    def error(self) -> Distance | None:
        """Its own error: the failed check's, or else the largest of any check."""
        if self.failure and self.failure.error:
            return self.failure.error
        errors = [outcome.error for outcome in self.checks if outcome.error]
        return max(errors, key=lambda error: error.relative, default=None)

    @property
    def headroom(self) -> float | None:
        """How many times larger its values could be before float16 overflowed."""
        return HALF_MAX / self.peak if self.peak else None

    def describe(self) -> str:
        where = f" in {self.place}" if self.place else ""
        line = f", {self.source.line}" if self.source and self.source.line else ""
        call = f"call {self.index} ({self.op}{where}{line})"
        if (failure := self.failure) is None:
            return f"{call} {'is right' if self.result == 'ok' else 'has no number to compare'}."
        others = ", ".join(str(position) for position in failure.calls[-9:-1])
        together = f" It was checked together with call{'s' * (',' in others)} {others}."
        reason = failure.reason[:1].upper() + failure.reason[1:]
        return f"{call} {SUSPECTS[failure.check]}. {reason}.{together if others else ''}"


@dataclass(frozen=True)
class Output:
    """`limit` is None after a near tie that fell the other way, which is no one's fault.

    `reason` is what is wrong, where the error and the limit do not show it. An output is `blank`
    if neither side has a finite element. The state that a run leaves counts as `next NAME`.
    """

    name: str
    against: Literal["module", "reference"]
    error: Distance
    limit: float | None
    ok: bool
    reason: str = ""
    blank: bool = False
    is_state: bool = False

    def describe(self) -> str:
        if self.blank:
            return (
                f"Output '{self.name}' is all NaN or infinite, as the {self.against}'s is, so "
                "nothing was compared. Check the inputs and the weights."
            )
        limit = "" if self.limit is None else f" (limit {self.limit:g})"
        return (
            f"Output '{self.name}' against the {self.against}: relative L2 error "
            f"{self.error.relative:.1e}{limit}, largest {self.error.largest:.1e}."
        ) + (f" {self.reason[0].upper()}{self.reason[1:]}." if self.reason else "")


@dataclass(frozen=True)
class Picture:
    """Magnitudes over a result's last two dimensions, reduced by their maximum."""

    title: str
    expected: Array
    difference: Array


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
        failed, blank = (r for r in reports if not r.ok), (r for r in reports if r.blank_outputs)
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
        """Whether every call and output passed. It is also the truth value of the report."""
        return not self.failures and all(output.ok for output in self.shown_outputs)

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
        """Those in which nothing could be compared. They do not fail, and prove nothing."""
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
            if not other.ok:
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
        require(not self.ok, "nothing failed, so there is no call to save")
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
