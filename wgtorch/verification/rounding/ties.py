"""Indices are right if they pick the right values, whichever of several equal ones that is."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from wgtorch.ops.core.registry import find
from wgtorch.program.model import Call, Program
from wgtorch.reference.flow import Array


def settle_ties(
    program: Program,
    call: Call,
    index: int,
    tensors: Mapping[int, Array],
    actual: Array,
    expected: Array,
) -> Array:
    """`expected`, with `actual`'s indices wherever they pick an equal value, and each only once."""
    operator = find(call.name)
    if not operator.along or index != program.writes(call)[-1] or np.array_equal(actual, expected):
        return expected
    source, *options = operator.taken(program.arguments(call, tensors))
    axes = [axis % source.ndim for axis in operator.along(source, *options)] or [0]
    axis = min(axes)
    source = source.reshape(*source.shape[:axis], -1, *source.shape[max(axes) + 1 :])
    shape = list(source.shape)
    shape[axis] = -1
    theirs, ours = actual.reshape(shape).astype(np.int64), expected.reshape(shape)
    valid = (theirs >= 0) & (theirs < source.shape[axis])
    picked, right = (np.take_along_axis(source, i, axis) for i in (theirs * valid, ours))
    valid &= (picked == right) | ((picked != picked) & (right != right))
    if operator.traits.ranks:
        valid &= np.diff(np.sort(theirs, axis), axis=axis).all(axis, keepdims=True)
    return np.where(valid, theirs, ours).reshape(expected.shape)
