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
STANDOUT = 8.0
"""How many times a tensor's relative L2 limit one of its elements may be off by."""
_LARGE = 1e4
"""Elements this large never count towards the typical size that a single call is judged by."""
_SMALLEST_MASK = 512.0
_MASK_SPREAD = 8.0
_MASK_LEAD = 32.0
_SMALLEST_BESIDE_A_MASK = 1e-3


@dataclass(frozen=True)
class Distance:
    """The largest absolute difference, and the L2 norm of all over the reference's.

    Masked elements and ordinary ones each have their own norm, and the worse of the two counts.
    Both figures are infinite if a NaN or an infinity on one side is not matched on the other.
    """

    largest: float
    relative: float


def magnitudes(array: Array) -> Array:
    """Absolute values as a new float32 array, with zero for what is not finite."""
    size: Array = np.abs(array, dtype=np.float32, out=np.empty(array.shape, np.float32))
    if not math.isfinite(size.max(initial=0)):
        size[~np.isfinite(size)] = 0
    return size


def mask_floor(size: Array) -> float:
    """The magnitude from which elements are masks, such as -1e9 among logits, or else infinity.

    Masks are large, nearly equal, and far above everything else. Values that are merely large
    have no such gap below them, and their rounding errors do reach the small ones among them.
    """
    floor, peak = math.inf, float(size.max(initial=0))
    while peak >= _SMALLEST_MASK:
        lowest = peak / _MASK_SPREAD
        rest = float(size.max(initial=0, where=size < lowest))
        if not _SMALLEST_BESIDE_A_MASK <= rest <= peak / _MASK_LEAD:
            break
        floor, peak = lowest, rest
    return floor


def typical_size(size: Array) -> float:
    ordinary = _below(size, min(mask_floor(size), _LARGE))
    return float(ordinary.mean()) if ordinary.size else 0.0


def ordinary_rms(size: Array) -> float:
    """The root mean square of the magnitudes that are not masks."""
    ordinary = _below(size, mask_floor(size))
    return norm(ordinary) / math.sqrt(max(ordinary.size, 1))


def _below(size: Array, limit: float) -> Array:
    return size if size.max(initial=0) < limit else size[size < limit]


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
    size = magnitudes(expected)
    parts = [(gap, size)]
    if math.isfinite(floor := mask_floor(size)):
        parts = [(gap[part], size[part]) for part in (size < floor, size >= floor)]
    # Against a reference of all zeros, the error is measured against itself.
    return Distance(largest, max(norm(g) / (norm(s) or norm(g)) for g, s in parts))


def element_errors(actual: Array, expected: Array) -> Array:
    """Each element's difference over its magnitude plus the tensor's ordinary one.

    A norm dilutes one wrong element by the root of the tensor's size, and these do not.
    """
    gap, size = gaps(actual, expected), magnitudes(expected)
    return np.asarray(gap / np.add(size, ordinary_rms(size) or 1, dtype=np.float64))


def norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
