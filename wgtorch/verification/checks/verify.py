"""`verify`: three checks in one walk along the chain, holding only the tensors that are live."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.extras import explain_missing
from wgtorch.ops.core.sizes import Point
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.state import opened
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import MADE_UP, Arguments
from wgtorch.reference.traits import traits
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.verification.checks.findings import Findings
from wgtorch.verification.checks.model import verify_model
from wgtorch.verification.checks.outputs import OutputCheck
from wgtorch.verification.checks.plan import PlanCheck
from wgtorch.verification.checks.single_calls import SingleCalls
from wgtorch.verification.recorded import References, load_references
from wgtorch.verification.report import Report
from wgtorch.verification.rounding.replay import Evaluator, Replay
from wgtorch.verification.rows import Check, Outcome, Output
from wgtorch.verification.runs import Steps, as_state, chosen_arguments, prepared
from wgtorch.verification.tolerance import Tolerance

if TYPE_CHECKING:
    from wgtorch.verification.calling import SourceModel
    from wgtorch.verification.checks.module import ModuleCheck

_MOVED_ON = (
    "The module's '{}' is not the program's initial state. Has it been run since export? Both "
    "sides were started from the program's."
)


def verify(
    program: Program | Model,
    inputs: Any = None,
    *,
    module: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    sizes: Point | None = None,
    steps: Steps = None,
    references: References | str | os.PathLike[str] | None = None,
    device: DeviceChoice = None,
    tolerance: Tolerance | None = None,
    repeats: int = 2,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Check a program on a device, call by call, and name the first call that is wrong.

    `inputs` and `kwargs` are as for `export`; without them, seeded ones are made up: at
    `sizes`, or else at the largest sizes, odd ones and the smallest. With `module`, each call is
    also compared with the module's own value. With `references` from `record_references`, those
    supply the inputs and the answers, and torch is not needed.

    A program with state is checked over `steps` runs in a row: a number, 3 by default, or a list
    of each one's inputs. A generator's `inputs` are a prompt, as `Generator.generate` takes it.

    The Plan is run `repeats` times to expose races. `progress` is told (calls done, calls).
    """
    require(isinstance(repeats, int) and repeats >= 1, f"repeats must be 1 or more, not {repeats}")
    require(isinstance(tolerance, Tolerance | None), "tolerance must be a wgtorch.Tolerance")
    if isinstance(program, Model):
        return verify_model(
            program, verify, inputs, module=module, kwargs=kwargs, sizes=sizes, steps=steps,
            references=references, device=device, tolerance=tolerance, repeats=repeats,
            progress=progress,
        )  # fmt: skip
    with Runner(program, device) as runner:
        whole, tolerance = Flow(opened(program)), tolerance or Tolerance()
        given = inputs is not None or kwargs or isinstance(steps, list | tuple)
        saved: Sequence[References] = ()
        if references is None:
            arguments = chosen_arguments(program, inputs, kwargs, sizes, steps, every_size=True)
        else:
            alone = not given and module is None and steps is None
            require(alone, "saved references bring their own inputs and answers: give only them")
            if not isinstance(references, References):
                references = load_references(references, program)
            references.require_match(program)
            saved = (references, *references.later)
            arguments = [(tuple(each.inputs), {}) for each in saved]
        reports: list[Report] = []
        state, calls = as_state(program), len(program.chain)
        with prepared(Flow(program), module, arguments, sizes) as (runs, original):
            notes = [MADE_UP] * (not given and not saved)
            if moved := original and state and original.moved_on(state):
                notes.append(_MOVED_ON.format(moved[0]))
            for done, run in enumerate(runs):
                answers = saved[done] if saved else None
                state = [answers.values[each.read] for each in program.state] if answers else state
                arrays, step = [*run.arrays, *state], done + 1 if program.state else None
                with closing(SingleCalls(whole.at(arrays), runner.device)) as device_call:
                    walk = _Walk(whole, runner, device_call, arrays, answers, tolerance, step)
                    walk.findings.notes += notes
                    if original:
                        walk.compare_with(original, run.arguments, state)
                    for position in range(calls):
                        walk.step(position)
                        if progress:
                            progress(done * calls + position + 1, len(runs) * calls)
                    report, results = walk.finish(repeats)
                reports.append(report)
                if step and report.failed:  # Later steps would start from a wrong state.
                    break
                state = as_state(program, results[len(program.output_ids) :])
        return Report.worst_of(reports if program.state else reports[::-1])


class _Walk:
    """One run's checks. The Plan is the runner's own, and all else is at the inputs' sizes.

    State is walked as last inputs and outputs, and `step` counts such runs from 1.
    """

    def __init__(
        self,
        whole: Flow,
        runner: Runner,
        alone: SingleCalls,
        inputs: Sequence[Array],
        saved: References | None,
        tolerance: Tolerance,
        step: int | None,
    ) -> None:
        self._flow = flow = whole.at(inputs)
        self._runner, self._alone, self._inputs = runner, alone, inputs
        self._saved, self._tolerance = saved, tolerance
        # Without torch, a dispatch is compared with its calls run alone, which are checked first.
        self._evaluate: Evaluator = alone if saved else _eager(flow.program)
        self._reference = Replay("alone", flow, inputs, self._evaluate, tolerance)
        self._execution = PlanCheck(flow, runner, inputs, self._evaluate, tolerance, step == 1)
        self._original: ModuleCheck | None = None
        self._diverged: set[int] = set()
        """Values that follow a decision, such as a near tie, which fell two ways."""
        self.findings = Findings(whole, inputs, self._execution.dispatch_of(), step)

    def compare_with(
        self, original: SourceModel, arguments: Arguments, state: Sequence[Array]
    ) -> None:
        from wgtorch.verification.checks.module import ModuleCheck

        self._original = ModuleCheck(
            self._flow, original, arguments, self._inputs, state, self._tolerance
        )

    def step(self, position: int) -> None:
        self._check_alone(position)
        reference = self._reference.values
        wanted = self._check_module(position)
        observed = self._check_plan(position)
        self._track_decisions(position, wanted)
        layers = self._original.layers(position) if self._original else ()
        unmatched = bool(self._original and position in self._original.unmatched)
        self.findings.add_row(position, reference, observed, wanted, layers, unmatched=unmatched)

    def finish(self, repeats: int) -> tuple[Report, list[Array]]:
        """The report, and the results of a whole run on the device."""
        outputs: list[Output] = []
        results: list[Array] = []
        if not self._execution.stopped and (fault := self._execution.fault()):
            self.findings.add_fault(fault)
        elif not self._execution.stopped:
            results, unstable = self._execution.repeat(repeats)
            for index, reason in unstable.items():
                if index in self._flow.producers:
                    self.findings.amend(
                        self._flow.producers[index], Outcome.failure("plan", reason)
                    )
            outputs = self._check_outputs(results)
        checks: list[Check] = ["alone", "plan"]
        if original := self._original:
            checks.append("module")
            if not original.has_sources:
                lack = "does not record where its calls came from"
                lack = lack if original.same_names else "came from another graph than this model's"
                self.findings.notes.append(
                    f"The program {lack}, so only its outputs were compared with the module."
                )
            elif original.unmatched:
                self.findings.notes.append(
                    f"Calls with no counterpart in the module's graph: {len(original.unmatched)}. "
                    "Is it the one that was exported, under the same version of torch?"
                )
        return self.findings.report(outputs, checks, self._runner), results

    def _check_alone(self, position: int) -> None:
        replay, program = self._reference, self._flow.program
        replay.advance(position)
        results = self._flow.results(position)
        if self._saved:
            actual = {index: replay.values[index] for index in results}
            expected = {index: self._saved.values[index] for index in results}
        else:
            expected = {index: replay.values[index] for index in results}
            written = program.writes(program.chain[position])
            actual = dict(zip(written, self._run_alone(position), strict=False))
        for index in results:
            if index in actual:
                outcome = replay.judge(index, actual[index], expected[index])
                self.findings.add(outcome, replay, index, actual[index], expected[index])
            replay.adopt(index, expected[index])

    def _run_alone(self, position: int) -> list[Array]:
        values = self._reference.values
        if not self._flow.results(position):
            return []
        try:
            self._alone.load(position, values)
        except WgtorchError as error:
            # A view can be far larger than anything that the whole program has to store.
            self.findings.notes.append(f"Call {position} could not be run alone: {error}")
            return []
        try:
            return self._alone(position, values)
        except WgtorchError as error:
            self.findings.add_bare(Outcome.failure("alone", str(error)))
            return []

    def _check_module(self, position: int) -> dict[int, Array]:
        if not (original := self._original) or not original.has_sources:
            return {}
        wanted = {}
        for index, expected in original.advance(position).items():
            outcome, actual = original.judge(index, expected), original.replay.values[index]
            culprit, outcome = original.blame(index, outcome)
            if culprit != position:
                self.findings.amend(culprit, outcome)
            elif actual.shape != expected.shape:
                self.findings.add_bare(outcome)
            else:
                self.findings.add(outcome, original.replay, index, actual, expected)
            if actual.shape == expected.shape:
                original.replay.adopt(index, expected)
                wanted[index] = expected
        return wanted

    def _check_plan(self, position: int) -> dict[int, Array]:
        execution = self._execution
        try:
            observed = execution.advance(position, self._reference.values)
        except WgtorchError as error:
            self.findings.add_bare(Outcome.failure("plan", f"the run stopped: {error}"))
            return {}
        for index, actual in observed.items():
            outcome, expected = execution.judge(index, actual), execution.replay.values[index]
            self.findings.add(outcome, execution.replay, index, actual, expected)
            execution.replay.adopt(index, actual)
        return observed

    def _track_decisions(self, position: int, wanted: Mapping[int, Array]) -> None:
        flow, call = self._flow, self._flow.program.chain[position]
        follows = not self._diverged.isdisjoint(flow.program.reads(call))
        for index in flow.results(position):
            discrete = traits(call).rounds or not flow.is_float(index)
            real = self._execution.replay.values[index]
            target = wanted.get(index, self._reference.values[index])
            if follows or (discrete and not np.array_equal(real, target, equal_nan=True)):
                self._diverged.add(index)

    def _check_outputs(self, results: Sequence[Array]) -> list[Output]:
        start = partial(Replay, "outputs", self._flow, self._inputs, self._evaluate, Tolerance())
        sides = self._reference, self._execution, self._original, self._saved
        check = OutputCheck(
            self._flow, self.findings, self._tolerance, self._diverged, start, *sides
        )
        return check.judge(results, len(self._runner.program.output_ids))


def _eager(program: Program) -> Evaluator:
    try:
        from wgtorch.reference.evaluation import evaluate_call
    except ModuleNotFoundError as error:
        raise WgtorchError(
            f"{explain_missing(error) or error}\nOr verify against saved references, which needs "
            "no torch: make them with `wgtorch verify --save-references FILE` where there is."
        ) from None
    return partial(evaluate_call, program)
