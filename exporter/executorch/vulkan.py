"""Reading the graph of ExecuTorch's Vulkan and WebGPU delegate.

ExecuTorch's own `flatbuffer_to_vk_graph` goes through JSON text, which fails on -inf and rounds
doubles to 12 decimals (an epsilon of 1e-13 becomes 0). So the flatbuffer is read directly, with
the field numbers of its `schema.fbs`.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import VulkanDelegateHeader
from flatbuffers import number_types as types
from flatbuffers.table import Table

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.executorch.replay import Items, Slot, read_tensor
from wgtorch.program.messages import brief

_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int32),
    *(torch.float16, torch.float32, torch.float64, torch.int64),
)
_NULL, _INT, _DOUBLE, _BOOL, _TENSOR, _INTS, _DOUBLES, _BOOLS, _VALUES, _STRING, _SYMINT = range(
    1, 12
)
_SCALARS = {_INT: types.Int64Flags, _DOUBLE: types.Float64Flags, _BOOL: types.BoolFlags}
_LISTS = {_INTS: types.Int64Flags, _DOUBLES: types.Float64Flags, _BOOLS: types.BoolFlags}


@dataclass(frozen=True)
class DelegateGraph:
    values: Sequence[Any]
    calls: Sequence[tuple[str, Sequence[int]]]
    inputs: Sequence[int]
    outputs: Sequence[int]


class _Record:
    """A flatbuffer table, whose fields are numbered from 0 in the order of the schema."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._table = Table(data, Table(data, 0).Indirect(pointer))

    def number(self, field: int, kind: Any) -> Any:
        return kind.py_type(self._table.GetSlot(4 + 2 * field, 0, kind))

    def numbers(self, field: int, kind: Any) -> list[Any]:
        offset = self._table.Offset(4 + 2 * field)
        return self._table.GetVectorAsNumpy(kind, offset).tolist() if offset else []

    def text(self, field: int) -> str:
        offset = self._table.Offset(4 + 2 * field)
        return str(self._table.String(self._table.Pos + offset).decode()) if offset else ""

    def record(self, field: int) -> _Record:
        offset = self._table.Offset(4 + 2 * field)
        require(offset, "a value of the delegate is empty")
        return _Record(self._table.Bytes, self._table.Pos + offset)

    def records(self, field: int) -> list[_Record]:
        offset = self._table.Offset(4 + 2 * field)
        start, count = (
            (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)
        )
        return [_Record(self._table.Bytes, start + 4 * item) for item in range(count)]


def read_delegate(payload: bytes, named_data: Mapping[str, bytes]) -> DelegateGraph:
    header = VulkanDelegateHeader.from_bytes(payload[: VulkanDelegateHeader.EXPECTED_LENGTH])
    flatbuffer = payload[header.flatbuffer_offset :][: header.flatbuffer_size]
    require(flatbuffer[4:8] == b"VK00", f"unknown delegate version {brief(flatbuffer[4:8])}")
    graph, inline = _Record(flatbuffer, 0), payload[header.bytes_offset :]
    constants = [_constant(record, inline, named_data) for record in graph.records(5)]
    return DelegateGraph(
        values=[_value(record, constants) for record in graph.records(2)],
        calls=[(call.text(1), call.numbers(2, types.Int32Flags)) for call in graph.records(1)],
        inputs=graph.numbers(3, types.Uint32Flags),
        outputs=graph.numbers(4, types.Uint32Flags),
    )


def _constant(record: _Record, inline: bytes, named_data: Mapping[str, bytes]) -> bytes:
    offset, length = record.number(0, types.Uint64Flags), record.number(1, types.Uint64Flags)
    if not (key := record.text(2)):
        return inline[offset : offset + length]
    require(
        key in named_data,
        f"the weight {brief(key)} is not in the file. If weights were saved to a .ptd file, "
        "export the model again with them inside",
    )
    if re.fullmatch("[0-9a-f]{64}", key):  # The key is the weight's hash.
        intact = hashlib.sha256(named_data[key]).hexdigest() == key
        require(intact, f"the weight {key[:12]}... is damaged: it does not match its checksum")
    return named_data[key]


def _value(wrapper: _Record, constants: Sequence[bytes]) -> Any:
    kind, record = wrapper.number(0, types.Uint8Flags), wrapper.record(1)
    if kind in _SCALARS:
        return record.number(0, _SCALARS[kind])
    if kind in _LISTS:
        return record.numbers(0, _LISTS[kind])
    if kind == _VALUES:
        return Items(tuple(record.numbers(0, types.Int32Flags)))
    if kind == _STRING:
        return record.text(0)
    if kind == _TENSOR:
        return _tensor(record, constants)
    if kind == _NULL:
        return None
    require(kind != _SYMINT, "the delegate has dynamic shapes. Export again with fixed ones")
    raise WgtorchError(f"the delegate has a value of the unknown type {kind}")


def _tensor(record: _Record, constants: Sequence[bytes]) -> Slot:
    code, constant = record.number(0, types.Uint8Flags), record.number(2, types.Int32Flags)
    require(code < len(_DTYPES), f"the delegate has a tensor of the unknown dtype {code}")
    require(constant < len(constants), f"the delegate has no constant {constant}")
    shape, stored = tuple(record.numbers(1, types.Uint32Flags)), _DTYPES[code]
    data = read_tensor(constants[constant], shape, stored) if constant >= 0 else None
    # Delegates narrow int64 to int32, which torch's indexing operators would refuse.
    if stored == torch.int32:
        return Slot(shape, torch.int64, data if data is None else data.long())
    return Slot(shape, stored, data)
