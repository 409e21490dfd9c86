"""The last check: the outputs of an ordinary run, against the module's or the reference's."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from wgtorch.errors import WgtorchError
from wgtorch.reference.distance import (
    HALF_OUTPUTS,
    SINGLE_NORMAL,
    SINGLE_OUTPUTS,
    STANDOUT,
    UNIT,
    distance,
    element_errors,
    gaps,
)
from wgtorch.reference.flow import Array, Flow
from wgtorch.verification.checks.findings import Findings
from wgtorch.verification.checks.plan import PlanCheck
from wgtorch.verification.recorded import References
from wgtorch.verification.rounding.replay import Replay, explain
from wgtorch.verification.rows import Outcome, Output
from wgtorch.verification.tolerance import Rule, Tolerance

if TYPE_CHECKING:
    from wgtorch.verification.checks.module import ModuleCheck

_SAME_STEPS = Rule(64 * UNIT, SINGLE_NORMAL)


@dataclass(frozen=True)
class OutputCheck:
    """`diverged` are the values that follow a decision which fell two ways.

    `start` begins a fresh replay in which the given values count as rounded to float16.
    """

    flow: Flow
    findings: Findings
    tolerance: Tolerance
    diverged: Collection[int]
    start: Callable[[Collection[int]], Replay]
    reference: Replay
    execution: PlanCheck
    original: ModuleCheck | None
    saved: References | None

    def judge(self, results: Sequence[Array], returned: int) -> list[Output]:
        """Results after the first `returned` are the state that the run leaves."""
        program = self.flow.program
        modules = self._module_outputs()
        modules = self.saved.module_outputs if self.saved else modules
        # Quantised weights are meant to differ from the module's, so the device answers to them.
        apart = modules and program.is_quantized and self.tolerance.outputs is None
        unrounded, modules = (modules, None) if apart else (None, modules)
        targets = modules or [self.reference.values[index] for index in program.output_ids]
        outputs = []
        for number, (actual, expected) in enumerate(zip(results, targets, strict=True)):
            name, index = program.output_names[number], program.output_ids[number]
            error, limit = distance(actual, expected), self._limit(index, self.flow.has_half)
            output = Output(name, "module" if modules else "reference", error, limit, True)
            output = replace(output, is_state=number >= returned)
            culprit = None
            reason = self._difference_in_torch(number, expected) if modules else ""
            if unrounded:
                reason = self._beyond_quantizing(number, unrounded[number], output.is_state)
            if reason:
                self._blame_the_module(name, index, reason)
                output = replace(output, ok=False, reason=reason)
            elif error.relative > limit:
                if why := self._excuse(index, actual, expected):
                    self.findings.notes.append(f"Output '{name}' is not held to a limit: {why}.")
                    output = replace(output, limit=None)
                else:
                    output, culprit = replace(output, ok=False), index
            elif reason := _standouts(actual, expected, limit):
                if not self.execution.has_traced(index) or not self.findings.is_clean:
                    output = replace(output, ok=False, reason=reason)
                else:
                    self.findings.notes.append(
                        f"Every step is right, but rounding grew in output '{name}': {reason}."
                    )
            if output.ok and error.largest == 0 and expected.size:
                output = replace(output, blank=not np.isfinite(expected).any())
            if output.ok and not output.blank and (count := int(np.isnan(expected).sum())):
                self.findings.notes.append(
                    f"Output '{name}' has {count:,} of {expected.size:,} elements that are NaN in "
                    f"the {output.against} too, so they were not compared."
                )
            self.findings.add_output(output, culprit, actual, expected)
            outputs.append(output)
        return outputs

    def _module_outputs(self) -> list[Array] | None:
        try:
            return self.original.outputs() if self.original else None
        except WgtorchError as error:
            if (first := self.findings.first_failure) is None:
                raise
            if first.index == len(self.flow.program.chain) - 1:
                raise WgtorchError(f"{error}: {first.describe()}") from None
            # A changed stride reshapes the outputs too, and a report shows where that starts.
            self.findings.notes.append(f"The outputs were not compared with the module's: {error}.")
            return None

    @property
    def _followed(self) -> ModuleCheck | None:
        """The module, if the program could follow its values call by call."""
        return self.original if self.original and self.original.has_sources else None

    def _limit(self, index: int, half: bool) -> float:
        if not self.flow.is_float(index):
            return 0.0
        derived = (HALF_OUTPUTS if half else SINGLE_OUTPUTS) * self.tolerance.factor
        return derived if self.tolerance.outputs is None else self.tolerance.outputs

    def _difference_in_torch(self, number: int, expected: Array) -> str:
        """How the program misses the module's output with no device involved, if it does.

        With sources it has followed the module's own values, so no tie and no rounding of an
        earlier call can be the cause.
        """
        index, original = self.flow.program.output_ids[number], self._followed
        in_torch = (original.replay if original else self.reference).values[index]
        may_derive = self.tolerance.outputs is None
        traced = original.traced_output(number) if original and may_derive else None
        if traced is not None and traced.shape == in_torch.shape:
            rule = _SAME_STEPS if self.flow.is_float(index) else Rule(absolute=0.5)
            gap = gaps(in_torch, traced)
            allowed = rule.allowance(traced) * max(self.tolerance.factor, 1)
            if self.tolerance.is_derived and (gap > allowed).any():
                with np.errstate(over="ignore"):
                    return explain(in_torch, traced, np.asarray(gap / allowed))
        half = self.flow.has_half and not (original and index in original.matched)
        error, limit = distance(in_torch, expected).relative, self._limit(index, half)
        if error > limit:
            excused = may_derive and self._is_ill_conditioned(index, in_torch, expected)
            return "" if excused else f"it is off by {error:.2g} (relative L2)"
        reason = _standouts(in_torch, expected, limit)
        rounded = set(filter(self.flow.is_half, self.flow.constants)) if half else set()
        if reason and self._is_ill_conditioned(index, in_torch, expected, rounded):
            return ""
        return reason

    def _beyond_quantizing(self, number: int, expected: Array, is_state: bool) -> str:
        """How the program in torch misses the module's output by more than its weights explain."""
        program, original, reason = self.flow.program, self.original, ""
        index = program.output_ids[number]
        in_torch = self.reference.values[index]
        if original and index in original.matched:
            reason = self._difference_in_torch(number, expected)
        elif original and self.flow.is_float(index):
            reason = original.judge_quantized_output(index, in_torch, expected).reason
        if not (reason or is_state) and self.findings.is_clean:
            self.findings.notes.append(
                f"Quantised weights put output '{program.output_names[number]}' "
                f"{distance(in_torch, expected).relative:.1e} (relative L2) from the module's. "
                "That is measured in torch, and no kernel has a part in it."
            )
        return reason

    def _blame_the_module(self, name: str, index: int, reason: str) -> None:
        if self._followed:
            cause = "The module has steps that the program lacks, or does not do what was traced"
        else:
            cause = "The fault may lie in any call before it"
            cause += ", or a near tie may have fallen two ways" * (index in self.diverged)
        if self.findings.is_clean and index in self.flow.producers:
            found = f"it gives output '{name}', which differs in torch too: {reason}. {cause}"
            blamed = self.flow.producers[index], Outcome.failure("module", found)
            followed = self._followed
            self.findings.amend(*(followed.blame(index, blamed[1]) if followed else blamed))

    def _excuse(self, index: int, actual: Array, expected: Array) -> str | None:
        """Why a device that got every step right may still miss an output's derived limit."""
        if not self.findings.is_clean or self.tolerance.outputs is not None:
            return None
        if index in self.diverged:
            return "a near tie or a threshold fell the other way before it"
        if self._is_ill_conditioned(index, actual, expected):
            return "float32's own rounding can move it that far"
        return None

    def _is_ill_conditioned(
        self, index: int, actual: Array, expected: Array, rounded: Collection[int] = ()
    ) -> bool:
        if index not in self.flow.producers:
            return False
        whole = self.start(rounded)
        for position in range(self.flow.producers[index] + 1):
            whole.advance(position)
        outcome = whole.judge(index, actual, expected)
        return outcome.ok and math.isfinite(distance(actual, expected).relative)


def _standouts(actual: Array, expected: Array, limit: float) -> str:
    """Elements that are far off although the whole is within its relative L2 `limit`, if any."""
    errors = element_errors(actual, expected)
    if errors.max(initial=0) <= STANDOUT * limit:
        return ""
    return explain(actual, expected, errors / (STANDOUT * limit))
