"""JSON schemas rewritten: for a call of a tool, and round what llguidance would let through."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from wgtorch.errors import require
from wgtorch.program.messages import brief

Schema = dict[str, Any]
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS = """type enum const $ref $dynamicRef $recursiveRef anyOf allOf oneOf not if properties
    required additionalProperties patternProperties propertyNames minProperties maxProperties
    dependencies dependentRequired dependentSchemas unevaluatedProperties items prefixItems
    additionalItems unevaluatedItems minItems maxItems contains uniqueItems minLength maxLength
    pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"""
_REMARKS = ("title", "description", "default", "examples", "definitions")
_NEAR_ZERO = 1e-30
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_LARGEST = 2**63 - 2048
"""llguidance reads numbers as float64, and then counts in int64. This leaves it one more step."""


def schema_with_calls(schema: Any, tools: Mapping[str, Any]) -> Schema:
    """A schema for a call of any of the tools, or else for the answer, if that has one."""
    parts = {} if schema is None else {"answer": _meant(schema, "the schema")}
    options: list[Any] = [{"$ref": f"#/$defs/{name}"} for name in parts]
    for number, (name, parameters) in enumerate(tools.items()):
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        parts[f"tool{number}"] = {
            "type": "object",
            **closed,
            **_meant(parameters, f"the schema of {name}"),
        }
        fields = {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/tool{number}"}}
        call = {"type": "object", "properties": fields, "required": list(fields)}
        options.append(call | {"additionalProperties": False})
    moved = {k: _changed(v, functools.partial(_moved, f"#/$defs/{k}")) for k, v in parts.items()}
    return {"anyOf": options, "$defs": moved}


def enforceable(schema: Schema) -> Any:
    """A schema for which every text that llguidance allows fits the given one."""
    return _changed(_meant(schema, "the schema"), _tightened)


def _meant(schema: Schema, name: str) -> Schema:
    """The standard ignores unknown keys, so a wrapped schema or a sample reply would allow all."""
    unknown = [key for key in schema if key not in _REMARKS and not key.startswith(("$", "x-"))]
    require(
        not unknown or schema.keys() & _KEYWORDS.split(),
        f"{name} cannot be enforced: it has the keys {brief(unknown)}, and no keyword such as "
        "type or properties. Give the JSON schema itself, not a wrapper or an example",
    )
    return schema


def _changed(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """With the change made to it and to each schema within it."""
    if isinstance(schema, list):
        return [_changed(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema

    def within(key: str, value: Any) -> Any:
        if key in _BY_NAME and isinstance(value, dict):
            return {name: _changed(each, change) for name, each in value.items()}
        return value if key in _DATA else _changed(value, change)

    return change({key: within(key, value) for key, value in schema.items()})


def _moved(place: str, schema: Schema) -> Schema:
    """Its references to its own parts still hold."""
    if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#"):
        schema["$ref"] = place + ref[1:]
    return {key: value for key, value in schema.items() if key not in ("$id", "$schema")}


def _tightened(schema: Schema) -> Schema:
    _check_whole_numbers([schema.get("const"), schema.get("enum")])
    for key, sign in _INWARDS.items():
        if isinstance(bound := schema.get(key), int | float) and 2**53 < abs(bound) < math.inf:
            schema[key] = _rounded_inwards(key, bound, sign)
    for key, sign in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
        # Of a range with no other whole number, such as (0, 0.5], llguidance allows the bound.
        bound = schema.get(key)
        if isinstance(bound, int | float) and bound % 1 == 0 and sign * bound >= 0:
            schema[key] = math.nextafter(bound, sign * math.inf) if bound else sign * _NEAR_ZERO
    least, required = schema.get("minProperties"), schema.get("required", [])
    if isinstance(least, int) and isinstance(required, list):
        require(
            least <= len(required) + 1,
            "the schema cannot be enforced: a name that is written twice would count twice "
            "towards minProperties. List the names in required.",
        )
    return {key: value for key, value in schema.items() if (key, value) != ("uniqueItems", False)}


def _rounded_inwards(key: str, bound: float, sign: int) -> float:
    """The nearest float64 that lets nothing past the bound."""
    require(sign * bound < _LARGEST, f"the schema cannot be enforced: {key} {bound} is too large")
    near = float(max(-_LARGEST, min(bound, _LARGEST)))
    while any(sign * each < sign * bound for each in _readings(near)):
        near = math.nextafter(near, sign * math.inf)
    return near


def _check_whole_numbers(value: Any) -> None:
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _check_whole_numbers(each)
    elif isinstance(value, int):
        require(
            abs(value) <= _LARGEST and _readings(float(value)) == {value},
            f"the schema cannot be enforced: {value} would be rounded. Make it a string.",
        )


def _readings(number: float) -> set[Decimal]:
    """Past 2^53, a float's value and its shortest digits differ, and llguidance uses both."""
    return {Decimal(number), Decimal(repr(number))}
