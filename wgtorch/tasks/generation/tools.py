"""Python functions as JSON schemas of tools, in the form that chat templates were trained on."""

from __future__ import annotations

import contextlib
import enum
import inspect
import json
import re
import textwrap
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from wgtorch.errors import WgtorchError, require

_TYPES: dict[Any, str] = {int: "integer", float: "number", str: "string", bool: "boolean"}
_TYPES |= {type(None): "null", list: "array", tuple: "array", dict: "object"}
_HEADING = re.compile(r"(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"^(\w+) *(?:\([^()\n]*\))?:", re.MULTILINE)
_CHOICES = re.compile(r"\s*\(choices:(.*)\)$", re.IGNORECASE)


def schema_of(tool: Any) -> Any:
    """A schema stays as it is. A function needs type hints and a docstring in Google's style."""
    if isinstance(tool, Mapping):
        return tool
    problem = f"a tool is a JSON schema or a function, not {type(tool).__name__}"
    require(inspect.isfunction(tool) or inspect.ismethod(tool), problem)
    try:
        return {"type": "function", "function": _described(tool)}
    except (WgtorchError, NameError, json.JSONDecodeError) as error:
        raise WgtorchError(f"cannot describe the tool {tool.__name__}: {error}") from None


def _described(function: Callable[..., Any]) -> dict[str, Any]:
    summary, *rest = _HEADING.split(inspect.getdoc(function) or "")
    require(summary or rest, "it has no docstring")
    sections, hints = dict(_pairs(rest)), typing.get_type_hints(function)
    texts = dict(_pairs(_ARGUMENT.split(textwrap.dedent(sections.get("Args", "")))[1:]))
    properties, required = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ("self", "cls") and name not in hints:
            continue
        require(name in hints, f"its argument '{name}' has no type hint")
        require(name in texts, f"its docstring has no line for '{name}' under 'Args:'")
        schema, text = _typed(hints[name]), re.sub(r"\s*\n\s*", " ", texts[name].strip())
        if choices := _CHOICES.search(text):
            schema["enum"] = [
                c.strip() if isinstance(c, str) else c for c in json.loads(choices[1])
            ]
        properties[name] = schema | {"description": _CHOICES.sub("", text)}
        required += [name] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties}
    described = {
        "name": function.__name__,
        "description": summary.strip(),
        "parameters": parameters | ({"required": required} if required else {}),
    }
    if "return" in hints:
        said = {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        with contextlib.suppress(WgtorchError):  # The model never writes a result.
            described["return"] = _typed(hints["return"]) | said
    return described


def _pairs(items: list[str]) -> list[tuple[str, str]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _typed(hint: Any) -> dict[str, Any]:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any:
        return {}
    if kind in (typing.Union, types.UnionType):
        schemas = [_typed(part) for part in parts if part is not type(None)]
        nullable = {"nullable": True} if type(None) in parts else {}
        if len(schemas) == 1:
            return schemas[0] | nullable
        if all(list(each) == ["type"] for each in schemas):
            return {"type": _one_or_all(sorted(each["type"] for each in schemas))} | nullable
        return {"anyOf": schemas} | nullable
    if kind is typing.Literal or isinstance(kind, enum.EnumMeta):
        values = list(parts) or [member.value for member in typing.cast(Any, kind)]
        return {"type": _one_or_all([_typed(type(v))["type"] for v in values]), "enum": values}
    known = kind in _TYPES and ... not in parts
    require(known, f"{hint!r} has no JSON type. Give the tool's schema in place of the function.")
    schema: dict[str, Any] = {"type": _TYPES[kind]}
    if parts and kind is tuple:
        schema["prefixItems"] = [_typed(part) for part in parts]
    elif parts:
        schema["items" if kind is list else "additionalProperties"] = _typed(parts[-1])
    return schema


def _one_or_all(names: list[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct
