"""Replies in the shapes of OpenAI's API, whole or as the chunks of a stream."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from wgtorch.tasks.generation.decoding import Outcome
from wgtorch.tasks.generation.reply import Logprob, Reply

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


@dataclass
class Progress:
    """What one choice has gained. Only its last has a `finish_reason` and an `outcome`."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    offset: int = 0
    """The characters that the earlier log-probabilities spell."""
    finish_reason: str | None = None
    outcome: Outcome | None = None
    first: bool = False

    def extend(self, later: Progress) -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.finish_reason, self.outcome = later.finish_reason, later.outcome


def progress_of(index: int, reply: Reply[str], one_call: bool) -> Iterator[Progress]:
    """One for each token, even if it adds nothing, between a first and a last."""
    steps, calls, scored, offset = reply.pieces(), 0, 0, 0
    yield Progress(index, logprobs=None if reply.logprobs is None else [], first=True)
    for pieces in steps:
        progress = Progress(index, offset=offset)
        for kind, value in pieces:
            if kind != "call":
                setattr(progress, kind, getattr(progress, kind) + value)
            elif not (one_call and calls):
                function = value["function"]
                text = json.dumps(function["arguments"], ensure_ascii=False)
                call = value | {"index": calls, "function": function | {"arguments": text}}
                progress.calls.append(call)
                calls += 1
        if (logprobs := reply.logprobs) is not None:
            # The API leaves out the end token.
            progress.logprobs = logprobs[scored : len(logprobs) - (reply.outcome.stop == "end")]
            scored, offset = len(logprobs), offset + _characters(progress.logprobs)
        yield progress
    cut = reply.outcome.stop in ("length", "context")
    reason = "length" if cut else "tool_calls" if calls else "stop"
    yield Progress(index, finish_reason=reason, outcome=replace(reply.outcome))


def chat_choice(progress: Progress, streams: bool) -> Json:
    message: Json = {"role": "assistant", "content": ""} if progress.first else {}
    if progress.text or (progress.calls and not streams):
        message["content"] = progress.text or None
    if progress.reasoning:  # Clients read one name or the other.
        message |= dict.fromkeys(("reasoning_content", "reasoning"), progress.reasoning)
    if progress.calls:
        unnumbered = [{k: v for k, v in c.items() if k != "index"} for c in progress.calls]
        message["tool_calls"] = progress.calls if streams else unnumbered
    content = [
        _scored(each) | {"top_logprobs": [_scored(other) for other in each.top]}
        for each in progress.logprobs or ()
    ]
    return _choice(progress, {"content": content}) | {"delta" if streams else "message": message}


def text_choice(progress: Progress, streams: bool) -> Json:
    scored, offsets = progress.logprobs or [], [progress.offset]
    for each in scored:
        offsets.append(offsets[-1] + _characters([each]))
    logprobs = {
        "tokens": [each.text for each in scored],
        "token_logprobs": [_number(each) for each in scored],
        # Tokens that are parts of characters can have one text, which keeps the best of them.
        "top_logprobs": [{o.text: _number(o) for o in (each, *each.top[::-1])} for each in scored],
        "text_offset": offsets[:-1],
    }
    return _choice(progress, logprobs) | {"text": progress.text}


def usage_of(outcomes: Sequence[Outcome], for_each_prompt: int) -> Json:
    prompts, made = outcomes[::for_each_prompt], sum(each.new_tokens for each in outcomes)
    read = sum(each.prompt_tokens for each in prompts)
    counts = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(o.reused for o in prompts)}}


def _choice(progress: Progress, logprobs: Json) -> Json:
    shown = None if progress.logprobs is None else logprobs
    return {"index": progress.index, "logprobs": shown, "finish_reason": progress.finish_reason}


def _scored(each: Logprob) -> Json:
    text = each.text or ""
    spelled = None if "\ufffd" in text else list(text.encode())
    return {"token": text, "logprob": _number(each), "bytes": spelled}


def _number(each: Logprob) -> float:
    return max(each.logprob, _LEAST_LOGPROB)


def _characters(logprobs: Sequence[Logprob]) -> int:
    return sum(len(each.text or "") for each in logprobs)
