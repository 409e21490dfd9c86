"""What `verify` found of each call and each output."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from wgtorch.program.model import Source
from wgtorch.reference.distance import HALF_MAX, Distance
from wgtorch.reference.flow import Array

Check = Literal["alone", "plan", "module", "outputs"]

SUSPECTS: dict[Check, str] = {
    "module": "differs from the module: suspect the exporter or stale weights",
    "alone": "is wrong on its own: suspect its kernel or the driver",
    "plan": "is wrong as it really runs: suspect fusion, layout, storage or buffer reuse",
    "outputs": "adds the most to an output error that is over the limit",
}
_UNFAILED = {
    "ok": "is right",
    "nothing finite": "has no number to compare",
    "no counterpart": "has no counterpart in the module to compare it with",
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
    `layers` are the submodules whose work it does, which are known if a module was given. It is
    `unmatched` if that module has no counterpart to it, and is then never called right.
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
    unmatched: bool = False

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
        if self.unmatched:
            return "no counterpart"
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
            return f"{call} {_UNFAILED[self.result]}."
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
