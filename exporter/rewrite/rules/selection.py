"""Operators that choose, count or gather elements."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wgtorch.exporter.rewrite.rules.table import rule

_SUM, _MEAN, _MAX = range(3)


@rule("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Padding goes to a spare bag. With unsound offsets all goes past that, and faults."""
    count, rows = offsets.shape[0] - include_last_offset, F.embedding(indices, weight)
    bags = torch.searchsorted(offsets.long(), torch.arange(indices.shape[0]), right=True) - 1
    bags = torch.where(indices == padding_idx, count, bags)
    ends = torch.cat([offsets.long(), torch.full((1,), indices.shape[0])])[1:]
    sound = (offsets[0] == 0) & (offsets <= ends).all()
    if include_last_offset and (mode == _MEAN or (mode == _SUM and padding_idx >= 0)):
        sound = sound & (offsets[-1] == ends[-1])  # Here torch counts what follows the last bag.
    bags = torch.where(sound, bags, count + 1)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    totals = weight.new_zeros((count + 1, weight.shape[1]))
    if mode == _MAX:
        totals = _index_reduce(totals, 0, bags, rows, "amax", include_self=False)
    else:
        totals = totals.index_put((bags,), rows, accumulate=True)
    if mode == _MEAN:
        sizes = bags.new_zeros(count + 1).index_put((bags,), torch.ones_like(bags), accumulate=True)
        totals = totals / sizes.clamp(min=1)[:, None]
    return totals[:-1], None, None, None


@rule("aten.embedding_renorm.default")
def _embedding_renorm(weight: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    norms = torch.linalg.vector_norm(weight, order, 1, keepdim=True)
    used = torch.zeros_like(norms).index_put((indices.flatten(),), norms.new_ones(()))
    return torch.where((used > 0) & (norms > most), weight * (most / (norms + 1e-7)), weight)


@rule("aten.index_reduce.default")
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    spread = index.long().reshape(shape).expand(source.shape)
    return x.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


@rule("aten.put.default")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@rule("aten.searchsorted.Scalar")
def _search_for_number(sequence: Tensor, number: float, **options: Any) -> Tensor:
    dtype = torch.result_type(sequence, number)
    return torch.searchsorted(sequence, torch.full((), number, dtype=dtype), **options)


@rule("aten.mode.default")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """Of equally common values the smallest, at its last place."""
    if x.dim() == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    values, places = x.movedim(dim, -1).sort(stable=True)
    ends = torch.searchsorted(values, values, right=True)
    last = ends.gather(-1, (ends - torch.searchsorted(values, values)).argmax(-1, True)) - 1
    results = (each.gather(-1, last).movedim(-1, dim) for each in (values, places))
    return [each if keepdim else each.squeeze(dim) for each in results]


@rule("aten.nonzero_static.default")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if x.dim() == 0 or x.numel() == 0:
        return torch.full((size, x.dim()), fill_value)
    rest = places = torch.searchsorted((x != 0).flatten().cumsum(0), torch.arange(size) + 1)
    coordinates: list[Tensor] = []
    for length in reversed(x.shape):
        coordinates, rest = [rest % length, *coordinates], rest // length
    return torch.stack(coordinates, 1).masked_fill(places[:, None] == x.numel(), fill_value)


@rule("aten.repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    """Repeats that torch would reject are made to fault."""
    if output_size is None:
        return NotImplemented
    count, ends = repeats.shape[0], repeats.cumsum(0)
    places = torch.searchsorted(ends, torch.arange(output_size), right=True)
    sound = (ends[-1] == output_size) & (repeats.min() >= 0)
    return torch.arange(count, dtype=repeats.dtype)[torch.where(sound, places, count)]
