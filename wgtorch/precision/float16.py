"""Conversion to fp16: each tensor is stored in half the space, unless that spoils the result."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.cache import WRITE_CACHE
from wgtorch.ops.core.sizes import example
from wgtorch.precision.conversion import Conversion
from wgtorch.precision.networks import pins_by_program, samples_by_program
from wgtorch.precision.ranges import Range, measure, with_calibration
from wgtorch.precision.rescaling import Rescaled, rescale
from wgtorch.precision.simulation import Sample, in_a_row, rounding_error, sensitivities
from wgtorch.precision.sized import FEW_WEIGHTS, computed_from_sizes
from wgtorch.program.generation import starts_a_text
from wgtorch.program.memory import plan_memory
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Program, Tensor
from wgtorch.program.networks import Model, Whole
from wgtorch.program.passes import remove_dead_code
from wgtorch.program.state import closed, opened
from wgtorch.program.validation import validate
from wgtorch.reference.distance import HALF_MAX, HALF_OUTPUTS
from wgtorch.reference.evaluation import to_torch
from wgtorch.reference.flow import Flow
from wgtorch.reference.samples import calibration_inputs
from wgtorch.reference.traits import selects, traits

AIM = 3e-3
"""The output error that conversion works towards when it is given no budget."""
WIDE_WEIGHTS = 0.08
"""The share of the weights that may stay in float32 to reach it: 54% of their size in all."""

_DESCRIBED = 10
_SPLICES = ("aten.slice_scatter.default", "aten.select_scatter.default")
_log = logging.getLogger("wgtorch")


def to_float16(
    program: Whole,
    samples: Iterable[Any],
    *,
    keep_float32: Iterable[str] = (),
    budget: float | None = None,
    opset: str = "full",
) -> Whole:
    """The program with its float tensors stored as float16, wherever the samples show that is safe.

    It needs torch, but no GPU. `metadata["float16"]` of the result records what was done.

    Args:
        program: An fp32 program. It is not changed. In a `Model`, each program is measured on what
            those before it give it, and has the whole budget; paths start with its name.
        samples: Typical inputs, on which ranges are measured. Each is a tensor, a tuple of them,
            or a dict by input name.
        keep_float32: Module paths, or globs of them, to leave in float32.
        budget: The relative L2 error that any output may have on any sample.
        opset: With `"base"` every float is float16, and a program that this spoils is refused.
    """
    if isinstance(program, Model):
        own, kept = samples_by_program(program, samples), pins_by_program(program, keep_float32)
        return program.map(lambda name, p: _to_float16(p, own[name], kept[name], budget, opset))
    return _to_float16(program, samples, keep_float32, budget, opset)


def _to_float16(
    program: Program,
    samples: Iterable[Any],
    keep_float32: Iterable[str],
    budget: float | None,
    opset: str,
) -> Program:
    require(opset in ("full", "base"), f"opset must be 'full' or 'base', not {opset!r}")
    valid = budget is None or (isinstance(budget, int | float) and 0 <= budget < math.inf)
    require(valid, f"the budget must be 0 or more, not {budget!r}")
    validate(program)
    require(
        opset == "full" or not program.sizes,
        "the base operator set has fixed shapes: convert program.specialise(...)",
    )
    require(opset == "full" or not program.state, "the base operator set keeps no state")
    flow = Flow(opened(program))
    inputs = calibration_inputs(Flow(program), samples)
    if program.state:  # One run would show only the initial state.
        enough = inputs[1:] or starts_a_text(program, inputs[0])
        inputs = list(in_a_row(program, inputs if enough else inputs * 2))
    require(opset == "full" or not keep_float32, "the base opset cannot keep any module in float32")
    pins = pinned(program, keep_float32)

    ranges, expected = measure(flow, inputs, [each.read for each in program.state])
    rescaled = rescale(flow, ranges, {index for index in pins if index in flow.producers})
    storage = _Storage(rescaled, mixed=opset == "full", caches=_caches(program))
    storage.keep_unfit(pins)
    error = storage.meet(budget, inputs, expected)
    if budget is None and error > HALF_OUTPUTS:  # Size matters less than a right answer.
        error = storage.meet(HALF_OUTPUTS, inputs, expected)

    decisions = [*_rescalings(flow, ranges, rescaled), *storage.decisions()]
    # JSON has no infinity.
    facts = asdict(Conversion(min(error, 1e30), len(inputs), decisions, _scales(rescaled)))
    result = replace(storage.narrowed(), metadata={**program.metadata, "float16": facts})
    if opset == "full":
        # A budget is a promise, and sums of like terms round the same way, so err twice as much.
        limit = HALF_OUTPUTS if budget is None else budget / 2
        result = with_calibration(result, rescaled.ranges, limit / max(error, 1e-30))
    result = plan_memory(remove_dead_code(closed(result, program)))
    for line in describe(result):
        _log.info("%s", line)
    return result


def describe(program: Program) -> list[str]:
    """What conversion did to a program and why, a sentence a line."""
    if (facts := Conversion.of(program)) is None:
        return []
    decisions = facts.decisions
    if (left := len(decisions) - _DESCRIBED) > 1:
        decisions = [
            *decisions[:_DESCRIBED],
            f"{left} more decisions are in the program's metadata.",
        ]
    return [*decisions, facts.loss]


class _Storage:
    """Chooses the tensors that stay in float32. A view is stored as whatever it is a view of."""

    def __init__(self, rescaled: Rescaled, *, mixed: bool, caches: Sequence[list[int]]) -> None:
        self._program = program = rescaled.program
        self._flow = flow = Flow(program)
        self._ranges, self._mixed = rescaled.ranges, mixed
        used = {*flow.inputs, *flow.producers, *program.output_ids, *flow.readers}
        self._owners = {index: index for index in sorted(used) if self._is_float(index)}
        self._caches = {index: versions[-1] for versions in caches for index in versions}
        self._owners.update(self._caches)
        for call in program.chain:
            if traits(call).view and call.args[0] in self._owners:
                self._owners.update(dict.fromkeys(program.writes(call), self._owners[call.args[0]]))
        self._half = set(self._owners.values())
        self._reasons: dict[int, str] = {}

    def keep_unfit(self, pins: Mapping[int, str]) -> None:
        flow, program = self._flow, self._program
        if self._mixed:
            self._half -= program.scales  # Quantising chose their dtype, a row at a time.
            # These cross the boundary as float32 anyway, so narrowing them would save nothing.
            ports = {*flow.inputs, *program.output_ids} & self._owners.keys()
            ports = {index for index in ports if self._owners[index] not in self._caches}
            self._half -= {self._owners[index] for index in ports}
            # Nor would narrowing a result that nothing reads, such as a norm's statistics.
            self._half -= {index for index in flow.producers if not flow.readers[index]} - {
                *self._caches
            }
        for index, pattern in pins.items():
            self._keep(index, f"it is pinned by '{pattern}'")
        for index in sorted(computed_from_sizes(flow)) if self._mixed else ():
            self._keep(index, "it goes into arithmetic on the sizes, as positions and angles do")
        for index in sorted(self._half):
            known = self._ranges.get(index, Range())
            # With no float32 to turn to, only overflow is refused unseen: `meet` judges the rest.
            if not self._mixed and known.spare_above() >= 0 and not known.mask:
                continue
            used = index not in flow.producers or index in flow.results(flow.producers[index])
            if used and (trouble := known.trouble() or known.caution):
                self._keep(index, trouble)
        for position, call in enumerate(program.chain) if self._mixed else ():
            discrete = any(not flow.is_float(index) for index in flow.results(position))
            if traits(call).rounds or (selects(call) and discrete):
                for index in program.reads(call):
                    self._keep(index, f"rounding could change what call {position} picks")
        if self._reasons and not self._mixed:
            listed = "\n  ".join(f"{self._name(i)}: {why}" for i, why in self._reasons.items())
            raise WgtorchError(
                "the base opset stores every float as float16, and rescaling cannot make room "
                f"for these:\n  {listed}\nUse fp32, or the full opset, which keeps them in float32."
            )

    def meet(
        self, budget: float | None, samples: Sequence[Sample], expected: Sequence[Sample]
    ) -> float:
        """Keep the most sensitive tensors until the error is in hand, and return that error."""
        aim = AIM if budget is None else budget
        errors = rounding_error(self._flow, samples, expected, self._half, not self._mixed)
        for _ in range(4 if self._mixed else 0):
            if max(errors) <= aim:
                break
            worst = samples[errors.index(max(errors))]
            if not self._keep_sensitive(worst, max(errors), aim, frugal=budget is None):
                break
            errors = rounding_error(self._flow, samples, expected, self._half)
        # Gradients do not see through a comparison or a cast, so the last resort is coarse.
        limit = HALF_OUTPUTS if budget is None else budget
        activations = self._half - self._flow.constants.keys()
        for rest in (activations, self._half - activations) if self._mixed else ():
            if max(errors) > limit and (rest is activations or budget is not None):
                trial = rounding_error(self._flow, samples, expected, self._half - rest)
                if budget is not None or max(trial) < max(errors) / 2:
                    for index in rest:
                        self._keep(index, f"nothing less brought the error under {limit:g}")
                    errors = trial
        if max(errors) > limit and not self._mixed:
            raise WgtorchError(
                "with all floats and sums in float16, as in the base opset, the outputs change by "
                f"{max(errors):.2g}, and the budget is {limit:g}. Use fp32, the full opset, which "
                "keeps sensitive tensors in float32, or a larger budget."
            )
        return max(errors)

    def decisions(self) -> list[str]:
        by_reason = defaultdict(list)
        for index, reason in self._reasons.items():
            by_reason[reason].append(self._name(index))
        return [
            f"Kept {names[0]} in float32: {reason}."
            if len(names) == 1
            else f"Kept {names[0]} and {len(names) - 1} more in float32. For each, {reason}."
            for reason, names in by_reason.items()
        ]

    def narrowed(self) -> Program:
        values = list(self._program.values)
        for index, owner in self._owners.items():
            tensor, source = self._program.tensor(index), self._program.tensor(owner)
            data = tensor.data
            if owner in self._half and data is not None:
                data = to_torch(data, "float16").numpy()
                data.flags.writeable = False
            wide = source.dtype if source.data is not None else max(tensor.dtype, "float32")
            values[index] = Tensor(tensor.shape, "float16" if owner in self._half else wide, data)
        return replace(self._program, values=tuple(values))

    def _keep_sensitive(self, sample: Sample, error: float, aim: float, *, frugal: bool) -> bool:
        """Take tensors in order of error removed for each byte. False if none is worth taking."""
        flow, program = self._flow, self._program
        shares = sensitivities(flow, sample, self._half)
        if not (total := sum(shares.values())):
            return False
        weights = [index for index in self._owners if index in flow.constants]
        room = max(WIDE_WEIGHTS * sum(program.tensor(index).size for index in weights), FEW_WEIGHTS)
        room -= sum(program.tensor(index).size for index in weights if index not in self._half)
        chosen, left = [], total
        for index in sorted(
            shares, key=lambda i: -shares[i] / max(example(program.tensor(i).size), 1)
        ):
            if left <= total * (0.9 * aim / error) ** 2:
                break
            size = program.tensor(index).size if index in flow.constants else 0
            if shares[index] > total * 1e-4 and (size <= max(room, 0) or not frugal):
                chosen.append(index)
                room, left = room - size, left - shares[index]
        if frugal and left > 0.7 * total:
            return False
        for index in chosen:
            self._keep(index, f"the outputs are sensitive to its rounding (the aim is {aim:g})")
        return bool(chosen)

    def _keep(self, index: int, reason: str) -> None:
        if (owner := self._owners.get(index)) in self._half:
            assert owner is not None
            self._half.remove(owner)
            self._reasons[owner] = reason

    def _is_float(self, index: int) -> bool:
        return isinstance(self._program.values[index], Tensor) and self._flow.is_float(index)

    def _name(self, index: int) -> str:
        flow, program = self._flow, self._program
        if index in flow.producers:
            return f"the result of {describe_call(program, flow.producers[index])}"
        if index in flow.inputs:
            return f"input '{program.input_names[program.input_ids.index(index)]}'"
        readers = [describe_call(program, position) for position in flow.readers[index]]
        return f"a weight of {readers[0]}" if readers else "a constant output"


def _caches(program: Program) -> list[list[int]]:
    """The versions of each state whose elements are only ever replaced, so rounded just once.

    Any other state stays in float32, since its errors could add up from run to run.
    """
    older = {call.args[-1]: call.args[0] for call in program.chain if call.name in _SPLICES}
    for call in (call for call in program.chain if call.name == WRITE_CACHE):
        older.update(zip(program.writes(call), call.args[2:-1:2], strict=False))
    caches = []
    for each in program.state:
        versions, initial = [each.write], np.asarray(program.tensor(each.initial).data)
        while versions[0] in older:
            versions.insert(0, older[versions[0]])
        small = initial.dtype.kind == "f" and (np.abs(initial) <= HALF_MAX).all()
        if small and versions[1:] and versions[0] == each.read:
            caches.append(versions)
    return caches


def pinned(program: Program, keep_float32: Iterable[str]) -> dict[int, str]:
    """The results and weights of the modules that the user wants in float32."""
    listed = isinstance(keep_float32, Iterable) and not isinstance(keep_float32, str)
    patterns: list[Any] = list(keep_float32) if listed else [keep_float32]
    require(all(isinstance(p, str) for p in patterns), "keep_float32 takes paths, such as 'head'")
    pins = {}
    modules = [call.source.module if call.source else None for call in program.chain]
    for pattern in patterns:
        calls = [
            call
            for call, module in zip(program.chain, modules, strict=True)
            if module is not None
            and (fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*"))
        ]
        if not calls:
            known = ", ".join(list(dict.fromkeys(filter(None, modules)))[:8])
            hint = (
                f"Its modules start with: {known}. A batch norm or activation that was folded "
                "into the layer before it goes by that layer's name."
                if known
                else "It records no modules."
            )
            raise WgtorchError(f"no call of the program comes from a module '{pattern}'. {hint}")
        for call in calls:
            weights = (i for i in program.reads(call) if program.tensor(i).data is not None)
            pins.update(dict.fromkeys((*program.writes(call), *weights), pattern))
    return pins


def _rescalings(flow: Flow, ranges: Mapping[int, Range], rescaled: Rescaled) -> Iterable[str]:
    for members in rescaled.groups:
        tightest = min(members, key=lambda index: ranges[index].spare())
        reason = ranges[tightest].trouble() or "a weight next to it does not fit float16"
        others = f" and {len(members) - 1} more" if members[1:] else ""
        yield (
            f"Scaled the result of {describe_call(flow.program, flow.producers[tightest])}{others} "
            f"by 2^{rescaled.exponents[tightest]}, and the weights around to match: {reason}."
        )


def _scales(rescaled: Rescaled) -> dict[str, int]:
    program, latest = rescaled.program, {}
    for call in program.chain:
        if call.source and call.source.nodes and (written := program.writes(call)):
            latest[call.source.nodes[-1]] = rescaled.exponents.get(written[0], 0)
    earlier = facts.scales if (facts := Conversion.of(program)) else {}
    scales = {node: exponent + earlier.get(node, 0) for node, exponent in latest.items()}
    return {node: exponent for node, exponent in scales.items() if exponent}
