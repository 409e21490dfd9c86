"""Reading a delegate's flatbuffer by the `schema.fbs` that ExecuTorch ships for it.

ExecuTorch's own readers go through JSON text, which fails on -inf and rounds floats to 6 decimals
and doubles to 12: a scale loses its digits, and an epsilon of 1e-13 becomes 0.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Mapping
from importlib import resources
from types import SimpleNamespace
from typing import Any

from flatbuffers import number_types as types
from flatbuffers.table import Table

from wgtorch.errors import WgtorchError, require
from wgtorch.program.messages import brief

_NUMBERS = {
    "bool": types.BoolFlags,
    "byte": types.Int8Flags,
    "ubyte": types.Uint8Flags,
    "short": types.Int16Flags,
    "int": types.Int32Flags,
    "uint": types.Uint32Flags,
    "long": types.Int64Flags,
    "ulong": types.Uint64Flags,
    "uint64": types.Uint64Flags,
    "float": types.Float32Flags,
    "double": types.Float64Flags,
}
_DECLARATION = re.compile(r"(table|union|enum)\s+(\w+)\s*(?::\s*(\w+))?\s*\{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"(\w+)\s*:\s*([\w\[\]]+)\s*(?:=\s*([^\s;(]+))?([^;]*);")


class Schema:
    """A table is read as an object with its fields, and with its name in a union as `kind`.

    An enum is read as its name.
    """

    def __init__(self, text: str) -> None:
        text = re.sub("//.*", "", text)
        self._root, self._identifier = (
            re.findall(pattern, text)[0] for pattern in (r"root_type (\w+)", r'identifier "(\w+)"')
        )
        self._tables: dict[str, list[tuple[str, str, str, str]]] = {}
        self._unions: dict[str, list[tuple[str, str]]] = {}
        self._enums: dict[str, tuple[str, dict[int, str]]] = {}
        for keyword, name, base, body in _DECLARATION.findall(text):
            if keyword == "table":
                self._tables[name] = _FIELD.findall(body)
            elif keyword == "union":
                self._unions[name] = re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body)
            else:
                members = re.findall(r"(\w+)\s*=\s*(\d+)", body)
                self._enums[name] = base, {int(number): word for word, number in members}

    @staticmethod
    @functools.cache
    def of(backend: str) -> Schema:
        folder = resources.files("executorch") / "backends" / backend / "serialization"
        return Schema((folder / "schema.fbs").read_text("utf-8"))

    def read(self, data: bytes) -> Any:
        known = data[4:8] == self._identifier.encode()
        require(known, f"unknown delegate version {brief(data[4:8])}")
        return self._table(data, 0, self._root)

    def _table(self, data: bytes, pointer: int, name: str) -> Any:
        table, record, slot = Table(data, Table(data, 0).Indirect(pointer)), SimpleNamespace(), 4
        for field, kind, default, attributes in self._tables[name]:
            if kind in self._unions:  # Its member's number has a slot of its own.
                setattr(record, field, self._member(table, slot, kind))
                slot += 2
            elif "deprecated" not in attributes:
                setattr(record, field, self._field(table, slot, kind, default))
            slot += 2
        return record

    def _member(self, table: Table, slot: int, union: str) -> Any:
        number, members = table.GetSlot(slot, 0, types.Uint8Flags), self._unions[union]
        if not (offset := table.Offset(slot + 2)) or not 1 <= number <= len(members):
            raise WgtorchError(f"the delegate has a {union} of the unknown type {number}")
        kind, name = members[number - 1]
        record = self._table(table.Bytes, table.Pos + offset, name or kind)
        record.kind = kind
        return record

    def _field(self, table: Table, slot: int, kind: str, default: str) -> Any:
        offset, item = table.Offset(slot), kind.strip("[]")
        if kind in _NUMBERS:
            return _NUMBERS[kind].py_type(table.GetSlot(slot, default or 0, _NUMBERS[kind]))
        if kind in self._enums:
            base, names = self._enums[kind]
            number = self._field(table, slot, base, "")
            return default if default and not offset else names.get(number, str(number))
        if kind == "string":
            return table.String(table.Pos + offset).decode() if offset else ""
        if kind == item:
            return self._table(table.Bytes, table.Pos + offset, kind) if offset else None
        if not offset:
            return []
        if item in _NUMBERS:
            return table.GetVectorAsNumpy(_NUMBERS[item], offset).tolist()
        start, count = table.Vector(offset), table.VectorLen(offset)
        return [self._table(table.Bytes, start + 4 * n, item) for n in range(count)]


def constant_bytes(
    key: str, offset: int, length: int, inline: bytes, named_data: Mapping[str, bytes]
) -> bytes:
    """A delegate's constant, which lies after its graph or else under a key in the file."""
    if not key:
        return inline[offset : offset + length]
    require(
        key in named_data,
        f"the weight {brief(key)} is not in the file. If weights were saved to a .ptd file, "
        "export the model again with them inside",
    )
    if digest := re.fullmatch("(?:scale_)?([0-9a-f]{64})", key):
        intact = hashlib.sha256(named_data[key]).hexdigest() == digest[1]
        require(intact, f"the weight {key[:12]}... is damaged: it does not match its checksum")
    return named_data[key]
