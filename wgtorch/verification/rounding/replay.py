"""Finds each step's own error, by running the reference on the very inputs that the step had.

A `Replay` walks the chain. Wherever the real value of a result is known, it is judged and then
adopted, so no error is ever carried forward and a fault shows only where it happens. Between
known values lies a segment: one call, or the calls of a fused dispatch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.program.messages import describe_call
from wgtorch.reference.distance import HALF_MAX, HALF_UNIT, distance, gaps, magnitudes
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.traits import selects, traits
from wgtorch.verification.rounding.noise import Noise
from wgtorch.verification.rounding.ties import settle_ties
from wgtorch.verification.rows import Check, Outcome
from wgtorch.verification.tolerance import (
    Rule,
    Tolerance,
    combine,
    half_allowance,
    rule_for,
)

Evaluator = Callable[[int, Mapping[int, Array]], Sequence[Array]]
"""The results of the call at a position, given its operands by index."""

TRIALS = 24
SPREAD = 8.0
"""An element may be off by this many times the most that a trial moved it."""


@dataclass(frozen=True, eq=False)
class _Step:
    """Holding its operands keeps alive exactly the known values that a judgement may need."""

    position: int
    operands: Mapping[int, _Step | Array]


@dataclass(frozen=True)
class Segment:
    """The calls that lead from the known values in `leaves` to `result`."""

    positions: tuple[int, ...]
    leaves: Mapping[int, Array]
    result: int


class Replay:
    """`rounded` lists the known values that may have lost bits which the real step still had.

    `further` has, by position, the rounding that a call's kernel adds to float32's own.
    """

    def __init__(
        self,
        check: Check,
        flow: Flow,
        inputs: Sequence[Array],
        evaluate: Evaluator,
        tolerance: Tolerance,
        rounded: Collection[int] = (),
        further: Mapping[int, Rule] | None = None,
    ) -> None:
        self.values = flow.start(inputs)
        self._check, self._flow, self._evaluate = check, flow, evaluate
        self._tolerance, self._rounded = tolerance, rounded
        self._further = further or {}
        self._steps: dict[int, _Step] = {}

    def advance(self, position: int) -> None:
        """Evaluate the next call. Its operands stay in `values` until the one after."""
        program = self._flow.program
        for index in self._flow.expiring[position - 1]:
            self.values.pop(index, None)
            self._steps.pop(index, None)
        call = program.chain[position]
        step = _Step(position, {i: self._steps.get(i, self.values[i]) for i in program.reads(call)})
        results = dict(
            zip(program.writes(call), self._evaluate(position, self.values), strict=True)
        )
        for index in self._flow.results(position):
            got, declared = list(results[index].shape), list(program.tensor(index).shape)
            problem = f"its result is declared as {declared}, but torch's is {got}"
            require(got == declared, f"{describe_call(program, position)}: {problem}")
            self.values[index], self._steps[index] = results[index], step

    def adopt(self, index: int, array: Array) -> None:
        self.values[index] = array
        self._steps.pop(index, None)

    def segment(self, index: int) -> Segment:
        """It has no calls if the result is known already."""
        found, leaves, pending = set(), {}, [self._steps[index]] if index in self._steps else []
        while pending:
            if (step := pending.pop()).position not in found:
                found.add(step.position)
                for operand, origin in step.operands.items():
                    if isinstance(origin, _Step):
                        pending.append(origin)
                    else:
                        leaves[operand] = origin
        return Segment(tuple(sorted(found)), leaves, index)

    def judge(self, index: int, actual: Array, expected: Array, *, half: bool = False) -> Outcome:
        """Compare two versions of a result, one of them this replay's. `half`: stored as f16."""
        program, tolerance, segment = self._flow.program, self._tolerance, self.segment(index)
        last = program.chain[segment.positions[-1]]
        expected = settle_ties(program, last, index, self.values, actual, expected)
        gap = gaps(actual, expected)
        is_float = expected.dtype.kind == "f"
        rule = self._rule(segment) if is_float else Rule()
        if is_float and not tolerance.is_derived:
            rule = Rule(tolerance.rtol or 0, tolerance.atol or 0)
            allowed = np.asarray(magnitudes(expected) * rule.relative + rule.absolute)
        else:
            allowed = rule.allowance(expected)
            if half:
                allowed += half_allowance(expected)
            allowed *= tolerance.factor
        probed = bool((gap > allowed).any()) and (tolerance.is_derived or not is_float)
        if probed:
            allowed = self._widened(segment, gap, allowed, is_float)
            # Where rounding can change a decision, any answer is right and so none is an error.
            gap = np.where(np.isinf(allowed), 0, gap)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            shares = np.where(gap > 0, gap / allowed, 0)
        used = float(shares.max(initial=0))
        relative = rule.relative + (2 * HALF_UNIT if half and tolerance.is_derived else 0)
        return Outcome(
            self._check,
            ok=used <= 1,
            error=distance(actual, expected, gap),
            tolerance=relative * (tolerance.factor if tolerance.is_derived else 1),
            used=used,
            probed=probed,
            calls=segment.positions,
            reason=explain(actual, expected, shares, half) if used > 1 else "",
        )

    def _rule(self, segment: Segment) -> Rule:
        program = self._flow.program
        rules = [rule_for(program, program.chain[position]) for position in segment.positions]
        if any(i in self._rounded and i in self._flow.constants for i in segment.leaves):
            rules.append(Rule(2 * HALF_UNIT))
        rules += [self._further[each] for each in segment.positions if each in self._further]
        return combine(rules)

    def _widened(self, segment: Segment, gap: Array, allowed: Array, is_float: bool) -> Array:
        """Allow for what the rule cannot know: how much these inputs amplify rounding.

        Cancellation, a steep function or a threshold can each magnify an honest rounding without
        limit. Shaking the operands by about one rounding shows by how much, for any operator.
        """
        centre, moved = self.values[segment.result], np.zeros(gap.shape, np.float32)
        widened, before = allowed, int((gap > allowed).sum())
        for trial in range(TRIALS):
            try:
                shaken = self._shaken(segment, Noise(trial))
            except WgtorchError:
                continue  # The shaking pushed an index out of range, which says nothing.
            moved = np.maximum(moved, gaps(shaken, centre))
            with np.errstate(over="ignore", invalid="ignore"):
                spread = SPREAD * self._tolerance.factor * moved
            widened = allowed + spread if is_float else np.where(moved > 0, np.inf, 0)
            failing = int((gap > widened).sum())
            hopeless = trial % 4 == 3 and failing > max(100, 0.9 * before)
            if not failing or hopeless:
                break
            before = failing if trial % 4 == 3 else before
        return widened

    def _shaken(self, segment: Segment, shake: Noise) -> Array:
        flow, program = self._flow, self._flow.program
        values = {
            index: shake.half(array) if index in self._rounded else array
            for index, array in segment.leaves.items()
        }
        last_reader = {i: p for p in segment.positions for i in program.reads(program.chain[p])}
        for position in segment.positions:
            call = program.chain[position]
            exact, rule = traits(call).exact, rule_for(program, call)
            inner = position != segment.positions[-1]
            operands = {index: values[index] for index in program.reads(call)}
            for index in operands.keys() - flow.fixed:
                if roundings := self._further.get(position, rule).roundings:
                    operands[index] = shake.half(operands[index], roundings)
                if not exact:
                    operands[index] = shake.operand(operands[index], rule)
                elif selects(call) and inner:
                    operands[index] = shake.ties(operands[index])
            results = self._evaluate(position, operands)
            for index, result in zip(program.writes(call), results, strict=True):
                rounds = inner and not exact
                values.setdefault(index, shake.result(result, rule) if rounds else result)
            for index in operands:
                if last_reader[index] == position:
                    del values[index]
        return values[segment.result]


def explain(actual: Array, expected: Array, shares: Array, half: bool = False) -> str:
    """`shares` are how much of its allowance each element took."""
    worst = np.unravel_index(np.argmax(shares), shares.shape)
    got, wanted = actual[worst].item(), expected[worst].item()
    count = f"{int((shares > 1).sum()):,} of {shares.size:,} elements are out of tolerance"
    style = ".6g" if f"{got:.6g}" != f"{wanted:.6g}" else ".10g"
    values = f"it is {got:{style}} and should be {wanted:{style}}"
    found = f"{count}; at {[int(i) for i in worst]} {values}"
    if half and HALF_MAX < abs(wanted) < math.inf:
        return (
            f"float16 overflows, as it ends at {HALF_MAX:g}: {found}. Convert the fp32 program "
            "again with this input among the samples (--calibration), or keep this layer in "
            "float32 (--keep-float32)"
        )
    return found
