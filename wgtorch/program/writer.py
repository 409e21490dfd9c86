"""From a program or a model to its two files' contents. The same always gives the same bytes."""

from __future__ import annotations

import hashlib
import json
import math
import sys
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.program.contents import (
    Call,
    Contents,
    Entry,
    List,
    Scalar,
    Tensor,
    TensorList,
)
from wgtorch.program.digests import Digests
from wgtorch.program.metadata import ImageSettings


class _Weights:
    """The weights file as it is written. With `once`, equal constants share their bytes."""

    def __init__(self, file: BinaryIO, *, once: bool) -> None:
        self._file, self._once, self._end = file, once, 0
        self._offsets: dict[tuple[int, bytes], int] = {}
        self.digests = Digests()

    def add(self, array: NDArray[Any]) -> int:
        """Where the array starts."""
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        content = data.reshape(-1).view(np.uint8).data
        key = data.itemsize, hashlib.sha256(content).digest() if self._once else b""
        if not self._once or key not in self._offsets:
            padding = bytes(-self._end % max(4, data.itemsize))
            for piece in (padding, content):
                self._file.write(piece)
                self.digests.update(piece)
            self._offsets[key] = self._end + len(padding)
            self._end += len(padding) + data.nbytes
        return self._offsets[key]


def write_program(program: Contents, file: BinaryIO) -> bytes:
    """Stream the constants to the weights file, and return the JSON that goes with them."""
    members = _members(program, weights := _Weights(file, once=False))
    return _text(version_of(program), weights, members)


def write_model(
    programs: Mapping[str, Contents],
    connections: Mapping[str, str],
    metadata: Mapping[str, Any],
    file: BinaryIO,
) -> bytes:
    """The same for several programs, whose constants lie in one file."""
    weights = _Weights(file, once=True)
    listed = _Lines({name: _members(program, weights) for name, program in programs.items()})
    members = {"connections": connections, "programs": listed, "metadata": metadata or None}
    return _text("3", weights, members)


def version_of(program: Contents) -> str:
    """The oldest whose readers would not misread the program."""
    match program.metadata:
        case {"generation": {"version": "3"}} if program.sizes:
            return "3"
        case {"opset": "base"} if not (program.sizes or program.state or program.is_quantized):
            return "1"
        case {"task": {"answer": "features"} | {"most": _} | {"window": _}}:
            return "3"
    if ImageSettings.from_metadata(program.metadata).needs_version_3:
        return "3"
    return "2" if program.sizes or program.state or program.is_quantized else "1"


def _text(version: str, weights: _Weights, members: Mapping[str, Any]) -> bytes:
    document = _Lines(version=version, **weights.digests.members(), **members)
    return (_lines(document, "") + "\n").encode()


class _Lines(dict[str, Any]):
    """An object whose members each start a line. Those that are None are left out."""


def _members(program: Contents, weights: _Weights) -> _Lines:
    values = [_entry(entry) for entry in program.values]
    for entry, value in zip(program.values, values, strict=True):
        if isinstance(entry, Tensor) and entry.data is not None:
            value.update(weightsOffset=weights.add(entry.data), weightsLength=entry.data.nbytes)
    members = {
        "sizes": {name: _range(symbol) for name, symbol in program.sizes.items()} or None,
        "inputIds": program.input_ids,
        "inputNames": program.input_names,
        "outputIds": program.output_ids,
        "outputNames": program.output_names,
        "heldIds": program.held_ids or None,
        "state": [
            {"name": s.name, "readId": s.read, "writeId": s.write, "initialId": s.initial}
            for s in program.state
        ]
        or None,
        "structure": program.structure,
        "chain": [_call(call) for call in program.chain],
        "values": values,
        "memoryPlan": {"pools": [{"id": id, "size": size} for id, size in program.pools.items()]},
        "metadata": dict(program.metadata) or None,
    }
    return _Lines(members)


def _lines(member: Any, indent: str) -> str:
    """One call or value to a line, so that programs can be read, searched and compared."""
    inner = f"{indent}  "
    if isinstance(member, _Lines):
        kept = ((key, item) for key, item in member.items() if item is not None)
        lines, brackets = [f'"{key}": {_lines(item, inner)}' for key, item in kept], "{}"
    elif isinstance(member, list) and member:
        lines, brackets = [json.dumps(item) for item in member], "[]"
    else:
        return json.dumps(member)
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{brackets[1]}"


def _range(symbol: Symbol) -> dict[str, int]:
    return {"min": symbol.min, "max": symbol.max, "example": symbol.example}


def _call(call: Call) -> dict[str, Any]:
    node: dict[str, Any] = {"name": call.name, "args": call.args}
    if call.source is not None:
        node["source"] = {key: value for key, value in vars(call.source).items() if value}
    if known := call.calibration:
        node["calibration"] = {
            "operandPeak": known.operand_peak,
            "resultPeak": known.result_peak,
            "slack": known.slack,
        }
    return node


def _entry(entry: Entry) -> dict[str, Any]:
    match entry:
        case Tensor(shape, dtype, _, pool):
            pooled = {} if pool is None else {"memObjId": pool}
            return {
                "type": "tensor",
                "shape": [_written(n) for n in shape],
                "dtype": dtype,
                **pooled,
            }
        case Scalar(Size() as size):
            return {"type": "size", "value": repr(size)}
        case Scalar(value):
            return {"type": "scalar", "value": _written(value)}
        case List(items):
            return {"type": "list", "items": [_written(item) for item in items]}
        case TensorList(items):
            return {"type": "tensorlist", "items": items}
    return {"type": "null"}


def _written(value: bool | int | float | str) -> bool | int | float | str:
    if isinstance(value, Size):
        return repr(value)
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else math.copysign(sys.float_info.max, value)
