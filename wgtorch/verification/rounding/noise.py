"""Seeded stand-ins for rounding, to see how much it could change a result."""

from __future__ import annotations

import numpy as np

from wgtorch.reference.distance import HALF_NORMAL, HALF_UNIT, UNIT, magnitudes
from wgtorch.reference.flow import Array
from wgtorch.verification.tolerance import Rule

_SHARE = 0.25
"""A rule is a bound with room to spare, and this much of it is still more than rounding does."""


class Noise:
    """Trials 2n and 2n + 1 move every element in opposite directions, to cross any threshold."""

    def __init__(self, trial: int) -> None:
        self._generator = np.random.default_rng(trial // 2)
        self._sign = -1 if trial % 2 else 1

    def shake(self, array: Array, reach: Array | float) -> Array:
        """Move each finite float by up to `reach`."""
        if array.dtype.kind != "f":
            return array
        step = self._generator.random(array.shape, np.float32) * 2 - 1
        limit = np.finfo(np.float32).max
        with np.errstate(over="ignore"):
            moved = np.clip(array + step * (reach * self._sign), -limit, limit)
        return np.where(np.isfinite(array), moved, array).astype(np.float32, copy=False)

    def operand(self, array: Array, rule: Rule) -> Array:
        # Small whole numbers are exact, and must stay so: pow(-3, 2) has no neighbours.
        size = magnitudes(array)
        return self.shake(array, size * ((size > 2048) | (size % 1 > 0)) * (_SHARE * rule.relative))

    def result(self, array: Array, rule: Rule) -> Array:
        return self.shake(array, _SHARE * rule.allowance(array))

    def half(self, array: Array, roundings: float = 1) -> Array:
        size = magnitudes(array)
        reach = roundings * HALF_UNIT
        return self.shake(array, np.maximum(size, HALF_NORMAL) * (size > 0) * reach)

    def ties(self, array: Array) -> Array:
        return self.shake(array, magnitudes(array) * (16 * UNIT) + 1e-30)
