"""How far rounding alone can put a result from its reference. Needs no torch.

docs/reference/verification.md gives the constants. They follow from float32's unit roundoff and
from what WGSL promises of its built-ins, never from what one driver happens to give.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

from wgtorch.errors import require
from wgtorch.ops import matrix_units, packed_tiles, winograd
from wgtorch.ops.core.registry import find
from wgtorch.program.model import Call, Program
from wgtorch.reference.distance import (
    HALF_NORMAL,
    HALF_UNIT,
    SINGLE_NORMAL,
    UNIT,
    magnitudes,
    typical_size,
)
from wgtorch.reference.flow import Array
from wgtorch.reference.traits import traits
from wgtorch.runtime.compiler.plan import Dispatch


@dataclass(frozen=True)
class Tolerance:
    """Changes to what `verify` allows.

    `factor` multiplies every derived limit. Giving `rtol` or `atol` replaces the derived limits
    of single calls and dispatches by `atol + rtol * |expected|`. `outputs` is the relative L2
    error that each output may accumulate.
    """

    factor: float = 1.0
    rtol: float | None = None
    atol: float | None = None
    outputs: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            valid = value is None or (isinstance(value, int | float) and 0 <= value < math.inf)
            require(valid, f"the tolerance's {field.name} must be 0 or more, not {value}")

    @property
    def is_derived(self) -> bool:
        return self.rtol is None and self.atol is None


@dataclass(frozen=True)
class Rule:
    """An element may be off by `relative * (|itself| + typical) + absolute`."""

    relative: float = 0.0
    absolute: float = 0.0
    of_peak: bool = False
    """Whether `typical` is the tensor's largest magnitude, and not its mean."""
    roundings: float = 0.0
    """For a kernel's own rule: how many roundings of its operands to float16 it amounts to."""

    def allowance(self, expected: Array) -> Array:
        size = magnitudes(expected)
        typical = size.max(initial=0) if self.of_peak else typical_size(size)
        # Scaling each term first keeps a mask of float32's minimum from overflowing.
        size *= self.relative
        size += self.relative * float(typical) + self.absolute
        return size


ROUNDED_OPERANDS = Rule(4 * HALF_UNIT, roundings=1)
"""For a product on matrix units, which may round both of its operands to float16.

Each rounding is 0.4 of `HALF_UNIT` in root mean square. They are independent, so a sum's error is
0.7 of it times the mean magnitude of such sums, and this is nearly six times that.
"""


SUMS_IN_HALF = Rule(
    4 * packed_tiles.ROUNDINGS * HALF_UNIT, 2 * HALF_NORMAL, roundings=packed_tiles.ROUNDINGS
)
"""For a product in packed f16: the rule above, for that many roundings.

A driver that flushes subnormal products loses about the least normal float16 in all.
"""


MIXED_TILES = Rule(8 * winograd.SPREAD * UNIT)
"""For Winograd's convolution, in which a result shares the rounding of its tile's largest pixel.

Over n channels that is about √n roundings. The kernel lets that pixel be at most `SPREAD` / √n
times those of the result's own window, and this is eight times their product.
"""


def kernel_rule(dispatch: Dispatch) -> Rule | None:
    """What a product's kernel adds to the rounding of float32 arithmetic."""
    if dispatch.family == winograd.FAMILY:
        return MIXED_TILES
    if dispatch.kernel.startswith(packed_tiles.PREFIX):
        return SUMS_IN_HALF
    return ROUNDED_OPERANDS if dispatch.kernel.startswith(matrix_units.PREFIX) else None


def combine(rules: Iterable[Rule]) -> Rule:
    """The rule for several steps in a row, whose errors are independent."""
    listed = list(rules)
    return Rule(
        math.hypot(*(rule.relative for rule in listed)),
        math.hypot(*(rule.absolute for rule in listed)),
        any(rule.of_peak for rule in listed),
    )


def rule_for(program: Program, call: Call) -> Rule:
    """What float32 arithmetic may do to a call's result, on inputs that do not amplify it."""
    kind = traits(call)
    if kind.exact:
        # A driver may round an integer either way when it casts, and flush what is subnormal.
        return Rule(2 * UNIT, SINGLE_NORMAL)
    relative = UNIT * (64 + 16 * math.sqrt(reduction_length(program, call)))
    if kind.trigonometric:
        return Rule(2.0**-11, 2.0**-11)
    absolute = SINGLE_NORMAL if kind.relative else 16 * UNIT
    return Rule(relative, absolute, kind.resamples)


def half_allowance(expected: Array) -> Array:
    """A store to float16 may round to either neighbour, and may flush what is subnormal."""
    return magnitudes(expected) * (2 * HALF_UNIT) + HALF_NORMAL


def reduction_length(program: Program, call: Call) -> int:
    """How many terms are added up for each element of a call's result."""
    tensors = {index: program.tensor(index) for index in program.reads(call)}
    sizes = [tensor.size for tensor in tensors.values()]
    if not sizes or 0 in sizes or not program.writes(call):
        return 1
    operator = find(call.name)
    if operator.terms:
        return max(1, operator.terms(*operator.taken(program.arguments(call, tensors))))
    return max(1, max(sizes) // max(program.tensor(program.writes(call)[0]).size, 1))
