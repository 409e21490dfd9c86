"""Splits a reply, as it arrives, into its answer, its reasoning and its tool calls."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wgtorch.tasks.generation.calls import calls_in, is_inside_a_string
from wgtorch.tasks.generation.detokenising import unfinished

REASONING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
}
_CALLS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, Granite 4
    "<|tool_call|>": "<|/tool_call|>",  # Granite 3, Phi-4
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM2
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    "<start_function_call>": "<end_function_call>",  # FunctionGemma
    "```tool_code": "```",  # Gemma 3
    "<|python_tag|>": "<|eom_id|>",  # Llama 3
    "[TOOL_CALLS]": "[TOOL_CALLS]",  # Mistral
}
"""The end of the reply closes a call too."""
# In gpt-oss's harmony format, each part of a reply is a message with a header.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_HARMONY_ENDS = (END, "<|call|>", "<|return|>")
_FUNCTION = "<function="
_BARE_CALLS = ("{", "[", _FUNCTION)
"""Llama 3 writes a call with no marker, as its whole reply."""


class Piece(NamedTuple):
    """`kind` is `text`, `reasoning` or `call`."""

    kind: str
    value: Any


@dataclass(frozen=True)
class Format:
    """What a reply may hold.

    `tokens` are the texts of the tokens that may be markers, and `prompt` is how the prompt ends.
    In a `chat`, reasoning may also open the reply in ordinary tokens. `tools` has the schema of
    each one's arguments. A `constrained` answer has no markers, and is a call if there are tools.
    """

    tokens: Collection[str] = ()
    prompt: str = ""
    chat: bool = False
    tools: Mapping[str, Any] = field(default_factory=dict)
    constrained: bool = False

    @property
    def is_harmony(self) -> bool:
        return CHANNEL in self.tokens and MESSAGE in self.tokens

    @property
    def in_header(self) -> bool:
        return self.is_harmony and self.prompt.endswith(f"{START}assistant")

    @property
    def opened(self) -> str | None:
        """The marker with which the prompt has opened the reasoning."""
        known = (each for each in REASONING if self.chat or REASONING[each] in self.tokens)
        return next((each for each in known if self.prompt.rstrip().endswith(each)), None)


class Splitter:
    def __init__(self, format: Format) -> None:
        self._format, self._pieces = format, list[Piece]()
        self._held = self._space = self._body = self._name = ""
        self._answered = self._trims = self._reasoned = self._called = False
        self._own = [each for each, closer in REASONING.items() if closer in format.tokens]
        self._enter("text")
        if opener := (CHANNEL if format.in_header else format.opened):
            self._open(opener)

    def heeds(self, special: str) -> bool:
        """Whether a special token means something where it stands."""
        within = self._kind == "header" or (self._kind == "call" and self._is_marked)
        return within or any(each.startswith(special) for each in self._markers())

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._held += text
        while marker := self._first_marker():
            before, _, self._held = self._held.partition(marker)
            if before:  # It may change which markers count.
                self._held = marker + self._held
                self._add(before)
            elif self._kind == "text":
                self._open(marker)
            else:
                self._close(marker)
        cut = len(self._held) - (0 if last else unfinished(self._held, self._markers()))
        ready, self._held = self._held[:cut], self._held[cut:]
        self._add(ready)
        if last and self._kind == "call":
            self._close("")
        elif last and self._kind == "text" and self._space and not self._called:
            self._pieces.append(Piece("text", self._space))
        pieces, self._pieces = self._pieces, []
        return pieces

    @property
    def _is_marked(self) -> bool:
        return bool(self._opener or self._name)

    def _enter(self, kind: str, opener: str = "", *closers: str) -> None:
        self._kind, self._opener, self._closers, self._body = kind, opener, closers, ""

    def _markers(self) -> list[str]:
        format = self._format
        if self._closers:
            return list(self._closers)
        begun = self._answered or self._kind == "call"
        if format.constrained and begun:
            return []
        anew = format.chat and not (begun or format.constrained)
        markers = [*(REASONING if anew else self._own), *(REASONING[each] for each in self._own)]
        markers += [START, CHANNEL, *_HARMONY_ENDS] if format.is_harmony else []
        if format.tools and not format.constrained:
            markers += [*_CALLS, *([] if begun else [_FUNCTION])]
        return markers

    def _first_marker(self) -> str | None:
        present = [each for each in self._markers() if each in self._held]
        return min(present, key=self._held.index, default=None)

    def _open(self, marker: str) -> None:
        if marker in REASONING:
            self._enter("reasoning", marker, REASONING[marker])
        elif marker in _CALLS:
            self._enter("call", marker, _CALLS[marker])
        elif marker in (START, CHANNEL):
            self._enter("header", marker, MESSAGE)
        elif marker == _FUNCTION:
            self._add(marker)
        self._trims = self._trims or not self._answered

    def _close(self, marker: str) -> None:
        kind, opener, body, name = self._kind, self._opener, self._body, self._name
        marked = self._is_marked
        if kind == "call" and marker and is_inside_a_string(body):
            self._body += marker
            return
        self._enter("text")
        self._name = ""
        if kind == "header":
            if recipient := re.search(r"to=(?:functions\.)?([\w.-]+)", body):
                self._enter("call", "", *_HARMONY_ENDS)
                self._name = recipient[1]
            elif "analysis" in body:
                self._enter("reasoning", "", END)
        elif kind == "call":
            again = bool(marker) and (marker == opener or not marked)
            if calls := calls_in(name + body, self._format.tools, marked=marked):
                self._pieces += [Piece("call", call) for call in calls]
                self._space, self._trims, self._called = "", True, True
            else:  # What cannot be read as a call is not lost.
                self._answered = True
                self._add(opener + body + ("" if again or name else marker))
            if again:
                self._open(marker)

    def _add(self, text: str) -> None:
        """Spaces beside a marker belong to the format, so they wait until it is known."""
        format = self._format
        if self._kind == "reasoning":
            text = self._body + text if self._reasoned else text.lstrip()
            ready, self._reasoned = text.rstrip(), self._reasoned or bool(text)
            self._body = text[len(ready) :]
            self._pieces += [Piece("reasoning", ready)] if ready else []
        elif self._kind != "text":
            self._body += text
        elif format.tools and not self._answered and text.lstrip().startswith(_BARE_CALLS):
            self._enter("call")  # It may prove to be an answer, so any marker of one ends it.
            self._body = text.lstrip() if self._trims and not format.constrained else text
        elif text:
            trims = self._trims and not (self._answered or format.constrained)
            text = text.lstrip() if trims else self._space + text
            waits = format.tools or (format.chat and not self._answered and text.isspace())
            ready = text.rstrip() if waits and not format.constrained else text
            self._space, self._answered = text[len(ready) :], self._answered or bool(ready)
            self._pieces += [Piece("text", ready)] if ready else []
