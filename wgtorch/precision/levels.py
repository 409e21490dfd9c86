"""Rounds one matrix to packed levels, with a scale for each group."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.quantized import GROUP
from wgtorch.reference.distance import HALF_MAX, HALF_NORMAL, SINGLE_NORMAL
from wgtorch.reference.evaluation import to_torch
from wgtorch.reference.flow import Array

NEAREST = 0.5
"""The spread that is assumed of weights which were rounded elsewhere, in levels."""
_REACHES = {4: (1.0, 0.875, 0.925, 0.9625, 1.0375, 1.075, 1.125), 8: (1.0, 0.992)}
"""Where a group's largest weight may fall, as a share of the lowest level. Past 1 it is clipped."""
_CACHED = 2**18
"""The weights that each thread rounds at once, which stay in its processor's cache."""
_COMPENSATED = 2**24
_BLOCK = 64
_DAMPING = 0.01


@dataclass(frozen=True, eq=False)
class Packed:
    """`spread` is the RMS change of the weights, in levels, in the column that changed most."""

    words: Array
    scales: Array
    bits: int
    spread: float = 0.0


@dataclass(frozen=True, eq=False)
class Inputs:
    """The second moments H of a layer's inputs, as rounding needs them.

    `power` is H's diagonal, and `order` sorts it. With H in that order, `feedback` is the unit
    triangle of its LDL factors.
    """

    power: torch.Tensor
    order: torch.Tensor
    feedback: torch.Tensor

    @staticmethod
    def of(batches: Iterable[torch.Tensor], width: int) -> Inputs | None:
        """None if they are all zero, and so show nothing. Rows that are not finite are left out."""
        moments, count = torch.zeros(width, width), 0
        batches = [batch.reshape(-1, width) for batch in batches if batch.numel()]
        peak = max((float(b.nan_to_num(0, 0, 0).abs().max()) for b in batches), default=0.0)
        if not peak:
            return None
        for batch in batches:
            rows = batch[batch.isfinite().all(1)] / peak
            moments.addmm_(rows.T, rows)
            count += len(rows)
        # Few samples show differences and correlations that are not there, so they count in part.
        floor = (_DAMPING + 8 / max(count, 1)) * moments.diagonal().mean() + SINGLE_NORMAL
        power = moments.diagonal() + floor
        moments *= min(count / (count + width / 2), 1 - _DAMPING)
        moments.diagonal().copy_(power)
        order = power.argsort(stable=True)
        moments = moments[order[:, None], order]
        factor = torch.linalg.cholesky(moments)
        return Inputs(power / power.mean(), order, factor.div_(factor.diagonal().clone()))


def grouped(rows: torch.Tensor) -> torch.Tensor:
    """The last axis in groups, with zeros to fill the last."""
    if spare := -rows.shape[-1] % GROUP:
        rows = torch.nn.functional.pad(rows, (0, spare))
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // GROUP, GROUP)


def peaks(matrix: Array) -> torch.Tensor:
    """The largest magnitude in each group."""
    groups = (grouped(to_torch(matrix[run])) for run in _runs(matrix))
    return torch.cat([torch.maximum(each.amax(-1), -each.amin(-1)) for each in groups])


def blank(shape: tuple[int, ...], bits: int, scales: str = "float16") -> Packed:
    rows, groups = shape[0], ceil_div(shape[1], GROUP)
    words = np.zeros((rows, groups * GROUP * bits // 32), np.int32)
    return Packed(words, np.zeros((rows, groups), scales), bits)


def pack(matrix: Array, bits: int, inputs: Inputs | None = None) -> Packed:
    """Each weight at its nearest level, or with `inputs` where the outputs change least."""
    half = 2 ** (bits - 1)
    fits = _fit_float16(peaks(matrix) / half)
    packed = blank(matrix.shape, bits, "float16" if fits else "float32")
    width, squares = matrix.shape[1], torch.zeros(matrix.shape[1])
    power = grouped(inputs.power) if inputs else None
    for run in _runs(matrix, _COMPENSATED if inputs else None):
        rows = to_torch(matrix[run])
        scales = torch.cat([_scales(grouped(rows[at]), bits, power, fits) for at in _runs(rows)])
        exact = grouped(rows) / scales[..., None]
        if inputs:
            each = scales.repeat_interleave(GROUP, 1)[:, :width]
            levels = grouped(_compensated(rows, each, half, inputs))
        else:
            levels = _nearest(exact, half)
        squares += exact.sub_(levels).square_().flatten(1).sum(0)[:width]
        packed.words[run] = words_of(levels.flatten(1), bits)
        packed.scales[run] = scales.to(torch.float16 if fits else torch.float32).numpy()
    packed.words.flags.writeable = packed.scales.flags.writeable = False
    return Packed(packed.words, packed.scales, bits, float(squares.max() / len(matrix)) ** 0.5)


def words_of(levels: torch.Tensor, bits: int) -> Array:
    """From rows of signed levels that fill whole words."""
    stored = levels.to(torch.int8).contiguous().view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4:
        pairs = stored.view(torch.int16)
        stored = (pairs | pairs >> 4).to(torch.uint8)
    return np.asarray(stored).view("<i4")


def _fit_float16(steps: torch.Tensor) -> bool:
    """Whether scales of about these sizes can be float16, which raises small ones to 6.1e-5.

    That may add a quarter to a row's error, and take three bits from a group within a row.
    """
    raised = torch.where(steps > 0, steps.clamp(min=HALF_NORMAL), 0)
    rows = raised.norm(dim=1) <= 1.25 * steps.norm(dim=1)
    return bool(2 * steps.max() < HALF_MAX and rows.all() and (raised <= 8 * steps).all())


def _runs(matrix: Array | torch.Tensor, elements: int | None = None) -> list[slice]:
    rows = max((elements or _CACHED * torch.get_num_threads()) // matrix.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


def _nearest(exact: torch.Tensor, half: int) -> torch.Tensor:
    return exact.round().clamp_(-half, half - 1)


def _scales(
    groups: torch.Tensor, bits: int, power: torch.Tensor | None, narrow: bool
) -> torch.Tensor:
    """The scale of least squared error, of a few tried. Its sign gives the peak the extra level."""
    half = 2 ** (bits - 1)
    # With groups side by side, a sum over each is a sum of whole vectors.
    unit = groups.mT.clone(memory_format=torch.contiguous_format)
    low, high = unit.amin(1), unit.amax(1)
    peak = torch.where(high > -low, high, low)
    unit /= torch.where(peak == 0, 1, -peak)[:, None]
    weighted = unit if power is None else unit * power.T
    levels, products = torch.empty_like(unit), torch.empty_like(unit)
    along, norms = unit.new_empty(2, len(_REACHES[bits]), *peak.shape)
    for n, reach in enumerate(_REACHES[bits]):
        torch.mul(unit, reach * half, out=levels).round_().clamp_(-half, half - 1)
        torch.sum(torch.mul(levels, weighted, out=products), 1, out=along[n])
        levels.square_()
        torch.sum(levels if power is None else levels.mul_(power.T), 1, out=norms[n])
    # The best step for some levels leaves, of the group's own square, all but step * along.
    steps = along / norms.clamp_(min=SINGLE_NORMAL)
    best = along.mul_(steps).max(0, keepdim=True).indices
    scales: torch.Tensor = steps.gather(0, best)[0] * -peak
    # A GPU may read a subnormal number as zero.
    scales = scales.abs().clamp(min=HALF_NORMAL if narrow else SINGLE_NORMAL).copysign(scales)
    return scales.half().float() if narrow else scales


def _compensated(
    rows: torch.Tensor, scales: torch.Tensor, half: int, inputs: Inputs
) -> torch.Tensor:
    """Rounds a column at a time, most active first. Each makes up for the errors before it."""
    weights, scales = rows.T[inputs.order], scales.T[inputs.order]
    levels, errors = torch.empty_like(weights), torch.empty_like(weights)
    for end in range(len(weights), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        aims = torch.addmm(weights[start:end], inputs.feedback[end:, start:end].T, errors[end:])
        for k in reversed(range(start, end)):
            aim = torch.addmv(
                aims[k - start], errors[k + 1 : end].T, inputs.feedback[k + 1 : end, k]
            )
            levels[k] = _nearest(aim.div_(scales[k]), half)
            torch.addcmul(weights[k], levels[k], scales[k], value=-1, out=errors[k])
    return levels[inputs.order.argsort()].T
