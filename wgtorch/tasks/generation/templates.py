"""Conversations to text, by the model's own chat template."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import msgspec
import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.program.generation import Tokenizing
from wgtorch.tasks.generation.tools import schema_of

_REASONING = ("reasoning_content", "thinking", "reasoning")


def template_inputs(messages: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
    """What a template sees of a request, as plain data in the form that transformers gives it."""
    problem = "messages must be a list such as [{'role': 'user', 'content': 'Hello'}]"
    require(isinstance(messages, Sequence) and messages, problem)
    known = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
    require(
        not known.get("continue_final_message"),
        "continue_final_message is not followed: give the text so far to complete()",
    )
    known["tools"] = listed_tools(known["tools"])
    known = msgspec.to_builtins(known | {"messages": list(messages)}, enc_hook=_plain)
    for position, each in enumerate(known["messages"]):
        require(isinstance(each, dict) and "role" in each, problem)
        said = {key: value for key, value in each.items() if value is not None}
        require("content" in said or "tool_calls" in said, f"message {position} has no 'content'")
        calls = said.get("tool_calls") or []
        sound = isinstance(calls, list | tuple) and all(
            isinstance(call, dict) and isinstance(call.get("function", call), dict)
            for call in calls
        )
        require(sound, f"the tool_calls of message {position} must each have a function")
        # Templates read a model's reasoning under one name or another.
        if names := [name for name in _REASONING if name in said]:
            said = {"thinking": said[names[0]], **said, "reasoning_content": said[names[0]]}
        known["messages"][position] = said
    return dict(known)


def listed_tools(tools: Any) -> list[Any] | None:
    """Each as a schema of plain data."""
    if tools is None:
        return None
    require(isinstance(tools, list | tuple), "tools must be a list")
    return list(msgspec.to_builtins([schema_of(tool) for tool in tools], enc_hook=_plain))


def render(facts: Tokenizing, inputs: Mapping[str, Any]) -> str:
    """The conversation in the model's own format, up to where its reply begins."""
    templates = facts.templates
    require(templates, "this model has no chat template, so it can only continue a prompt")
    usual = "tool_use" if inputs["tools"] is not None and "tool_use" in templates else "default"
    name = inputs.get("chat_template") or usual
    require(
        name in list(templates),
        f"this model has no chat template named {name!r}: "
        f"set the variable chat_template to one of {', '.join(templates)}",
    )
    try:
        return _compiled(templates[name]).render({**facts.special_tokens, **inputs})
    except (jinja2.TemplateError, TypeError) as error:
        raise WgtorchError(f"the model's chat template refuses this: {error}") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # As the messages of the openai package have.
        return value.model_dump()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    require(isinstance(value, str), f"a chat template takes JSON data, not {type(value).__name__}")
    return str.__str__(value)


@functools.lru_cache(16)
def _compiled(text: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    return environment.from_string(text)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
