"""From the JSON of a program file to a `Program`, trusting nothing in it."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core import size_text
from wgtorch.ops.core.calibration import Calibration
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import varies
from wgtorch.program import limits
from wgtorch.program.contents import VERSIONS, State
from wgtorch.program.inference import check_type
from wgtorch.program.limits import check_limit
from wgtorch.program.memory import byte_size
from wgtorch.program.messages import brief, located
from wgtorch.program.model import (
    Call,
    Entry,
    List,
    Null,
    Program,
    Scalar,
    Source,
    Tensor,
    TensorList,
)
from wgtorch.program.validation import check_nesting

_T = TypeVar("_T")
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}


@dataclass(frozen=True)
class Outline:
    """A program whose constants have no data yet, and where in the weights file each one lies."""

    program: Program
    ranges: dict[int, range]

    def fill(self, weights: NDArray[np.uint8]) -> Program:
        """The program, with each constant a view of these bytes."""
        values = list(self.program.values)
        for index, span in self.ranges.items():
            tensor = self.program.tensor(index)
            stored = weights[span.start : span.stop].view(np.dtype(tensor.dtype).newbyteorder("<"))
            data = stored.astype(tensor.dtype, copy=False).reshape(tensor.shape)
            values[index] = replace(tensor, data=data)
        return replace(self.program, values=tuple(values))


@dataclass(frozen=True)
class Document:
    """A file's programs. A lone one has an empty name, and no `model`: a Model's other fields."""

    outlines: dict[str, Outline]
    sha256: str | None
    tree_sha256: str | None
    model: dict[str, Any] | None


def read_document(text: bytes) -> Document:
    """Check the form of a program file. What it means is for `validate` to check."""
    document = _parse(text)
    require(isinstance(document, dict), "a program is a JSON object, and this file is not one")
    require("version" in document, "this is not a program: it has no 'version'")
    if (version := document["version"]) not in VERSIONS:
        known = ", ".join(map(json.dumps, VERSIONS))
        raise WgtorchError(f"version {brief(version)} is unknown: this wgtorch reads {known}")
    sha256, tree = (_optional(document, key, str) for key in ("weightsSha256", "weightsTreeSha256"))
    if version != "3" or "programs" not in document:
        return Document({"": _outline(document, version)}, sha256, tree, None)
    programs, outlines = _field(document, "programs", dict), {}
    check_limit(len(programs), limits.PROGRAMS, "the number of programs")
    for name, node in programs.items():
        with located(f"program {brief(name)}"):
            outlines[name] = _outline(_typed(node, dict, "a program"), version)
    model = {key: _optional(document, key, dict) or {} for key in ("connections", "metadata")}
    return Document(outlines, sha256, tree, model)


def _outline(document: dict[str, Any], version: str) -> Outline:
    with located("sizes"):
        symbols = _symbols(document) if version != "1" else []
    read_size = size_text.reader(symbols) if symbols else None
    calls, entries = _field(document, "chain", list), _field(document, "values", list)
    check_limit(len(calls), limits.CALLS, "the number of calls")
    check_limit(len(entries), limits.VALUES, "the number of values")
    chain, values, ranges = [], [], {}
    for position, call in enumerate(calls):
        with located(f"chain[{position}]"):
            chain.append(_call(call))
    for index, entry in enumerate(entries):
        with located(f"values[{index}]"):
            values.append(value := _entry(entry, read_size))
            if isinstance(value, Tensor) and (span := _range(entry, value)) is not None:
                ranges[index] = span
    inputs, outputs = _items(document, "inputIds", int), _items(document, "outputIds", int)
    with located("memoryPlan"):
        pools = _pools(_optional(document, "memoryPlan", dict) or {})
    program = Program(
        chain=tuple(chain),
        values=tuple(values),
        input_ids=inputs,
        output_ids=outputs,
        input_names=_names(document, "input", len(inputs)),
        output_names=_names(document, "output", len(outputs)),
        pools=pools,
        structure=document.get("structure"),
        metadata=_optional(document, "metadata", dict) or {},
        state=_state(document) if version != "1" else (),
        held_ids=() if document.get("heldIds") is None else _items(document, "heldIds", int),
    )
    return Outline(program, ranges)


def _parse(text: bytes) -> Any:
    containers = text.count(b"[") + text.count(b"{")
    check_limit(containers, limits.JSON_CONTAINERS, "the number of JSON lists and objects")
    try:
        document = json.loads(text, parse_constant=_refuse_constant, object_pairs_hook=_object)
    except ValueError as error:
        raise WgtorchError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise WgtorchError(f"the nesting is deeper than the limit of {limits.NESTING}") from None
    check_nesting(document)
    return document


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(
        f'{name} is not strict JSON; write "nan", or {sys.float_info.max} for infinity'
    )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        key = next((key for key, value in pairs if members[key] != value), None)
        if key is not None:
            raise ValueError(f"an object has two different values for the key {brief(key)}")
    return members


def _typed(value: Any, kind: type[_T], what: str) -> _T:
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)  # JSON has one kind of number.
    if type(value) is not kind:
        raise WgtorchError(f"{what} must be {_KINDS[kind]}, not {brief(value)}")
    return value


def _field(parent: dict[str, Any], key: str, kind: type[_T]) -> _T:
    require(key in parent, f"'{key}' is missing")
    return _typed(parent[key], kind, f"'{key}'")


def _optional(parent: dict[str, Any], key: str, kind: type[_T]) -> _T | None:
    return None if parent.get(key) is None else _field(parent, key, kind)


def _list(parent: dict[str, Any], key: str) -> list[Any]:
    items = _field(parent, key, list)
    check_limit(len(items), limits.LIST_ITEMS, f"the length of '{key}'")
    return items


def _items(parent: dict[str, Any], key: str, kind: type[_T]) -> tuple[_T, ...]:
    what = f"each item of '{key}'"
    return tuple([_typed(item, kind, what) for item in _list(parent, key)])


def _names(document: dict[str, Any], side: str, count: int) -> tuple[str, ...]:
    if document.get(f"{side}Names") is None:
        return tuple(f"{side}{position}" for position in range(count))
    return _items(document, f"{side}Names", str)


def _call(node: Any) -> Call:
    call = _typed(node, dict, "a call")
    name, args = _field(call, "name", str), _items(call, "args", int)
    calibration = _calibration(known) if (known := _optional(call, "calibration", dict)) else None
    if (source := _optional(call, "source", dict)) is None:
        return Call(name, args, None, calibration)
    nodes = () if source.get("nodes") is None else _items(source, "nodes", str)
    module, line = (_optional(source, key, str) or "" for key in ("module", "line"))
    return Call(name, args, Source(module, nodes, line), calibration)


def _calibration(node: dict[str, Any]) -> Calibration:
    numbers = {key: _number(node.get(key)) for key in ("operandPeak", "resultPeak", "slack")}
    for key, number in numbers.items():
        require(0 < number < math.inf, f"'{key}' must be a positive number, not {brief(number)}")
    return Calibration(*map(float, numbers.values()))


def _symbols(document: dict[str, Any]) -> list[Symbol]:
    sizes = _optional(document, "sizes", dict) or {}
    check_limit(len(sizes), limits.SIZES, "their number")
    symbols = []
    for name, node in sizes.items():
        fields = _typed(node, dict, f"size {brief(name)}")
        low, high, example = (_field(fields, key, int) for key in ("min", "max", "example"))
        symbols.append(Symbol(name, low, high, example))
        size_text.check_symbol(symbols[-1])
    return symbols


def _state(document: dict[str, Any]) -> tuple[State, ...]:
    state = []
    for position, node in enumerate(_list(document, "state") if document.get("state") else ()):
        with located(f"state[{position}]"):
            fields = _typed(node, dict, "a state")
            ids = (_field(fields, key, int) for key in ("readId", "writeId", "initialId"))
            state.append(State(_field(fields, "name", str), *ids))
    return tuple(state)


def _entry(node: Any, read_size: Callable[[str], int] | None) -> Entry:
    entry = _typed(node, dict, "a value")

    def sized(key: str, read_other: Callable[[Any], Any]) -> tuple[Any, ...]:
        return tuple(
            read_size(item)
            if read_size and isinstance(item, str) and item != "nan"
            else read_other(item)
            for item in _list(entry, key)
        )

    match _field(entry, "type", str):
        case "tensor":
            shape = sized("shape", lambda item: _typed(item, int, "each item of 'shape'"))
            dtype = _field(entry, "dtype", str)
            check_type(shape, dtype)
            return Tensor(shape, dtype, pool=_optional(entry, "memObjId", int))
        case "scalar":
            require("value" in entry, "'value' is missing")
            value = entry["value"]
            return Scalar(value if isinstance(value, str) and value != "nan" else _number(value))
        case "size" if read_size:
            return Scalar(read_size(_field(entry, "value", str)))
        case "list":
            return List(sized("items", _number))
        case "tensorlist":
            return TensorList(_items(entry, "items", int))
        case "null":
            return Null()
        case other:
            kinds = f"tensor, scalar, {'size, ' * bool(read_size)}list, tensorlist or null"
            raise WgtorchError(f"'type' must be {kinds}, not {brief(other)}")


def _number(value: Any) -> bool | int | float:
    if value == "nan":
        return math.nan
    if not isinstance(value, int | float):
        raise WgtorchError(f"expected a number or a boolean, not {brief(value)}")
    if abs(value) >= sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    # Other writers spell whole floats as integers, however large.
    return value if -(2**63) <= value < 2**63 else float(value)


def _range(entry: dict[str, Any], tensor: Tensor) -> range | None:
    if entry.get("weightsOffset") is None and entry.get("weightsLength") is None:
        return None
    offset, length = _field(entry, "weightsOffset", int), _field(entry, "weightsLength", int)
    require(not varies(*tensor.shape), "a constant's shape cannot vary")
    require(offset >= 0, "'weightsOffset' is negative")
    if length != byte_size(tensor):
        raise WgtorchError(
            f"'weightsLength' is {brief(length)}, "
            f"but {tensor.dtype} {list(tensor.shape)} takes {byte_size(tensor)} bytes"
        )
    check_limit(offset + length, limits.TOTAL_BYTES, "the byte at which its weights end")
    return range(offset, offset + length)


def _pools(plan: dict[str, Any]) -> dict[int, int]:
    entries = _optional(plan, "pools", list) or []
    check_limit(len(entries), limits.VALUES, "the number of pools")
    pools: dict[int, int] = {}
    for position, node in enumerate(entries):
        with located(f"pools[{position}]"):
            pool = _typed(node, dict, "a pool")
            require(_field(pool, "id", int) not in pools, "its id is taken")
            pools[_field(pool, "id", int)] = _field(pool, "size", int)
    return pools
