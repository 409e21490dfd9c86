"""Export's check of itself: the module and the captured graph must give the same results."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from wgtorch.errors import WgtorchError, raise_if_bug, refusing
from wgtorch.exporter.check.baselines import Baseline, module_baseline, recorded_baseline
from wgtorch.exporter.check.diagnosis import explain
from wgtorch.exporter.check.other_sizes import outside
from wgtorch.exporter.check.rounding import Trial, differences
from wgtorch.exporter.fx.refusals import ExportError
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.shapes.symbols import Guard
from wgtorch.exporter.trace.flat_call import FlatCall
from wgtorch.exporter.trace.hidden_state import state_refusal
from wgtorch.exporter.trace.tracing import Trace
from wgtorch.exporter.trace.varied_inputs import Inputs, variations
from wgtorch.ops.core.sizes import describe

_FROZEN = (
    "it is right at the example's size, so the trace has frozen a length. Look for a table or "
    "mask that is kept from an earlier run, or for numpy or Python arithmetic on a shape."
)
_OVERRIDE = "To export it all the same, pass check=False or --no-check."
_STEPS = (2, 3)
_UNRECORDED = (
    "The likely cause: it changes a buffer in a way that torch.export does not record, such as "
    "its shape, its dtype or its .data. Write to it with copy_()."
)


@dataclass(frozen=True)
class Observations:
    """What a model gave in eager torch. `call` is None for one that came as a graph."""

    call: FlatCall | None
    trials: Sequence[tuple[str, Trial]]
    """Each with the words for its inputs."""
    failure: str = ""
    """Why the model did not run on the examples."""


def observe_module(call: FlatCall) -> Observations:
    """Do this before tracing, which would fill a cold `functools.cache` with fake tensors."""
    return _observe(call, module_baseline(call), list(call.examples.values()))


def observe_graph(traced: Trace) -> Observations:
    examples = [
        torch.ones_like(example, device="cpu") if example.is_meta else example.detach().contiguous()
        for example in traced.examples.values()
    ]
    return _observe(None, recorded_baseline(traced), examples)


def require_agreement(observed: Observations, captured: Capture) -> None:
    """Refuse a graph that differs from the module on any set of inputs."""
    if not observed.trials:
        _warn_unchecked(f"the module does not run on the example inputs: {observed.failure}")
    elif len(observed.trials) == 1 and captured.inputs:
        warnings.warn(
            f"the export was checked against the module only on {observed.trials[0][0]}, because "
            "the module fails, or gives more NaNs, on the rest that were tried",
            stacklevel=3,
        )
    for inputs, trial in observed.trials:
        try:
            problem = _first_difference(captured, trial)
        except Exception as error:
            _warn_unchecked(f"torch cannot run the graph on {inputs}: {_summary(error)}")
            return
        if problem:
            raise _disagreement(inputs, problem, explain(observed.call, captured, trial))


def require_agreement_over_steps(observed: Observations, captured: Capture) -> None:
    """A change to the module that the trace missed shows only in a later run."""
    traced = captured.traced
    if not (observed.trials and traced and (captured.state or traced.writes.rebindings)):
        return
    baseline = module_baseline(observed.call) if observed.call else recorded_baseline(traced)
    words, first = observed.trials[-1]
    for steps in _STEPS:
        try:
            trial = baseline.run(first.inputs, steps)
        except Exception as error:  # A cache may be full by now.
            _warn_unchecked(f"the module fails within {steps} runs in a row: {_summary(error)}")
            return
        if problem := _first_difference(captured, trial):
            if traced.writes.attributes:
                raise state_refusal(sorted(traced.writes.attributes))
            raise _disagreement(f"{words}, in run {steps} of a row", problem, _UNRECORDED)


def require_agreement_at_other_sizes(
    call: FlatCall | None,
    captured: Capture,
    points: Sequence[tuple[dict[str, int], Guard | None]],
) -> None:
    """With a guard, the graph is in doubt at those sizes, and only agreement clears it."""
    if not points or captured.traced is None or captured.examples is None:
        return
    symbols = captured.symbols
    baseline = module_baseline(call) if call else recorded_baseline(captured.traced)
    for point, guard in points:
        inputs, words = symbols.inputs_at(captured.examples, point), f"inputs of {describe(point)}"
        try:
            trial = baseline.run(inputs)
        except Exception as error:
            if guard:
                failure = f"\nThe module itself fails there: {_summary(error)}"
                raise outside(symbols, guard, point, failure) from error
            _warn_unchecked(f"the module does not run on {words}: {_summary(error)}")
            continue
        try:
            problem = _first_difference(captured, trial)
        except Exception as error:
            problem = f"the graph fails: {_summary(error)}"
        if problem and guard:
            raise outside(symbols, guard, point, f"\nThere {problem}.")
        if problem:
            raise _disagreement(words, problem, explain(call, captured, trial, _FROZEN), [*point])


def require_no_hazards(captured: Capture) -> None:
    for hazard in captured.traced.hazards if captured.traced else ():
        raise ExportError(hazard, _OVERRIDE)


def _disagreement(inputs: str, problem: str, cause: str, sizes: Sequence[str] = ()) -> ExportError:
    headline = "the exported graph differs from the module"
    return ExportError(f"{headline}. On {inputs}, {problem}.\n{cause}", _OVERRIDE, sizes)


def _observe(call: FlatCall | None, baseline: Baseline, examples: Inputs) -> Observations:
    trials, failure, allowed = [], "", 0
    try:
        trials.append(("the example inputs", baseline.run(examples)))
        allowed = _non_finite(trials[0][1])
    except Exception as error:
        failure = _summary(error)
    if examples and (second := _second_trial(baseline, examples, allowed)):
        trials.append(("other inputs of the examples' shapes", second))
    return Observations(call, trials, failure)


def _second_trial(baseline: Baseline, examples: Inputs, allowed: int) -> Trial | None:
    """An exception, or more NaNs than the examples gave, means inputs outside the domain."""
    for inputs in variations(examples):
        with contextlib.suppress(WgtorchError), refusing(str):
            if _non_finite(trial := baseline.run(inputs)) <= allowed:
                return trial
    return None


def _non_finite(trial: Trial) -> int:
    """Minus infinity is an ordinary result of masking."""
    floats = (output for output in trial.outputs.values() if output.is_floating_point())
    return sum(int((~(output.double() < torch.inf)).sum()) for output in floats)


def _first_difference(captured: Capture, trial: Trial) -> str | None:
    if len(trial.outputs) != len(captured.outputs):
        return f"the module returns {list(trial.outputs)}, and the graph {list(captured.outputs)}"
    if trial.outputs.keys() != captured.outputs.keys():  # A tuple in place of a dict, say.
        renamed = dict(zip(captured.outputs, trial.outputs.values(), strict=True))
        trial = replace(trial, outputs=renamed)
    found = differences(captured, trial)
    return next((f"output '{name}' {how}" for name, how in found.items()), None)


def _summary(error: Exception) -> str:
    """Of a failure in the module or in torch. A bug of ours is raised again."""
    raise_if_bug(error)
    kind = "" if isinstance(error, WgtorchError) else f"{type(error).__name__}: "
    return kind + str(error).strip().partition("\n")[0]


def _warn_unchecked(reason: str) -> None:
    warnings.warn(f"the export was not checked against the module, because {reason}", stacklevel=4)
