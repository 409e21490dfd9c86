"""Extractive question answering: the spans of a context that answer a question."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from tokenizers import Encoding

from wgtorch.errors import require
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.lengths import lengths_of
from wgtorch.tasks.scores import chances
from wgtorch.tasks.session import Session
from wgtorch.tasks.spans import Span, Spans
from wgtorch.tasks.task import Count, Index, Shape, each_named
from wgtorch.tasks.text_task import Row, TextTask


class _Window(NamedTuple):
    """From `first` on, the row has a token of the context for each of the `places` in it."""

    row: Row
    first: int
    places: Sequence[tuple[int, int]]


@dataclass(frozen=True, kw_only=True)
class Question(TextTask):
    answer = "question"
    output = "[batch, tokens], for an answer's start, and a second like it for its end"
    heads = ("ForQuestionAnswering",)

    window: Count = 384
    """The most tokens of one run, the question's among them."""
    overlap: Index = 128
    longest: Count = 15
    """The most tokens of an answer."""
    whole_words: bool = True
    null_token: Index | None = None
    """Where a model points in a window that has no answer, which lowers that window's scores."""

    def check(self, program: Program | Model) -> None:
        self.require_tokenizer()
        whole = not (self.truncate or self.prompt)
        require(whole, "an answer lies in the whole context: leave out truncate and prompt")
        super().check(program)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0 if outputs == (given, given) else None

    def run(self, session: Session, given: Any, *, top: int = 5) -> Any:
        return self.run_all(session, [given], top=top)[0]

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> Any:
        top = options.get("top", 5)
        every = each_named(items, lambda item: self._windows(session, item))
        windows = [(number, window) for number, own in enumerate(every) for window in own]
        # A span that two windows share has the better of its scores.
        found: list[dict[Any, float]] = [{} for _ in items]
        for at, logits in self.outputs(session, [window.row for _, window in windows], count=2):
            number, window = windows[at]
            seen = set[tuple[int, int]]()
            for score, place in self._candidates(window, logits, items[number][1]):
                if len(seen) == top:
                    break
                seen.add(place)
                found[number][place] = max(score, found[number].get(place, 0))
        return [
            [
                Span("answer", own[start, end], context[start:end], start, end)
                for start, end in sorted(own, key=lambda place: (-own[place], place))[:top]
            ]
            for own, (_, context) in zip(found, items, strict=True)
        ]

    def tokenised(
        self, session: Session, items: Sequence[Any], prompt: str | None = None
    ) -> list[Row]:
        return [window.row for item in items for window in self._windows(session, item)]

    def unpadded(self, output: NDArray[Any], row: Row) -> NDArray[Any]:
        return self.own_tokens(output, row)

    def rows(self, answer: list[Span]) -> list[tuple[str, ...]]:
        return [(score, *rest) for score, _, *rest in Spans().rows(answer)]

    def _windows(self, session: Session, item: Any) -> list[_Window]:
        is_pair = isinstance(item, tuple) and [isinstance(each, str) for each in item] == [True] * 2
        require(is_pair, "this model reads a pair of texts: a question and its context")
        require(item[0].strip(), "the question is empty")
        tokenizer, lengths = self.tokenizer_in(session), lengths_of(session.input.shape)[1]
        size = min(self.window, lengths[-1], self.max_tokens or self.window)
        encoding = tokenizer.pair(tokenizer.enough(item[0], size), item[1])
        own = [at for at, text in enumerate(encoding.sequence_ids) if text == 1]
        require(own, "the context is empty")
        room = size - (len(encoding) - len(own))
        require(room > 0, f"the question leaves no room for a context in {size:,} tokens")
        overlap = min(self.overlap, size // 2)
        overlap = overlap if overlap < room else room // 2
        ids, types = np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int8)
        first, places, windows = own[0], self._places(encoding, own), []
        for start in range(0, max(len(own) - overlap, 1), room - overlap):
            kept = np.r_[:first, own[start : start + room], own[-1] + 1 : len(ids)]
            self.require_paddable(lengths, len(kept))
            windows.append(
                _Window(Row(ids[kept], types[kept]), first, places[start : start + room])
            )
        return windows

    def _places(self, encoding: Encoding, own: Sequence[int]) -> list[tuple[int, int]]:
        """Where each of these tokens starts and ends in its text, or else its word does."""
        offsets = encoding.offsets
        words = encoding.word_ids if self.whole_words else range(len(offsets))
        starts = {words[at]: offsets[at][0] for at in reversed(own)}
        ends = {words[at]: offsets[at][1] for at in own}
        return [(starts[words[at]], ends[words[at]]) for at in own]

    def _candidates(
        self, window: _Window, logits: Sequence[NDArray[Any]], context: str
    ) -> Iterator[tuple[float, tuple[int, int]]]:
        """Best first. A score is the chance of the start times that of the end."""
        row, first, places = window
        count, longest = len(places), min(self.longest, len(places))
        nulls = np.flatnonzero(row.ids == self.null_token)
        rivals = np.r_[first : first + count, nulls[(nulls < first) | (nulls >= first + count)]]
        starts, ends = (chances(each[rivals], "softmax")[:count] for each in logits)
        scores = starts[:, None] * sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
        for at in np.argsort(-scores, axis=None, kind="stable").tolist():
            token, further = divmod(at, longest)
            if token + further < count:
                start, end = places[token][0], places[token + further][1]
                if said := context[start:end].strip():  # Some tokenizers count a word's space.
                    start = context.index(said, start)
                    yield float(scores.flat[at]), (start, start + len(said))
