"""Text to tokens and back, and conversations to text, as a model's own tokenizer does them."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from wgtorch.errors import WgtorchError, require
from wgtorch.program.generation import Tokenizing

_UNFINISHED = "\ufffd"
_MOST_HELD = 3
"""The tokens that an unfinished character can span."""


class Tokenizer:
    def __init__(self, facts: Tokenizing) -> None:
        self._facts = facts
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(facts.definition)
        except Exception as error:  # The library has no class of its own for them.
            raise WgtorchError(f"the program's tokenizer cannot be read: {error}") from None
        self.pad_token: int = (self._tokenizer.padding or {}).get("pad_id", 0)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        return list(self.encoding(text, special=special).ids)

    def encoding(self, text: str, *, special: bool = True) -> tokenizers.Encoding:
        """The ids, and each one's word and place in the text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise WgtorchError(f"the text is not valid Unicode: {error}") from None
        return self._tokenizer.encode(text, add_special_tokens=special)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Pieces of text, none of which ends inside a character. Special tokens are left out."""
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=True)
        # A token's text can depend on those before it, so each piece is decoded after the last.
        # The library's DecodeStream does that too, but raises on a stray byte.
        shown, fresh = list(after), list[int]()
        while len(fresh) < _MOST_HELD and decode(shown).endswith(_UNFINISHED):
            fresh.insert(0, shown.pop())
        for token in tokens:
            fresh.append(token)
            piece = decode(shown + fresh)[len(decode(shown)) :]
            if piece and not piece.endswith(_UNFINISHED):
                shown, fresh = fresh, []
                yield piece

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
