"""How large and how small each float tensor gets, and whether float16 can hold it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from wgtorch.errors import WgtorchError
from wgtorch.ops.core.calibration import Calibration
from wgtorch.ops.core.registry import find
from wgtorch.ops.core.sizes import describe, varies
from wgtorch.precision.simulation import Sample, run
from wgtorch.precision.sized import stretched
from wgtorch.program.model import Call, Program, Scalar
from wgtorch.reference.distance import HALF_MAX, HALF_NORMAL, HEADROOM
from wgtorch.reference.flow import Flow
from wgtorch.reference.traits import aten_name, traits

_ARITHMETIC = {"add", "sub", "rsub", "mul"}
_GUARDS = {"add", "clamp", "hardtanh", "maximum", "fmax", "where", "masked_fill", "threshold"}
_GUARD_CARRIERS = _ARITHMETIC | {"sqrt", "rsqrt", "reciprocal", "pow"}
_MOST_SLACK = 64
_STAND_INS = 1e9
"""A weight this large stands for infinity, as in an attention mask."""


@dataclass(frozen=True)
class Range:
    """`peak` is the largest finite magnitude, and `level` the lowest RMS other than zero.

    A tensor that is `fixed` is the same for every input, so it needs no headroom. `mask` is the
    largest stand-in for infinity that can reach it, whether or not the samples let one through.
    """

    peak: float = 0.0
    level: float = math.inf
    fixed: bool = False
    mask: float = 0.0
    counts: bool = False
    """Whether it holds whole numbers that float16 would skip."""
    squared: bool = False
    """Whether it grows as the square of the activations or faster, as a variance does."""
    caution: str | None = None
    """What it may hold that the samples do not show, for a program that can keep it in float32."""

    @property
    def headroom(self) -> float:
        return 1.0 if self.fixed else HEADROOM**2 if self.squared else HEADROOM

    def spare_above(self, exponent: int = 0) -> float:
        """How many more doublings it can take, once multiplied by 2**exponent."""
        if not self.peak:
            return math.inf
        return math.log2(HALF_MAX / self.headroom / self.peak) - exponent

    def spare_below(self, exponent: int = 0) -> float:
        return math.log2(self.level / self.headroom / HALF_NORMAL) + exponent

    def spare(self, exponent: int = 0) -> float:
        return min(self.spare_above(exponent), self.spare_below(exponent))

    def scaled(self, exponent: int) -> Range:
        return replace(self, peak=self.peak * 2.0**exponent, level=self.level * 2.0**exponent)

    def trouble(self) -> str | None:
        """Why float16 is no place for this tensor, if so."""
        if self.spare_above() < 0:
            room = "past" if self.peak > HALF_MAX else f"within {self.headroom:g} times of"
            return f"it reaches {self.peak:.3g}, {room} float16's limit of 65504"
        if self.mask:
            return f"a mask can put values of {self.mask:.3g} in it"
        if self.spare_below() < 0:
            return f"its values, of about {self.level:.3g}, would vanish in float16"
        if self.counts:
            return f"it holds whole numbers up to {self.peak:.0f}, and float16 skips some past 2048"
        return None


def measure(
    flow: Flow, samples: Sequence[Sample], state: Collection[int] = ()
) -> tuple[dict[int, Range], list[Sample]]:
    """The range of each float tensor over the samples, and each sample's outputs.

    Where sizes vary, the ranges also cover a sample repeated out to the largest.
    """
    ranges: dict[int, Range] = {}
    fixed = flow.fixed - flow.sized

    def note(index: int, tensor: torch.Tensor) -> torch.Tensor:
        if index in ranges and index in fixed:
            return tensor
        known = ranges.get(index, Range(fixed=index in fixed))
        peak = _peak(finite := tensor)
        if not math.isfinite(peak):
            peak = _peak(finite := tensor.nan_to_num(0, 0, 0))
        level = _norm(finite, peak) / math.sqrt(tensor.numel())
        counts = 2048 < peak <= HALF_MAX and bool((finite == finite.round()).all())
        if counts and not flow.program.sizes:  # Otherwise the next size may give the next number.
            counts = not finite.half().float().equal(finite)
        ranges[index] = replace(
            known,
            peak=max(known.peak, peak),
            level=min(known.level, level or math.inf),
            counts=known.counts or counts,
        )
        return tensor

    outputs: list[Sample] = [[out.numpy() for out in run(flow, s, note)] for s in samples]
    for sample in stretched(flow, samples):
        try:
            run(flow, sample, note)
        except WgtorchError as error:
            raise WgtorchError(
                f"a sample repeated out to {describe(flow.sizes_of(sample))} does not run: "
                f"{error}\nGive a calibration sample of that size."
            ) from error
    _trace_masks(flow, ranges)
    _trace_squares(flow, ranges)
    _trace_epsilons(flow, ranges)
    _trace_blanks(flow, ranges, state)
    return ranges, outputs


def with_calibration(program: Program, ranges: Mapping[int, Range], slack: float) -> Program:
    """An fp16 program, with the ranges on each call that sums products and is all in float16."""

    def peak(indices: Sequence[int]) -> float:
        largest = max((ranges[index].peak for index in indices if index in ranges), default=0)
        return 2.0 ** math.ceil(math.log2(max(largest, HALF_NORMAL)))

    def calibration(call: Call) -> Calibration | None:
        reads, writes = program.reads(call), program.writes(call)
        if not (program.in_half((*reads, *writes)) and find(call.name).terms and slack >= 2):
            return None
        operands = [index for index in reads if program.tensor(index).data is None]
        return Calibration(peak(operands), peak(writes), float(int(min(slack, _MOST_SLACK))))

    chain = (replace(call, calibration=calibration(call)) for call in program.chain)
    return replace(program, chain=tuple(chain))


def _peak(tensor: torch.Tensor) -> float:
    low, high = tensor.aminmax()
    return max(abs(float(low)), abs(float(high)))


def _norm(tensor: torch.Tensor, peak: float) -> float:
    """A division takes a copy, but keeps extreme squares inside float32's range."""
    if peak and not 1e-9 < peak < 1e9:
        return peak * _norm(tensor / peak, 1.0)
    flat = tensor.reshape(-1)
    return math.sqrt(flat.dot(flat))


def _carries(call: Call) -> bool:
    """Whether an operand's huge values reach the result."""
    return traits(call).moves or aten_name(call) in _ARITHMETIC


def _trace_masks(flow: Flow, ranges: dict[int, Range]) -> None:
    """Samples with nothing masked do not show what `(1 - keep) * -1e9` can hold, so follow it."""
    program = flow.program

    def stand_in(index: int) -> float:
        entry = program.values[index]
        if isinstance(entry, Scalar) and not isinstance(entry.value, str):
            number = 0 if varies(entry.value) else abs(entry.value)
            return number if HALF_MAX < number < math.inf else 0.0
        known = ranges.get(index, Range())
        if not known.fixed or known.mask:
            return known.mask
        threshold = HALF_MAX if program.tensor(index).size == 1 else _STAND_INS
        return known.peak if known.peak > threshold else 0.0

    for call in program.chain:
        if _carries(call):
            bounds = aten_name(call).startswith(("slice", "select", "split", "embedding", "as_"))
            operands = (*program.reads(call), *(() if bounds else call.args[:-1]))
            if mask := max(map(stand_in, operands), default=0.0):
                for index in set(program.writes(call)) & ranges.keys():
                    ranges[index] = replace(ranges[index], mask=mask)


def _trace_epsilons(flow: Flow, ranges: dict[int, Range]) -> None:
    """In `x / (norm + 1e-12)` the epsilon matters only on a row of zeros, which samples lack."""
    program = flow.program

    def is_tiny(index: int) -> bool:
        entry = program.values[index]
        if isinstance(entry, Scalar):
            return isinstance(entry.value, float) and 0 < abs(entry.value) < HALF_NORMAL
        single = index in flow.fixed and index in ranges and program.tensor(index).size == 1
        return single and 0 < ranges[index].peak < HALF_NORMAL

    guarded: set[int] = set()
    for call in program.chain:
        name, varying = aten_name(call), set(program.reads(call)) - flow.fixed
        guards = name in _GUARDS and any(map(is_tiny, call.args[:-1]))
        carries = traits(call).view or name in _GUARD_CARRIERS
        if guards or (carries and varying and varying <= guarded):
            guarded.update(program.writes(call))
    for index in guarded & ranges.keys():
        ranges[index] = replace(ranges[index], caution="an epsilon in it would vanish in float16")


def _trace_blanks(flow: Flow, ranges: dict[int, Range], state: Collection[int]) -> None:
    """An input that is zero in every sample may be an additive mask with nothing masked."""
    program = flow.program
    blank = {index for index in flow.inputs if index in ranges and not ranges[index].peak}
    blank -= {*state}
    for call in program.chain:
        if _carries(call) and blank.intersection(program.reads(call)):
            blank.update(program.writes(call))
    caution = "it takes an input that is zero in every sample, as a mask may be"
    for index in blank & ranges.keys():
        ranges[index] = replace(ranges[index], caution=caution)


def _trace_squares(flow: Flow, ranges: dict[int, Range]) -> None:
    """An input that doubles the activations quadruples their squares, which so need more room."""
    program = flow.program
    for call in program.chain:
        name = aten_name(call)
        squares = name in ("pow", "var", "var_mean", "exp")
        squares |= name == "mul" and call.args[0] == call.args[1]
        carries = traits(call).view or name in ("mean", "sum", "add")
        inherits = any(ranges[i].squared for i in program.reads(call) if i in ranges)
        if squares or (carries and inherits):
            for index in set(program.writes(call)) & ranges.keys():
                ranges[index] = replace(ranges[index], squared=True)
