"""Indices are right if they pick the right values, whichever of several equal ones that is."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from wgtorch.program.model import Call, Program
from wgtorch.reference.families import SELECTIONS, stem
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
    name, written = stem(call), program.writes(call)
    indices = name.startswith("arg") or (len(written) == 2 and index == written[1])
    if name not in SELECTIONS or not indices or np.array_equal(actual, expected):
        return expected
    source, *options = program.arguments(call, tensors)
    if "max_pool" in name:
        planes = source.shape[: -3 if "3d" in call.name else -2]
        source, axis = source.reshape(*planes, -1), -1
    elif (along := _axis(name, call, options)) is not None and source.ndim:
        axis = along
    else:
        source, axis = source.reshape(-1), 0
    shape = list(source.shape)
    shape[axis] = -1
    theirs, ours = actual.reshape(shape).astype(np.int64), expected.reshape(shape)
    valid = (theirs >= 0) & (theirs < source.shape[axis])
    picked, right = (np.take_along_axis(source, i, axis) for i in (theirs * valid, ours))
    valid &= (picked == right) | ((picked != picked) & (right != right))
    if name in ("sort", "topk"):
        valid &= np.diff(np.sort(theirs, axis), axis=axis).all(axis, keepdims=True)
    return np.where(valid, theirs, ours).reshape(expected.shape)


def _axis(name: str, call: Call, options: list[object]) -> int | None:
    skipped = name in ("topk", "kthvalue") or call.name.endswith(".stable")
    axis = options[skipped] if len(options) > skipped else None
    if isinstance(axis, int):
        return axis
    return None if name.startswith("arg") else -1
