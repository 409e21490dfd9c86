"""Quantising: the weights of linear layers and embeddings are stored in 8 or 4 bits."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from wgtorch.errors import require
from wgtorch.ops import quantized
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.precision.calibrating import calibrated, costs
from wgtorch.precision.conversion import Quantization
from wgtorch.precision.float16 import pinned
from wgtorch.precision.layers import Matrix, find_matrices, rewritten, routers, still_read
from wgtorch.precision.levels import pack
from wgtorch.precision.networks import pins_by_program, samples_by_program
from wgtorch.precision.simulation import Sample, in_a_row, rounding_error, run
from wgtorch.program.messages import first_few
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, Whole
from wgtorch.program.passes import remove_dead_code
from wgtorch.program.state import opened
from wgtorch.program.validation import validate
from wgtorch.reference.evaluation import to_torch, without_autocast
from wgtorch.reference.flow import Flow
from wgtorch.reference.samples import flatten_inputs, synthetic_inputs
from wgtorch.stages import report_stage

BITS = {"int8": 8, "int4": 4}
WIDE_WEIGHTS = 0.05
"""The share of the weights that int4 may keep in 8 bits for being the costliest."""

_MEASURED = 4
"""The loss is measured on this many of the samples."""
_COSTLIEST = 5
_log = logging.getLogger("wgtorch")


def bits_of(scheme: object) -> int:
    known = isinstance(scheme, str) and scheme in BITS
    require(known, f"weights are quantised to 'int8' or 'int4', not {scheme!r}")
    return BITS[str(scheme)]


def quantize(
    program: Whole,
    scheme: str,
    calibration: Iterable[Any] | None = None,
    *,
    examples: Iterable[Any] | None = None,
    keep_float32: Iterable[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> Whole:
    """The program with the weights of its linear layers and embeddings packed. It needs torch.

    Args:
        program: In fp32 or fp16. Everything else in it stays as it is. In a `Model`, each program
            that has such weights is fitted to what those before it give it.
        scheme: `"int8"` or `"int4"`.
        calibration: Typical inputs, to which the rounding is fitted: this lowers the loss. Each
            is a tensor, a tuple of them, or a dict by input name. With state, they are runs in a
            row.
        examples: Inputs on which the loss is only measured. By default the calibration's, or
            else made-up ones.
        keep_float32: Module paths, or globs of them, to leave unquantised.
        progress: Is told (matrices done, matrices).
    """
    if isinstance(program, Model):
        return _quantize_model(program, scheme, calibration, examples, keep_float32, progress)
    return _quantize(program, scheme, calibration, examples, keep_float32, progress)


def _quantize(
    program: Program,
    scheme: str,
    calibration: Iterable[Any] | None,
    examples: Iterable[Any] | None,
    keep_float32: Iterable[str],
    progress: Callable[[int, int], None] | None,
) -> Program:
    bits = bits_of(scheme)
    require(isinstance(program, Program), f"expected a Program, not {type(program).__name__}")
    validate(program)
    require(not program.is_quantized, "it is already quantised: start from the float program")
    program = remove_dead_code(program)
    flow = Flow(program)
    fitted, given = _samples(flow, calibration, "calibration"), _samples(flow, examples, "examples")
    measured = given or fitted or [synthetic_inputs(program)]
    # With state, samples are runs in a row, so none can be skipped.
    measured = measured[:: 1 if program.state else ceil_div(len(measured), _MEASURED)][:_MEASURED]

    found = find_matrices(program)
    reasons = _unfit(program, found, bits, pinned(program, keep_float32))
    matrices = [matrix for matrix in found if matrix not in reasons]
    require(
        matrices,
        " ".join(["there is nothing to quantise.", *_decisions(reasons)])
        if found
        else "there is nothing to quantise: no linear layer or embedding has a constant weight",
    )
    report = progress or partial(report_stage, f"Quantising to {scheme}")
    report(0, len(matrices))
    with without_autocast(), torch.no_grad():
        stateless = _stateless(program)
        cost, first = costs(stateless, next(in_a_row(program, fitted or measured)), matrices)
        wide = _wide(matrices, cost) if bits == 4 else {}
        widths = {matrix: 8 if matrix in wide else bits for matrix in matrices}
        nearest = ((matrix, pack(matrix.data, count)) for matrix, count in widths.items())
        packed, runs = {}, list(in_a_row(program, fitted))
        for matrix, each in calibrated(stateless.program, runs, widths) if runs else nearest:
            packed[matrix] = each
            report(len(packed), len(matrices))
        result = rewritten(program, packed)
        error = _loss(program, result, measured, None if fitted else first)

    shares = {matrix: share / 4 ** widths[matrix] for matrix, share in cost.items()}
    costliest = sorted(shares, key=shares.__getitem__, reverse=True)[:_COSTLIEST]
    facts = Quantization(
        scheme=scheme,
        error=error,
        samples=len(measured),
        inputs="example" if given else "calibration" if fitted else "made-up",
        spread=max(each.spread for each in packed.values()),
        costliest=[[m.name, shares[m] / sum(shares.values())] for m in costliest],
        decisions=_decisions(wide | reasons),
    )
    for line in facts.describe():
        _log.info("%s", line)
    return replace(result, metadata={**program.metadata, "quantization": asdict(facts)})


def _quantize_model(
    model: Model,
    scheme: str,
    calibration: Iterable[Any] | None,
    examples: Iterable[Any] | None,
    keep_float32: Iterable[str],
    progress: Callable[[int, int], None] | None,
) -> Model:
    pins = pins_by_program(model, keep_float32)
    fitted, given = (
        {} if samples is None else samples_by_program(model, samples)
        for samples in (calibration, examples)
    )

    def change(name: str, program: Program) -> Program:
        found, kept = find_matrices(program), pins[name]
        if len(_unfit(program, found, bits_of(scheme), pinned(program, kept))) == len(found):
            return program
        return _quantize(program, scheme, fitted.get(name), given.get(name), kept, progress)

    result = model.map(change)
    nothing = "there is nothing to quantise: no program has a float weight that could be"
    require(result.programs != model.programs, nothing)
    return result


def _samples(flow: Flow, samples: Iterable[Any] | None, name: str) -> list[Sample]:
    if samples is None:
        return []
    require(
        isinstance(samples, Iterable) and not isinstance(samples, str | Mapping),
        f"{name} takes a list of samples, each a tensor, a tuple or a dict, and not a "
        f"{type(samples).__name__}",
    )
    inputs: list[Sample] = [flatten_inputs(flow, sample) for sample in samples]
    require(inputs, f"{name} needs at least one sample of inputs")
    return inputs


def _unfit(
    program: Program, matrices: Sequence[Matrix], bits: int, pins: Mapping[int, str]
) -> dict[Matrix, str]:
    """The matrices that stay as floats, each with the end of a sentence that says why."""
    reasons, choosing = {}, routers(program, matrices)
    for matrix in matrices:
        width = matrix.data.shape[1]
        if pins_here := [pins[layer.result] for layer in matrix.layers if layer.result in pins]:
            reasons[matrix] = f"as floats: pinned by '{pins_here[0]}'"
        elif matrix in choosing:
            reasons[matrix] = "as floats: they choose among experts"
        elif ceil_div(width, quantized.GROUP) * (quantized.GROUP * bits + 16) >= 16 * width:
            reasons[matrix] = "as floats: rows so short are no larger in float16"
        elif not torch.stack(to_torch(matrix.data).aminmax()).isfinite().all():
            reasons[matrix] = "as floats: some weights are infinite or NaN"
    needed = still_read(program, (matrix for matrix in matrices if matrix not in reasons))
    for matrix in matrices:
        if any(layer.constant in needed for layer in matrix.layers):
            reasons.setdefault(matrix, "as floats: other calls read the same weights")
    return reasons


def _wide(matrices: Sequence[Matrix], cost: Mapping[Matrix, float]) -> dict[Matrix, str]:
    """The matrices that int4 keeps in 8 bits."""
    reasons = {}
    vocabulary = max((len(m.data) for m in matrices if m.is_table), default=0)
    # Layers that read one tensor go together, so that their rows can still be joined.
    families: dict[int, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        multiplies = not all(layer.is_embedding for layer in matrix.layers)
        is_last = matrix is matrices[-1] and len(matrix.data) == vocabulary
        if multiplies and (matrix.is_table or is_last):
            reasons[matrix] = "in 8 bits: it scores the vocabulary"
        else:
            families[matrix.layers[0].input].append(matrix)

    def size(members: Iterable[Matrix]) -> int:
        return sum(matrix.data.size for matrix in members)

    def density(members: Sequence[Matrix]) -> float:
        return sum(cost.get(matrix, 0.0) for matrix in members) / size(members)

    rest = [matrix for members in families.values() for matrix in members]
    room = WIDE_WEIGHTS * size(matrices)
    for members in sorted(families.values(), key=density, reverse=True):
        if size(members) <= room and density(members) > 1.5 * density(rest):
            room -= size(members)
            reasons |= dict.fromkeys(members, "in 8 bits: the outputs are sensitive to them")
    return reasons


def _decisions(reasons: Mapping[Matrix, str]) -> list[str]:
    by_reason = defaultdict(list)
    for matrix, reason in reasons.items():
        by_reason[reason].append(matrix.name)
    return [
        f"Kept the weights of {first_few(names, 3)} {reason}."
        for reason, names in by_reason.items()
    ]


def _stateless(program: Program) -> Flow:
    """It takes the state as inputs, and gives only the outputs that a user sees."""
    return Flow(replace(opened(program), output_ids=program.output_ids))


def _loss(
    original: Program, result: Program, samples: Sequence[Sample], first: Sample | None
) -> float | None:
    """The largest relative L2 error of any float output, if there is one.

    `first` is the original's outputs for the first sample, if they are known.
    """
    before, after, errors = _stateless(original), _stateless(result), list[float]()
    if not any(map(before.is_float, original.output_ids)):
        return None
    for exact, own in zip(in_a_row(original, samples), in_a_row(result, samples), strict=True):
        known = None if errors else first
        expected = known or [output.numpy() for output in run(before, exact, lambda index, x: x)]
        errors += rounding_error(after, [own], [expected], ())
    return min(max(errors), 1e30)  # JSON has no infinity.
