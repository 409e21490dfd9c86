"""Rewrites from Program to Program that keep its function and suit any device.

Each pass takes a sound program and keeps every call's source. Only `optimise` restores the
memory plan, so a pass used alone is followed by `plan_memory`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from wgtorch.program.contents import State, renumbered, with_items
from wgtorch.program.inference import with_defaults
from wgtorch.program.memory import plan_memory
from wgtorch.program.model import Call, Entry, Program, Scalar, Source, Tensor
from wgtorch.program.table import Table
from wgtorch.program.validation import validate

_CONVOLUTION = "aten.convolution.default"
_BATCH_NORM = "aten._native_batch_norm_legit_no_training.default"
_CLAMPS = ("aten.relu.default", "aten.hardtanh.default", "aten.clamp.default")

Fusion = Callable[[Program, Table, Call, Call], tuple[str, Sequence[int]] | None]
"""Given a producer and its only reader, the operator and arguments that do the work of both."""


def remove_dead_code(program: Program) -> Program:
    """Drop the calls that no output or state depends on, and the values that nothing mentions."""
    needed, chain = {*program.kept_ids}, []
    for call in reversed(program.chain):
        if needed.intersection(program.writes(call)):
            needed.update(program.reads(call))
            chain.append(call)
    named = {*program.given_ids, *program.kept_ids, *(i for call in chain for i in call.args)}
    kept = {each for index in named for each in with_items(program.values, index)}
    moved = {old: new for new, old in enumerate(sorted(kept))}
    values = [renumbered(program.values[index], moved) for index in moved]
    calls = [replace(call, args=tuple(moved[i] for i in call.args)) for call in reversed(chain)]
    return _rewritten(program, calls, values, moved)


def merge_duplicates(program: Program) -> Program:
    """Store equal constants once, and make each repeated call once."""
    table, moved = Table(), {}
    for index in program.given_ids:
        moved[index] = len(table.entries)
        table.entries.append(program.values[index])

    def place(index: int) -> int:
        for each in with_items(program.values, index):
            if each not in moved:
                moved[each] = table.add(renumbered(program.values[each], moved))
        return moved[index]

    chain: list[Call] = []
    seen: dict[object, tuple[int, tuple[int, ...]]] = {}
    for call in program.chain:
        arguments, written = tuple(map(place, call.args[:-1])), program.writes(call)
        key = (call.name, arguments, tuple(program.tensor(index).dtype for index in written))
        if key in seen:
            position, results = seen[key]
            moved.update(zip(written, results, strict=True))
            first = chain[position]
            chain[position] = replace(first, source=_merged(first.source, call.source))
        else:
            seen[key] = (len(chain), tuple(map(place, written)))
            chain.append(replace(call, args=(*arguments, place(call.args[-1]))))
    for index in program.kept_ids:
        place(index)
    return _rewritten(program, chain, table.entries, moved)


def fold_batch_norm(program: Program) -> Program:
    """Fold each batch norm into the convolution or linear layer that feeds only it."""
    return _fuse(program, (_BATCH_NORM,), _with_batch_norm)


def fuse_clamp(program: Program) -> Program:
    """Turn a 2-D convolution and the ReLU or clamp after it into one call."""
    return _fuse(program, _CLAMPS, _with_clamp)


# A dead or repeated reader would block a fusion, and fusions leave dead and repeated constants.
PASSES: tuple[Callable[[Program], Program], ...] = (
    remove_dead_code,
    merge_duplicates,
    fold_batch_norm,
    fuse_clamp,
    merge_duplicates,
    plan_memory,
)


def optimise(program: Program) -> Program:
    validate(program)
    for rewrite in PASSES:
        program = rewrite(program)
    validate(program)
    return program


def _fuse(program: Program, readers: Sequence[str], fusion: Fusion) -> Program:
    uses = Counter(index for call in program.chain for index in program.reads(call))
    uses.update(program.kept_ids)
    table, producers = Table(program.values), dict[int, int]()
    # This view grows with the table: a producer may use what an earlier fusion added.
    current = replace(program, values=cast(Any, table.entries))
    chain: list[Call] = []
    for call in program.chain:
        position = len(chain)
        if call.name in readers and uses[call.args[0]] == 1 and call.args[0] in producers:
            producer = chain[producers[call.args[0]]]
            result, *others = program.writes(call)
            if not any(uses[i] for i in others) and (new := fusion(current, table, producer, call)):
                position = producers[call.args[0]]
                source = _merged(producer.source, call.source)
                chain[position] = Call(new[0], (*new[1], result), source)
                producers[result] = position
                continue
        producers[call.args[-1]] = position
        chain.append(call)
    return replace(program, chain=tuple(chain), values=tuple(table.entries))


def _with_batch_norm(
    program: Program, table: Table, layer: Call, norm: Call
) -> tuple[str, Sequence[int]] | None:
    shape = program.tensor(norm.args[0]).shape
    arguments = _arguments(program, layer)
    if layer.name == _CONVOLUTION:
        weight_at, bias_at = 1, 2
    elif layer.name == "aten.linear.default" and len(shape) == 2:
        weight_at, bias_at = 1, 2  # At any other rank the norm's channels are not the features.
    elif layer.name == "aten.addmm.default" and arguments[3] == arguments[4] == 1:
        weight_at, bias_at = 2, 0
    else:
        return None
    _, *statistics, _, epsilon = _arguments(program, norm)
    tensors = [arguments[weight_at], arguments[bias_at], *statistics]
    if 0 in shape or any(tensor is not None and tensor.data is None for tensor in tensors):
        return None
    weight, bias, gain, shift, mean, variance = (
        np.asarray(absent if tensor is None else tensor.data, np.float64)
        for tensor, absent in zip(tensors, (1, 0, 1, 0, 0, 1), strict=True)
    )
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + epsilon)
        if layer.name == "aten.addmm.default":
            scaled = weight * scale
        elif layer.name == _CONVOLUTION and arguments[6]:
            groups = arguments[8]  # Transposed weights are [inputs, outputs / groups, ...].
            grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
            scaled = grouped * scale.reshape(groups, 1, -1, 1)
        else:
            scaled = weight.reshape(len(scale), -1) * scale[:, None]
        # Scaling can leave float16's range, so that narrowing is left to the fp16 conversion.
        dtype = np.promote_types(arguments[weight_at].dtype, np.float32)
        new_weight = scaled.reshape(weight.shape).astype(dtype)
        new_bias = ((bias - mean) * scale + shift).astype(dtype)
    if not (np.isfinite(new_weight).all() and np.isfinite(new_bias).all()):
        return None
    indices = [*layer.args[:-1]]
    indices += [-1] * (3 - len(indices))  # A linear layer may leave its bias off.
    indices[weight_at] = table.add(Tensor.constant(new_weight))
    indices[bias_at] = table.add(Tensor.constant(new_bias))
    return layer.name, indices


def _with_clamp(
    program: Program, table: Table, layer: Call, clamp: Call
) -> tuple[str, Sequence[int]] | None:
    if layer.name != _CONVOLUTION or len(layer.args) != 10 or _arguments(program, layer)[6]:
        return None
    low, high = _arguments(program, clamp)[1:] or (0, None)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    numbers = isinstance(low, int | float) and isinstance(high, int | float)
    if len(program.tensor(clamp.args[0]).shape) != 4 or not (numbers and low <= high):
        return None
    bounds = [table.add(Scalar(float(bound))) for bound in (low, high)]
    return "et_vk.conv_with_clamp.default", [*layer.args[:-1], *bounds]


def _arguments(program: Program, call: Call) -> list[Any]:
    """Every argument, defaults included, with tensors as their entries."""
    given = program.arguments(call, {index: program.values[index] for index in program.reads(call)})
    return with_defaults(call.name, given)


def _merged(first: Source | None, second: Source | None) -> Source | None:
    if first is None or second is None:
        return first or second
    later = dict.fromkeys(second.nodes)
    nodes = (*(node for node in first.nodes if node not in later), *later)
    return Source(first.module or second.module, nodes, first.line or second.line)


def _rewritten(
    program: Program, chain: Sequence[Call], values: Sequence[Entry], moved: Mapping[int, int]
) -> Program:
    return replace(
        program,
        chain=tuple(chain),
        values=tuple(values),
        input_ids=tuple(moved[index] for index in program.input_ids),
        output_ids=tuple(moved[index] for index in program.output_ids),
        state=tuple(
            State(s.name, moved[s.read], moved[s.write], moved[s.initial]) for s in program.state
        ),
        held_ids=tuple(moved[index] for index in program.held_ids),
    )
