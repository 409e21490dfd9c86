"""Fits a conversation to a template that knows nothing of content parts, or of tools."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from wgtorch.errors import WgtorchError, require

Inputs = Mapping[str, Any]
Render = Callable[[Inputs], str]
_PROBE = "wgtorch-probe"
_OFFER = (
    "You can call these tools:\n{}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>'
)


def with_parts(inputs: Inputs, render: Render) -> Inputs:
    """A message's parts are joined, if the template would fail on them, drop them or print them."""
    messages = inputs["messages"]
    listed = [at for at, each in enumerate(messages) if isinstance(each.get("content"), list)]
    for at in listed:
        for part in messages[at]["content"]:
            problem = f"message {at} has a part that is not {{'type': 'text', 'text': ...}}"
            kind = part.get("type", "text") if isinstance(part, dict) else None
            require(kind in (None, "text"), f"{problem}: this model reads no {kind}")
            require(kind and isinstance(part.get("text"), str), problem)
    if not listed:
        return inputs

    def changed(content: Callable[[int], Any]) -> Inputs:
        contents = {at: {"content": content(at)} for at in listed}
        return {**inputs, "messages": [m | contents.get(at, {}) for at, m in enumerate(messages)]}

    probed = _tried(render, changed(lambda at: [{"type": "text", "text": _PROBE}])) or ""
    printed = f"'{_PROBE}'" in probed or f'"{_PROBE}"' in probed
    if probed.count(_PROBE) >= len(listed) and not printed:
        return inputs
    return changed(lambda at: _text_of(messages[at]))


def ignores_tools(inputs: Inputs, render: Render) -> bool:
    if not inputs["tools"]:
        return False
    short = {**inputs, "messages": [{"role": "user", "content": _PROBE}]}
    given, bare = _tried(render, short), _tried(render, short | {"tools": None})
    # A template may write the time.
    return given is not None and bare is not None and len(given) == len(bare)


def with_tools_as_text(inputs: Inputs) -> Inputs:
    """Tools, calls and results are written into the messages, in Hermes' format."""
    messages: list[dict[str, Any]] = []
    for each in inputs["messages"]:
        role, text = each["role"], _text_of(each)
        for call in each.get("tool_calls", ()):
            function = call.get("function", call)
            written = {name: function.get(name) for name in ("name", "arguments")}
            text += f"<tool_call>{_json(written)}</tool_call>"
        if role == "tool":
            role, text = "user", f"<tool_response>{text}</tool_response>"
        if each["role"] == "tool" and messages and messages[-1]["role"] == "user":
            messages[-1]["content"] += f"\n{text}"
        else:
            messages.append({"role": role, "content": text})
    offer = _OFFER.format("\n".join(_json(tool.get("function", tool)) for tool in inputs["tools"]))
    # Not every template allows a system message.
    messages[0]["content"] = f"{offer}\n\n{messages[0]['content']}"
    return {**inputs, "messages": messages}


def _text_of(message: Inputs) -> str:
    content = message.get("content", "")
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else _json(content)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _tried(render: Render, inputs: Inputs) -> str | None:
    try:
        return render(inputs)
    except WgtorchError:
        return None
