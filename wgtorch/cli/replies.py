"""Printing a reply as it arrives. Reasoning and the speed go to standard error."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from wgtorch.cli.console import messages, plain, print_json, remark
from wgtorch.web.store import in_camel_case

if TYPE_CHECKING:
    from wgtorch.tasks.dictation import Dictation
    from wgtorch.tasks.generation.decoding import Outcome
    from wgtorch.tasks.generation.reply import Reply


def show_reply(reply: Reply[str], as_json: bool, *, stoppable: bool = False) -> None:
    """Each tool call is a line of JSON."""
    last = None
    try:
        for kind, value in (piece for pieces in reply.pieces() for piece in pieces if not as_json):
            if last == "reasoning" != kind:
                messages.print()
            elif last in ("text", "call") and "call" in (kind, last):
                print()
            if kind == "reasoning":
                messages.print(plain(value, "dim"), end="", soft_wrap=True)
            else:
                _write(value if kind == "text" else json.dumps(value["function"]))
            last = kind
    except KeyboardInterrupt:
        if not stoppable:
            raise
    reply.close()
    logprobs = [asdict(each) for each in reply.logprobs or ()]
    more = {"reasoning": reply.reasoning, "toolCalls": reply.tool_calls, "logprobs": logprobs}
    _end({"text": reply.text} | {k: v for k, v in more.items() if v}, reply.outcome, as_json)


def show_text(dictation: Dictation, pieces: Iterator[str], as_json: bool, **more: Any) -> None:
    """`more` goes into the JSON, as it is once the pieces have ended."""
    text = ""
    for piece in pieces:
        text += piece
        if not as_json:
            _write(piece)
    _end({"text": text.strip(), **more}, dictation.outcome, as_json)


def _write(text: str) -> None:
    print("\t".join(plain(part).plain for part in text.split("\t")), end="", flush=True)


def _end(said: dict[str, Any], outcome: Outcome, as_json: bool) -> None:
    if as_json:
        figures = {**asdict(outcome), "tokens_per_second": outcome.tokens_per_second}
        figures = {k: v for k, v in figures.items() if v is not None or k != "language"}
        print_json(said | in_camel_case(figures))
        return
    print()
    first = f"the first after {1e3 * outcome.first_token_seconds:,.0f} ms"
    rate = f"{outcome.new_tokens} tokens at {outcome.tokens_per_second:,.1f} a second, {first}."
    remark(rate)
