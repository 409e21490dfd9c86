"""The requests of OpenAI's API, as the arguments of a `Generator`. An unknown field is an error."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from wgtorch.errors import require

MOST_CHOICES = 64
MOST_TEXTS = 2048
_COMPLETION_TOKENS = 16
"""The API's default, which holds only for /v1/completions."""
_AS_NAMED = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "logit_bias", "regex", "num_beams"),
)


class _Body(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    user: str | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _NamedSchema(Struct):
    schema: dict[str, Any]


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class Generating(_Body, kw_only=True):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    response_format: _ResponseFormat | None = None
    # vLLM and llama.cpp take these too.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    regex: str | None = None
    num_beams: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None

    def settings(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _AS_NAMED}
        format = self.response_format or _ResponseFormat("text")
        named = format.json_schema if format.type == "json_schema" else None
        require(named or format.type != "json_schema", "response_format has no json_schema")
        schema = {"type": "object"} if format.type == "json_object" else named and named.schema
        return given | {"schema": schema, "stop": self.stop, "max_new_tokens": self.max_tokens}


class Chat(Generating, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These change no reply.
    store: bool | None = None
    metadata: Any = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def prompts(self) -> list[Any]:
        return [[_for_a_template(each) for each in self.messages]]

    def settings(self) -> dict[str, Any]:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs to be true")
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().settings() | {
            "max_new_tokens": most,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "variables": effort | (self.chat_template_kwargs or {}),
        }


class Completion(Generating, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None
    language: str | None = None
    source_language: str | None = None

    def prompts(self) -> list[Any]:
        one = isinstance(self.prompt, str) or all(isinstance(each, int) for each in self.prompt)
        return [self.prompt] if one else list(self.prompt)

    def settings(self) -> dict[str, Any]:
        require(not self.echo, "echo is not supported")
        return super().settings() | {
            "max_new_tokens": _COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens,
            **{name: getattr(self, name) for name in ("logprobs", "language", "source_language")},
        }


class Embeddings(_Body, kw_only=True):
    input: str | Annotated[list[str], Meta(min_length=1, max_length=MOST_TEXTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


def _for_a_template(message: dict[str, Any]) -> dict[str, Any]:
    """Few templates know the developer's role, and they take a call's arguments as an object."""
    calls = msgspec.convert(message.get("tool_calls") or [], list[dict[str, Any]])
    for function in (call.get("function") for call in calls):
        with contextlib.suppress(msgspec.DecodeError, TypeError, KeyError):
            function["arguments"] = msgspec.json.decode(function["arguments"])  # type: ignore[index]
    role = {"role": "system"} if message.get("role") == "developer" else {}
    return message | role | ({"content": message.get("content") or ""} if calls else {})
