"""Finds the tensors that an additive mask can reach, which float16 cannot be trusted to hold.

A mask of -65504 or -1e9 plus a score overflows on purpose. Stored in float32 it does not, so every
overflow that is left is a fault.
"""

from __future__ import annotations

import math

import numpy as np

from wgtorch.ops.core.registry import find
from wgtorch.program.model import Call, Entry, Program, Scalar, Tensor

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "maximum", "minimum"}
_TAKE_BOUNDS = ("slice", "select", "split", "narrow", "as_strided")
_HALF_MAX = float(np.finfo(np.float16).max)
_LOW = -(2.0**15)
"""Two masks this low, such as a causal one and one for padding, overflow together."""
_HIGH = 1e9


def masked(program: Program) -> set[int]:
    """The indices of those tensors."""
    found: set[int] = set()
    given = set(program.input_ids)
    """An input may hold a mask, but counts as one only where it is added before a softmax."""
    sums: set[int] = set()
    for call in program.chain:
        name, reads, writes = _name(call), program.reads(call), program.writes(call)
        if "softmax" in name:
            found |= sums.intersection(reads)
        moves = find(call.name).traits.moves and "embedding" not in name
        if not (moves or name in _ARITHMETIC):
            continue
        operands = reads if name.startswith(_TAKE_BOUNDS) else (*reads, *call.args[:-1])
        if any(i in found or _is_mask(program.values[i]) for i in set(operands)):
            found.update(writes)
        if given.intersection(reads):
            (given if moves else sums).update(writes)
    return found


def _name(call: Call) -> str:
    return call.name.partition(".")[2].partition(".")[0]


def _is_mask(entry: Entry) -> bool:
    """Infinities are not: float16 holds them, and their sums."""
    if isinstance(entry, Scalar) and type(entry.value) in (int, float):
        return _stands_in(float(entry.value))
    if not isinstance(entry, Tensor) or entry.data is None or not entry.size:
        return False
    if entry.size == 1:
        return _stands_in(float(entry.data.item()))
    if entry.dtype == "float16":  # numpy is slow at halves, and the lowest has the highest bits.
        return _stands_in(float(entry.data.view(np.uint16).max().view(np.float16)))
    return entry.data.dtype.kind == "f" and _stands_in(float(entry.data.min()))


def _stands_in(number: float) -> bool:
    return math.isfinite(number) and (number <= _LOW or number == _HALF_MAX or number >= _HIGH)
