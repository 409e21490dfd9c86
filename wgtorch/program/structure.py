"""The shape of a module's result: how its tuples, dicts and records hold the flat outputs.

A structure is JSON, described in docs/reference/format.md. A file names classes only as a hint:
nothing is imported for it, and no constructor of a class that it names is run on its say-so.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from wgtorch.errors import WgtorchError
from wgtorch.program.messages import brief


class Record(dict[str, Any]):
    """Stands in for a result class that this process has not imported. Fields are attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def check_structure(structure: Any, output_count: int) -> None:
    if structure is not None:
        _build(structure, range(output_count), classes=False)


def rebuild(structure: Any, outputs: Sequence[Any]) -> Any:
    """The module's own result. With no structure: the only output, or else a tuple of them."""
    if structure is None:
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return _build(structure, outputs, classes=True)


def _build(node: Any, outputs: Sequence[Any], *, classes: bool) -> Any:
    match node:
        case int() if type(node) is int and 0 <= node < len(outputs):
            return outputs[node]
        case {"kind": "complex", "item": int(item)}:
            pairs = _build(item, outputs, classes=classes)
            is_torch = type(pairs).__module__ == "torch"
            return sys.modules["torch"].complex(*pairs.unbind(-1)) if is_torch else pairs
        case {"kind": "constant", "value": value}:
            return value
        case {"kind": "tuple" | "list" as kind, "items": [*items]}:
            built = [_build(item, outputs, classes=classes) for item in items]
            return tuple(built) if kind == "tuple" else built
        case {"kind": "dict", "items": [*items]} if _keyed(items, str | int | float | None):
            return {key: _build(item, outputs, classes=classes) for key, item in items}
        case {"kind": "record", "type": str(name), "items": [*items]} if _keyed(items, str):
            fields = Record((key, _build(item, outputs, classes=classes)) for key, item in items)
            return _instance(_imported(name), fields) if classes else fields
    raise WgtorchError(
        f"{brief(node)} is neither one of the {len(outputs)} outputs "
        "nor a tuple, list, dict, record or constant"
    )


def _keyed(items: Sequence[Any], key_type: Any) -> bool:
    return all(
        isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], key_type)
        for item in items
    )


def _imported(name: str) -> object:
    """Look a dotted name up in namespaces only: `getattr` would make a lazy module import it."""
    parts = name.split(".", 16)
    for split in range(len(parts) - 1, 0, -1):
        found: object = sys.modules.get(".".join(parts[:split]))
        for part in parts[split:]:
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None:
            return found
    return None


def _instance(kind: Any, fields: Record) -> Any:
    if not isinstance(kind, type):
        return fields
    if issubclass(kind, tuple) and getattr(kind, "__match_args__", None) == tuple(
        dict.keys(fields)
    ):
        values = tuple(dict.values(fields))
        # torch.return_types are built-in named tuples, which only their own constructor makes.
        return kind(values) if hasattr(kind, "n_fields") else tuple.__new__(kind, values)
    if dataclasses.is_dataclass(kind) and {*fields} <= {f.name for f in dataclasses.fields(kind)}:
        # The fields were recorded after __post_init__, which must not be applied to them again.
        base: Any = next((b for b in (OrderedDict, dict) if issubclass(kind, b)), object)
        instance = base.__new__(kind)
        for name, value in dict.items(fields):
            object.__setattr__(instance, name, value)
            if base is not object and value is not None:  # A transformers ModelOutput.
                base.__setitem__(instance, name, value)
        return instance
    return fields
