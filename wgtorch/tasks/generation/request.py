"""What a request may ask for besides the model's own `Settings`, checked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import msgspec
import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.sampling import MOST_BIASES, MOST_LOGPROBS

_MOST_STOPS, _LONGEST_STOP = 256, 1024
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=_LONGEST_STOP)]
_Penalty = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]


@dataclass(frozen=True)
class Request:
    """With no `stop`, the model's own stop strings hold."""

    stop: Annotated[list[_Stop], msgspec.Meta(max_length=_MOST_STOPS)] | None = None
    logprobs: Annotated[int, msgspec.Meta(ge=0, le=MOST_LOGPROBS)] | None = None
    logit_bias: Annotated[dict[int, float], msgspec.Meta(max_length=MOST_BIASES)] = field(
        default_factory=dict
    )
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    schema: dict[str, Any] | None = None
    regex: str | None = None

    @staticmethod
    def taken_from(options: dict[str, Any], vocabulary: int) -> Request:
        """It removes its own from the options."""
        given = {each.name: options.pop(each.name, None) for each in fields(Request)}
        given["stop"] = [given["stop"]] if isinstance(given["stop"], str) else given["stop"]
        if isinstance(given["logprobs"], bool):
            given["logprobs"] = 0 if given["logprobs"] else None
        if hasattr(given["schema"], "model_json_schema"):  # A class of Pydantic's.
            given["schema"] = given["schema"].model_json_schema()
        try:
            stated = {name: value for name, value in given.items() if value is not None}
            plain = msgspec.to_builtins(stated, str_keys=True, enc_hook=_plain)
            request = msgspec.convert(plain, Request, str_keys=True)
        except (msgspec.ValidationError, TypeError) as error:
            raise WgtorchError(f"a setting is wrong: {error}") from None
        for token, bias in request.logit_bias.items():
            require(0 <= token < vocabulary, f"logit_bias has {token}, which is no token")
            require(bias < math.inf, f"logit_bias has {bias} for token {token}")
        require(
            request.schema is None or request.regex is None, "give a schema or a regex, not both"
        )
        return request

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or self.regex is not None


def offered(tools: Mapping[str, Any], choice: Any) -> tuple[dict[str, Any], bool]:
    """The tools that `tool_choice` lets the model call, and whether it must call one."""
    if choice in (None, "auto", "none"):
        return {} if choice == "none" else dict(tools), False
    require(tools, "tool_choice asks for a call, and there are no tools")
    if choice == "required":
        return dict(tools), True
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else named
    require(
        name in list(tools),
        f"tool_choice must be auto, none, required or one of {', '.join(tools)}, not {choice!r}",
    )
    return {str(name): tools[str(name)]}, True


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"expected JSON data, not {type(value).__name__}")
