"""Conversations to text, by the model's own chat template."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from wgtorch.errors import WgtorchError, require
from wgtorch.program.generation import Tokenizing


class ChatTemplate:
    def __init__(self, facts: Tokenizing) -> None:
        self._facts = facts

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The conversation in the model's own format, up to where its reply begins."""
        listed = isinstance(messages, Sequence) and messages
        require(
            listed and all(isinstance(each, Mapping) and "role" in each for each in messages),
            "messages must be a list such as [{'role': 'user', 'content': 'Hello'}]",
        )
        for position, each in enumerate(messages):
            said = "content" in each or "tool_calls" in each
            require(said, f"message {position} has no 'content'")
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        known = {**self._facts.special_tokens, **usual, **variables}
        try:
            return self._template.render(known, messages=messages)
        except (jinja2.TemplateError, TypeError) as error:
            raise WgtorchError(f"the model's chat template refuses this: {error}") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        text = self._facts.chat_template
        require(text, "this model has no chat template, so it can only continue a prompt")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        return environment.from_string(text or "")


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
