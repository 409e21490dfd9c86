"""What signal processing needs besides the transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wgtorch.exporter.rewrite.rules.table import rule

_OVERLAPS = 32


def overlap_add(
    torchs: Callable[..., Any], frames: Tensor, shape: Sequence[int], dim: int, size: int, step: int
) -> Any:
    """`unfold_backward`, which ends `istft`, as a sum of shifted copies. torch's rule scatters."""
    fixed = isinstance(size, int) and isinstance(step, int)
    if not (fixed and len(shape) and 0 < size <= _OVERLAPS * step):
        return torchs(frames, shape, dim, size, step)
    dim, overlaps = dim % len(shape), -(-size // step)
    hops = F.pad(frames.movedim(dim, -2), (0, overlaps * step - size)).split(step, -1)  # type: ignore[no-untyped-call]
    # One more hop of zeros covers whatever follows the last frame.
    first, *others = (F.pad(hop, (0, 0, n, overlaps - n)) for n, hop in enumerate(hops))
    return sum(others, first).flatten(-2).narrow(-1, 0, shape[dim]).movedim(-1, dim)


@rule("aten._neg_view.default")
def _negated(x: Tensor) -> Tensor:
    """The imaginary part of a conjugate comes this way."""
    return -x


@rule("aten.angle.default")
def _angle(x: Tensor) -> Tensor:
    phase = (x < 0) * math.pi
    return torch.where(x.isnan(), x, phase) if x.is_floating_point() else phase
