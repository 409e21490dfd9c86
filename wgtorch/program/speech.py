"""What a Whisper generator records of its tokens, and the prompt that its decoder is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from wgtorch.errors import require

_USUAL_LATEST_START = 50
"""One second, as every checkpoint of OpenAI's has it."""


@dataclass(frozen=True)
class Speech:
    """The tokens after `no_timestamps` are timestamps, and `previous` opens an earlier text.

    `language` and `task` are the generation config's. A text's first timestamp is one of the first
    `latest_start` + 1. If it is `conditioned`, each window is shown the text before it.
    `alignment_heads` are pairs of a layer and a head, for the times of words. Their weights pass
    through a median filter of `smoothing` frames.
    """

    no_timestamps: int | None = None
    previous: int | None = None
    tasks: dict[str, int] = field(default_factory=dict)
    language: str | None = None
    task: str | None = None
    latest_start: int | None = None
    conditioned: bool = False
    alignment_heads: tuple[tuple[int, int], ...] = ()
    smoothing: Annotated[int, msgspec.Meta(ge=1, le=255)] = 7

    def has_timestamps(self, vocabulary: int) -> bool:
        return self.no_timestamps is not None and self.no_timestamps + 1 < vocabulary

    def rules(self, vocabulary: int, ends: Sequence[int]) -> list[int]:
        """The sampler's `timestamps`."""
        if self.no_timestamps is None or not self.has_timestamps(vocabulary):
            return []
        latest = vocabulary if self.latest_start is None else self.latest_start
        return [min(ends, default=0), self.no_timestamps, self.no_timestamps + 1 + latest]

    def opening(
        self,
        usual: Sequence[int | None],
        languages: Mapping[str, int],
        language: str | None,
        task: str | None,
    ) -> list[int | None]:
        """As in transformers, naming a language or a task sets `forced_decoder_ids` aside."""
        for name, given, known in (("language", language, languages), ("task", task, self.tasks)):
            choices = f"one of {', '.join(known)}" if known else "left out for this model"
            require(given is None or given in list(known), f"{name} must be {choices}")
        if language is None and task is None:
            return list(usual)
        language, task = language or self.language, task or self.task or "transcribe"
        return [
            usual[0],
            *([languages.get(language or "")] if languages else []),
            *([self.tasks[task]] if task in self.tasks else []),
            *([usual[-1]] if usual[-1] is not None and usual[-1] == self.no_timestamps else []),
        ]


class _Token(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_Token] = []


def from_version_2(opening: Sequence[int | None], tokenizer: str) -> Speech:
    """Version 2 stored only the opening, and perhaps a tokenizer that names the rest."""
    try:
        added = msgspec.json.decode(tokenizer, type=_Tokenizer).added_tokens
    except msgspec.DecodeError:  # Whoever tokenises says what is wrong with it.
        added = []
    named = {token.content: token.id for token in added}
    names = {task: f"<|{task}|>" for task in ("transcribe", "translate")}
    multilingual = None in opening
    tasks = {task: named[name] for task, name in names.items() if name in named and multilingual}
    # The start, a language and a task if there are languages, and "no timestamps".
    whole = len(opening) == (4 if multilingual else 2)
    for token in opening[2:3]:
        tasks |= {} if token is None or token in tasks.values() else {"transcribe": token}
    return Speech(
        no_timestamps=opening[-1] if whole else None,
        previous=named.get("<|startofprev|>"),
        tasks=tasks,
        task=next((task for task, token in tasks.items() if token in opening), None),
        latest_start=_USUAL_LATEST_START,
    )
