"""From a model's logits to probabilities, and the names of its classes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Scores = Literal["softmax", "sigmoid", "none"]


def name_of(labels: Sequence[str], index: int) -> str:
    return labels[index] if labels else f"class {index}"


def chances(logits: NDArray[Any], scores: str | None) -> NDArray[Any]:
    """Along the last axis. Where no function is recorded, probabilities are left as they are."""
    values = logits.astype(np.float64)
    if scores is None:
        lone = values.size == 1
        whole = values.max() <= 1 if lone else math.isclose(values.sum(), 1, abs_tol=1e-2)
        scores = "none" if whole and values.min() >= 0 else "sigmoid" if lone else "softmax"
    if scores == "none":
        return values
    if scores == "sigmoid":
        return np.exp(-np.logaddexp(-values, 0))
    return np.exp(values - np.logaddexp.reduce(values, -1, keepdims=True))
