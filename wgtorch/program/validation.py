"""Everything that makes a program sound, checked before any work is done on it."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.registry import OPERATORS, TensorType
from wgtorch.ops.core.size_text import check_symbol
from wgtorch.ops.core.sizes import symbols_of, varies
from wgtorch.program import limits
from wgtorch.program.contents import (
    Call,
    Contents,
    List,
    Null,
    Scalar,
    Tensor,
    TensorList,
    numbers_in,
)
from wgtorch.program.inference import check_type, infer, interchangeable
from wgtorch.program.limits import check_limit
from wgtorch.program.memory import byte_size, lifetimes
from wgtorch.program.messages import brief, describe_call, describe_value, first_few, located
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.sizing import Sizing
from wgtorch.program.structure import check_structure

_SOUND: weakref.WeakSet[Contents] = weakref.WeakSet()
_SIZE_AS_INPUT = "inputIds: a size comes from a shape, and cannot be an input itself"
_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


def validate(program: Contents) -> None:
    """Raise a `WgtorchError` that names the place, unless the program is sound.

    Programs are immutable, so each is checked once.
    """
    if not isinstance(program, Contents):
        hint = "wgtorch.load, wgtorch.export or a Builder makes one"
        raise WgtorchError(f"expected a Program, not {type(program).__name__}: {hint}")
    if program in _SOUND:
        return
    check_limit(len(program.chain), limits.CALLS, "the number of calls")
    check_limit(len(program.values), limits.VALUES, "the number of values")
    _check_values(program)
    _check_total_bytes(program)
    _check_interface(program)
    _check_state(program)
    _check_sizes(program)
    _check_arguments(program)
    _check_definitions(program)
    _check_operators(program)
    _check_pools(program)
    _check_constants(program)
    _check_annotations(program)
    _SOUND.add(program)


def vouch_for(program: Contents) -> None:
    """Take a program for sound, because the same bytes were validated by the same code."""
    _SOUND.add(program)


def check_nesting(document: Any) -> None:
    level = [document]
    for _ in range(limits.NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list | tuple)
        ]
    require(not level, f"the nesting is deeper than the limit of {limits.NESTING}")


def _check_indices(program: Contents, indices: Iterable[int]) -> None:
    for index in indices:
        if type(index) is not int or not 0 <= index < len(program.values):
            raise WgtorchError(f"index {brief(index)} is outside the {len(program.values)} values")


def _check_values(program: Contents) -> None:
    for index, entry in enumerate(program.values):
        if isinstance(entry, Scalar | Null):
            continue
        with located(f"values[{index}]"):
            if isinstance(entry, Tensor):
                check_type(entry.shape, entry.dtype)
                continue
            check_limit(len(entry.items), limits.LIST_ITEMS, "the number of items")
            if isinstance(entry, TensorList):
                _check_indices(program, entry.items)
                for item in entry.items:
                    if not isinstance(program.values[item], Tensor | Null):
                        raise WgtorchError(f"the item values[{item}] is not a tensor")


def _check_total_bytes(program: Contents) -> None:
    sizes = {f"pool {brief(pool)}": size for pool, size in program.pools.items()}
    for name, size in sizes.items():
        require(size >= 0, f"memoryPlan: {name} has a negative size")
    for index, entry in enumerate(program.values):
        if isinstance(entry, Tensor) and entry.pool is None:
            sizes[f"values[{index}]"] = byte_size(entry)
    largest = max(sizes, key=sizes.__getitem__, default="")
    what = f"the byte size of all tensors and pools (the largest is {largest})"
    check_limit(sum(sizes.values()), limits.TOTAL_BYTES, what)


def _check_interface(program: Contents) -> None:
    with located("inputIds"):
        _check_indices(program, program.input_ids)
        require(len({*program.input_ids}) == len(program.input_ids), "a value is listed twice")
        for index in program.input_ids:
            entry = program.values[index]
            variable = isinstance(entry, Tensor) and entry.data is None
            problem = f"values[{index}] must be a scalar, or a tensor that is not a constant"
            require(variable or isinstance(entry, Scalar), problem)
    with located("outputIds"):
        require(program.output_ids, "a program needs at least one output")
        _check_indices(program, program.output_ids)
        for index in program.output_ids:
            require(isinstance(program.values[index], Tensor), f"values[{index}] is not a tensor")
    require({*program.held_ids} <= {*program.input_ids}, "heldIds: each must be one of inputIds")
    _check_names("inputNames", program.input_names, len(program.input_ids))
    _check_names("outputNames", program.output_names, len(program.output_ids))


def _check_state(program: Contents) -> None:
    _check_names("state", [each.name for each in program.state], len(program.state))
    for each in program.state:
        with located(f"state '{each.name}'"):
            _check_indices(program, indices := (each.read, each.write, each.initial))
            tensors = all(isinstance(program.values[index], Tensor) for index in indices)
            require(tensors, "its three values must be tensors")
            read, write, initial = map(program.tensor, indices)
            require(read.data is None, f"values[{each.read}] cannot be a constant")
            require(not varies(*read.shape), "its shape cannot vary")
            require(
                (write.shape, write.dtype) == (read.shape, read.dtype),
                f"it is {read.dtype} {list(read.shape)}, "
                f"and cannot become {write.dtype} {list(write.shape)}",
            )
            lengths = zip(initial.shape[::-1], read.shape[::-1], strict=False)
            fits = len(initial.shape) <= len(read.shape) and all(a in (1, b) for a, b in lengths)
            require(
                fits and initial.data is not None and initial.dtype == read.dtype,
                f"values[{each.initial}] must be a {read.dtype} constant "
                f"that broadcasts to {list(read.shape)}",
            )
    distinct = len({*program.given_ids}) == len(program.given_ids)
    require(distinct, "state: a readId is also an input or another state")


def _check_names(place: str, names: Sequence[str], count: int) -> None:
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise WgtorchError(f"{place}: {brief(name)} must be text with no control characters")
    if not len(names) == len({*names}) == count:
        raise WgtorchError(f"{place}: expected {count} distinct names, got {brief(list(names))}")


def _check_sizes(program: Contents) -> None:
    with located("sizes"):
        check_limit(len(program.sizes), limits.SIZES, "their number")
        for symbol in program.sizes.values():
            check_symbol(symbol)
        Sizing(program.input_shapes)
    for index, entry in enumerate(program.values):
        if varies(*(numbers := numbers_in(entry))):
            require(index not in program.input_ids or isinstance(entry, Tensor), _SIZE_AS_INPUT)
            for symbol in symbols_of(*numbers):
                known = program.sizes.get(symbol.name) == symbol
                require(known, f"values[{index}]: no input's shape gives size '{symbol.name}'")


def _check_arguments(program: Contents) -> None:
    total = 0
    for position, call in enumerate(program.chain):
        with located(describe_call(program, position)):
            require(call.args, "there are no arguments, not even a result")
            _check_indices(program, call.args)
        for index in call.args:
            entry = program.values[index]
            total += 1 + (len(entry.items) if isinstance(entry, List | TensorList) else 0)
    check_limit(total, limits.ARGUMENTS, "the number of arguments and their items over all calls")


def _check_definitions(program: Contents) -> None:
    defined = {*program.given_ids}
    defined.update(
        index
        for index, entry in enumerate(program.values)
        if isinstance(entry, Tensor) and entry.data is not None
    )
    for position, call in enumerate(program.chain):
        with located(describe_call(program, position)):
            for index in program.reads(call):
                require(index in defined, f"values[{index}] is read before anything defines it")
            for index in program.writes(call):
                require(index not in defined, f"the result values[{index}] is already defined")
                defined.add(index)
    for index in program.output_ids:
        require(index in defined, f"outputIds: nothing defines values[{index}]")
    for each in program.state:
        require(each.write in defined, f"state '{each.name}': nothing defines values[{each.write}]")


def _check_operators(program: Contents) -> None:
    unknown: dict[str, str] = {}
    for position, call in enumerate(program.chain):
        if call.name not in OPERATORS:
            unknown.setdefault(call.name, describe_call(program, position))
    if unknown:
        raise WgtorchError(
            f"unknown operator at {first_few([*unknown.values()], 20)}; "
            "`wgtorch inspect --operators` lists the supported ones. Register your own first: "
            "`wgtorch --import FILE.py ...`"
        )
    types = {
        index: TensorType(entry.shape, entry.dtype)
        for index, entry in enumerate(program.values)
        if isinstance(entry, Tensor)
    }
    read = {index for call in program.chain for index in program.reads(call)}
    read.update(program.kept_ids)
    for position, call in enumerate(program.chain):
        with located(describe_call(program, position)):
            _check_results(program, call, types, read)


def _check_results(
    program: Contents, call: Call, types: dict[int, TensorType], read: set[int]
) -> None:
    written, result = program.writes(call), program.values[call.args[-1]]
    listed = isinstance(result, TensorList) and len(result.items) == len(written)
    require(listed or isinstance(result, Tensor), "the last argument must be the result tensor")
    dtype = types[written[0]].dtype if written else None
    inferred = infer(call.name, program.arguments(call, types), dtype)
    expected = inferred if isinstance(inferred, list) else [inferred]
    if listed != isinstance(inferred, list) or len(expected) != len(written):
        wanted = f"a tensorlist of {len(expected)}" if isinstance(inferred, list) else "a tensor"
        raise WgtorchError(f"the result values[{call.args[-1]}] must be {wanted}")
    for index, actual in zip(written, expected, strict=True):
        declared = types[index]
        dtype_fits = index not in read or interchangeable(declared.dtype, actual.dtype)
        if tuple(declared.shape) != tuple(actual.shape) or not dtype_fits:
            raise WgtorchError(
                f"the result values[{index}] is declared {declared.dtype} {list(declared.shape)}, "
                f"but these arguments give {actual.dtype} {brief(list(actual.shape))}"
            )


def _check_pools(program: Contents) -> None:
    for index, entry in enumerate(program.values):
        if isinstance(entry, Tensor) and entry.pool is not None:
            with located(f"values[{index}]"):
                pool, needed = brief(entry.pool), byte_size(entry)
                require(entry.data is None, "a constant cannot be in a pool")
                require(entry.pool in program.pools, f"memoryPlan has no pool {pool}")
                size = program.pools[entry.pool]
                require(needed <= size, f"it needs {needed:,} bytes, but pool {pool} has {size:,}")
    tenants: dict[int, tuple[int, int]] = {}
    for index, (start, end) in lifetimes(program).items():
        tensor = program.tensor(index)
        if tensor.pool is None or not tensor.size:
            continue
        other, until = tenants.get(tensor.pool, (-1, -2))
        if start <= until:
            moment = describe_call(program, start) if start >= 0 else "the start"
            raise WgtorchError(
                f"memoryPlan: values[{other}] and values[{index}] are both live "
                f"in pool {brief(tensor.pool)} at {moment}"
            )
        tenants[tensor.pool] = (index, end)


def _check_constants(program: Contents) -> None:
    for index, entry in enumerate(program.values):
        if not isinstance(entry, Tensor) or (data := entry.data) is None:
            continue
        with located(f"values[{index}]"):
            if data.shape != entry.shape or data.dtype != entry.dtype:
                raise WgtorchError(
                    f"it is declared {entry.dtype} {list(entry.shape)}, "
                    f"but holds {data.dtype} {list(data.shape)}"
                )
            if entry.dtype == "bool":
                require(data.view(np.uint8).max(initial=0) <= 1, "a bool must be stored as 0 or 1")
            if entry.dtype == "int64":
                for extreme in (int(data.min(initial=0)), int(data.max(initial=0))):
                    if not -(2**31) <= extreme < 2**31:
                        what = describe_value(program, index)
                        raise WgtorchError(f"int64 is held in 32 bits, and {what} holds {extreme}")


def _check_annotations(program: Contents) -> None:
    with located("structure"):
        _check_json(program.structure)
        check_structure(program.structure, len(program.output_ids))
    check_metadata(program.metadata)


def check_metadata(metadata: Mapping[str, Any]) -> None:
    with located("metadata"):
        _check_json({**metadata})
    with located("metadata.image"):
        ImageSettings.from_metadata(metadata)
    labels = metadata.get("labels") or ()
    texts = isinstance(labels, list | tuple) and all(isinstance(label, str) for label in labels)
    require(texts, "metadata.labels: expected a list of strings")


def _check_json(document: Any) -> None:
    check_nesting([document])
    try:
        json.dumps(document, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise WgtorchError(f"it must be strict JSON ({error})") from None
