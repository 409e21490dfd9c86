"""A call's seed, and what `randn` takes for each of its draws."""

from __future__ import annotations

import secrets
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.messages import brief

_SEEDS = 2**53
"""JavaScript's numbers hold every one."""


def chosen_seed(seed: Any) -> int:
    seed = secrets.randbelow(_SEEDS) if seed is None else seed
    whole = isinstance(seed, Integral) and 0 <= int(seed) < _SEEDS
    require(whole, f"seed must be a whole number from 0 to 2**53 - 1, not {brief(seed)}")
    return int(seed)


def seed_of_draw(seed: int, draw: int) -> NDArray[np.int64]:
    return np.array([seed % 2**31, seed // 2**31, draw])
