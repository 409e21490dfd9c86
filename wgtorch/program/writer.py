"""From a `Program` to its two files' contents. The same program always gives the same bytes."""

from __future__ import annotations

import hashlib
import json
import math
import sys
from typing import Any, BinaryIO

import numpy as np

from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.program.contents import (
    VERSIONS,
    Call,
    Contents,
    Entry,
    List,
    Scalar,
    Tensor,
    TensorList,
)


def write_program(program: Contents, weights: BinaryIO) -> bytes:
    """Stream the constants to `weights`, and return the JSON that goes with them."""
    values = [_entry(entry) for entry in program.values]
    digest, end = hashlib.sha256(), 0
    for entry, value in zip(program.values, values, strict=True):
        if isinstance(entry, Tensor) and entry.data is not None:
            data = np.ascontiguousarray(entry.data, entry.data.dtype.newbyteorder("<"))
            padding = bytes(-end % max(4, data.itemsize))
            value.update(weightsOffset=end + len(padding), weightsLength=data.nbytes)
            for piece in (padding, data.reshape(-1).view(np.uint8).data):
                weights.write(piece)
                digest.update(piece)
            end += len(padding) + data.nbytes
    document = {
        "version": VERSIONS[bool(program.sizes or program.state) or program.is_quantized],
        "weightsSha256": digest.hexdigest(),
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
    members = [f'  "{key}": {_lines(item)}' for key, item in document.items() if item is not None]
    return ("{\n" + ",\n".join(members) + "\n}\n").encode()


def _lines(member: Any) -> str:
    """One call or value to a line, so that programs can be read, searched and compared."""
    if isinstance(member, list) and member:
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in member) + "\n  ]"
    return json.dumps(member)


def _range(symbol: Symbol) -> dict[str, int]:
    return {"min": symbol.min, "max": symbol.max, "example": symbol.example}


def _call(call: Call) -> dict[str, Any]:
    node: dict[str, Any] = {"name": call.name, "args": call.args}
    if call.source is not None:
        node["source"] = {key: value for key, value in vars(call.source).items() if value}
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
