"""What fp16 conversion measured of a product, for kernels that give up some range or accuracy."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Calibration:
    """Of a call that sums products, and whose operands and result are all float16.

    The peaks are the largest magnitudes on any sample, rounded up to a power of two. They say
    which kernel is worth choosing, and an input beyond them must still never get a wrong answer.
    """

    operand_peak: float
    """Among the operands that are not weights."""
    result_peak: float
    slack: float
    """How many times larger the outputs' error may become than storing in float16 makes it."""
