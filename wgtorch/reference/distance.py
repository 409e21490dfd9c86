"""How far a result is from its reference, and the ranges of the float types. Needs no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from wgtorch.reference.flow import Array

UNIT = 2.0**-24
"""float32's unit roundoff."""
SINGLE_NORMAL = 2.0**-126
HALF_UNIT = 2.0**-11
HALF_NORMAL = 2.0**-14
HALF_MAX = 65504.0
HEADROOM = 8.0
"""How many times larger or smaller than the samples an unseen input may make a tensor."""
SINGLE_OUTPUTS = 1e-3
HALF_OUTPUTS = 2e-2
"""The relative L2 error that the outputs may accumulate, in float32 and with any float16."""
_MASKED = 1e4
"""Elements this large are left out of a tensor's typical size: a mask would swamp it."""


@dataclass(frozen=True)
class Distance:
    """The largest absolute difference, and the L2 norm of all over the reference's.

    Both are infinite if a NaN or an infinity on one side is not matched on the other.
    """

    largest: float
    relative: float


def magnitudes(array: Array) -> Array:
    """Absolute values as a new float32 array, with zero for what is not finite."""
    size: Array = np.abs(array, dtype=np.float32, out=np.empty(array.shape, np.float32))
    if not math.isfinite(size.max(initial=0)):
        size[~np.isfinite(size)] = 0
    return size


def typical_size(size: Array) -> float:
    ordinary = size if size.max(initial=0) < _MASKED else size[size < _MASKED]
    return float(ordinary.mean()) if ordinary.size else 0.0


def gaps(actual: Array, expected: Array) -> Array:
    """Each element's absolute difference: zero where the same non-finite value is in both."""
    if expected.dtype.kind != "f":
        return np.asarray(np.abs(actual.astype(np.float64) - expected))
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.abs(np.subtract(actual, expected, dtype=np.float32)))
    if not math.isfinite(gap.max(initial=0)):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        gap = np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def distance(actual: Array, expected: Array, gap: Array | None = None) -> Distance:
    gap = gaps(actual, expected) if gap is None else gap
    largest = float(gap.max(initial=0))
    if largest == 0 or largest == math.inf:
        return Distance(largest, largest)
    # Against a reference of all zeros, the error is measured against itself.
    return Distance(largest, norm(gap) / (norm(magnitudes(expected)) or norm(gap)))


def norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
