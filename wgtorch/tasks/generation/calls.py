"""The text of a tool call, in each syntax that models write, as a name and its arguments."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import re
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from wgtorch.errors import require

Call = dict[str, Any]
"""`{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`"""

_STRING = r'"(?:[^"\\]|\\.)*"'
_BETWEEN_VALUES = re.compile(rf"({_STRING})|(?<=[}}\]])\s*;?\s*(?=[{{\[])", re.DOTALL)
_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(\{.*)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GEMMA = re.compile(r"call:([\w.-]+)(\{.*)", re.DOTALL)
_GEMMA_PART = re.compile(
    rf'(<\|"\|>|<escape>)(.*?)\1|{_STRING}|(?<=[{{,])\s*([^\s"<:,{{}}\[\]]+)(?=\s*:)', re.DOTALL
)
_PYTHON_STRING = r"""("{3}|'{3}|"|')(?:\\.|[^\\])*?\1"""
_PYTHON_NAME = re.compile(rf"{_PYTHON_STRING}|(?<![\w.-])([\w.-]+)(?=\s*[(=])", re.DOTALL)
"""Of a function or an argument. Python refuses `get-time` and `from`, so it parses their hex."""
_NOT_PARAMETERS = ("input_schema", "inputSchema", "schema", "arguments", "properties")
"""Where other APIs, such as MCP, or a bare schema have a tool's arguments."""
_CONSTANTS = {"true": True, "false": False, "null": None}


def parameters_of(tools: Any) -> dict[str, Any]:
    """The schema of each tool's arguments, by its name."""
    functions = (tool.get("function", tool) for tool in tools or ())
    nothing = {"type": "object", "properties": {}}
    named = [each for each in functions if isinstance(each, Mapping) and "name" in each]
    for each, key in itertools.product(named, _NOT_PARAMETERS):
        problem = f"the tool {each['name']} has {key}, which is not read: rename it to parameters"
        require(key not in each or "parameters" in each, problem)
    found = {str(each["name"]): each.get("parameters") or nothing for each in named}
    for name, parameters in found.items():
        require(isinstance(parameters, dict), f"the parameters of {name} must be a JSON schema")
    return found


def calls_in(text: str, tools: Mapping[str, Any], *, marked: bool) -> list[Call]:
    """None of them, unless the whole text is calls.

    One that is not `marked` may be an answer, so it must name a tool and have arguments.
    """
    try:
        calls = [_call(each, marked) for each in _parsed(text.strip(), tools)]
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError):
        return []
    return calls if marked or all(each["function"]["name"] in tools for each in calls) else []


def is_inside_a_string(text: str) -> bool:
    """Of JSON so far. A closing marker there is part of an argument."""
    return text.lstrip()[:1] in ("{", "[") and '"' in re.sub(_STRING, "", text, flags=re.DOTALL)


def _call(written: Any, marked: bool) -> Call:
    written = written.get("function", written)
    # Any other key may hold the arguments, which must not be taken for none.
    absent: Any = {} if marked and written.keys() <= {"name", "id", "type"} else None
    name, arguments = written["name"], written.get("arguments", written.get("parameters", absent))
    arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError(written)
    function = {"name": name, "arguments": arguments}
    # Mistral's templates insist on nine letters or digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _parsed(text: str, tools: Mapping[str, Any]) -> list[Any]:
    if text.startswith("<function="):
        if _FUNCTION.sub("", text).strip():
            raise ValueError(text)
        return [_from_xml(name, body, tools) for name, body in _FUNCTION.findall(text)]
    if gemma := _GEMMA.fullmatch(text):
        return [{"name": gemma[1], "arguments": _GEMMA_PART.sub(_gemma_as_json, gemma[2])}]
    if named := _NAMED.fullmatch(text):
        return [{"name": named[1], "arguments": named[2]}]
    if re.match(r"\[?\s*\{", text):
        listed = _BETWEEN_VALUES.sub(lambda found: found[1] or ",", text)
        values = json.loads(f"[{listed}]", strict=False, parse_constant=int)
        return [each for v in values for each in (v if isinstance(v, list) else [v])]
    body = ast.parse(_PYTHON_NAME.sub(_hexed, text)).body
    lines = [line.value for line in body]  # type: ignore[attr-defined]
    return [_from_python(call) for line in lines for call in getattr(line, "elts", [line])]


def _from_xml(name: str, body: str, tools: Mapping[str, Any]) -> Any:
    if body.lstrip().startswith("{"):  # Llama 3.1's form.
        return {"name": name, "arguments": body}
    if _PARAMETER.sub("", body).strip():
        raise ValueError(body)
    whole = tools.get(name, {})
    known, given = whole.get("properties", {}), _PARAMETER.findall(body)
    arguments = {key: _typed(text, _options(known.get(key), whole)) for key, text in given}
    return {"name": name, "arguments": arguments}


def _options(schema: Any, whole: Any) -> list[Any]:
    """A schema, and those that it is made of or refers to within the whole."""
    found, pending = list[Any](), [schema]
    while pending:
        if isinstance(each := pending.pop(), Mapping) and each not in found:
            found.append(each)
            pending += [part for key in ("anyOf", "oneOf", "allOf") for part in each.get(key, ())]
            target = whole if "$ref" in each else None
            for key in each.get("$ref", "").split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            pending.append(target)
    return found


def _typed(text: str, options: list[Any]) -> Any:
    """XML has no quotes, so only the schema tells the text 12 from the number."""
    listed = (value for each in options for value in (each.get("const"), *each.get("enum", ())))
    types = [each.get("type", ()) for each in options]
    nullable = any("null" in each for each in types) or any(o.get("nullable") for o in options)
    is_null = nullable and text in ("null", "None")
    if text in listed or (not is_null and any("string" in each for each in types)):
        return text
    with contextlib.suppress(ValueError):
        return msgspec.json.decode(text)
    with contextlib.suppress(ValueError, SyntaxError):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text


def _gemma_as_json(part: re.Match[str]) -> str:
    return json.dumps(part[2]) if part[1] else json.dumps(part[3]) if part[3] else part[0]


def _from_python(call: Any) -> Any:
    name = _unhexed(call.func.id)
    if name == "print" and len(call.args) == 1:  # As Gemma 3 writes them.
        return _from_python(call.args[0])
    if call.args:
        raise ValueError("an argument has no name")
    return {"name": name, "arguments": {_unhexed(k.arg): _literal(k.value) for k in call.keywords}}


def _hexed(part: re.Match[str]) -> str:
    return f"_{part[2].encode().hex()}" if part[2] else part[0]


def _unhexed(name: str) -> str:
    return bytes.fromhex(name[1:]).decode()


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(node: ast.AST) -> Any:
    value = ast.literal_eval(_JsonConstants().visit(node))
    return json.loads(json.dumps(value, allow_nan=False))
