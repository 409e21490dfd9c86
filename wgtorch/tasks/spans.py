"""Token classification: the spans of a text, such as named entities."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.scores import chances
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Index, Shape
from wgtorch.tasks.text import Tokenizer
from wgtorch.tasks.text_task import Row, TextTask

_OUTSIDE = "O"


@dataclass(frozen=True)
class Span:
    """`text` is the original's characters from `start` up to `end`."""

    label: str
    score: float
    text: str
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class Spans(TextTask):
    answer = "spans"
    output = "[batch, tokens, classes]"
    heads = ("ForTokenClassification",)
    needs_labels = True

    words: Literal["tokenizer", "transformers"] = "tokenizer"
    """Whose rule says where a word ends. Unless the tokenizer marks a word's later pieces, as
    WordPiece does, transformers ends one only at a space and before its `unknown_token`."""
    unknown_token: Index | None = None

    def check(self, program: Program | Model) -> None:
        self.require_tokenizer()
        whole = not (self.truncate or self.prompt)
        require(whole, "spans lie in the whole text as given: leave out truncate and prompt")
        super().check(program)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return outputs[0][2] if len(outputs[0]) == 3 and given[1:] == outputs[0][1:2] else None

    def run(self, session: Session, given: Any) -> Any:
        return self.run_all(session, [given])[0]

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> Any:
        return self.read(session, items, functools.partial(self._spans, session))

    def unpadded(self, output: NDArray[Any], row: Row) -> NDArray[Any]:
        return self.own_tokens(output, row)

    def rows(self, answer: list[Span]) -> list[tuple[str, ...]]:
        return [(f"{s.score:.1%}", s.label, s.text, f"{s.start}..{s.end}") for s in answer]

    def _spans(self, session: Session, logits: NDArray[Any], text: str) -> list[Span]:
        """A word has its first token's label. Words of one kind join, unless the later is `B-`."""
        scores = chances(logits, "softmax")
        groups: list[tuple[str, list[float], list[int]]] = []
        previous = None
        for at, opens, start, end in self._tokens(self.tokenizer_in(session), text):
            if opens or not groups:
                label = session.labels[scores[at].argmax()]
                kind = label[2:] if label.startswith(("B-", "I-")) else label
                if kind != previous or label.startswith("B-"):
                    # transformers drops any tag, such as the S- of a span of a single word.
                    name = label.split("-", 1)[-1] if self.words == "transformers" else kind
                    groups.append((name, [], [start, end]))
                groups[-1][1].append(scores[at].max())
                previous = kind
            groups[-1][2][1] = end
        spans = []
        for kind, found, (start, end) in groups:
            said = text[start:end].strip()  # Some tokenizers count the space before a word.
            if kind != _OUTSIDE and said:
                start = text.index(said, start)
                spans.append(Span(kind, float(np.mean(found)), said, start, start + len(said)))
        return spans

    def _tokens(self, tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, bool, int, int]]:
        """Each of the text's own: its index, whether it opens a word, its start and its end."""
        encoding = tokenizer.encoding(text)
        marks = getattr(tokenizer.backend.model, "continuing_subword_prefix", None)
        words, ids = encoding.word_ids, encoding.ids
        for at, (start, end) in enumerate(encoding.offsets):
            if words[at] is None:
                continue
            if self.words == "tokenizer":
                opens = at == 0 or words[at] != words[at - 1]
            elif marks:
                opens = len(tokenizer.backend.id_to_token(ids[at]) or "") == end - start
            else:
                opens = start == 0 or " " in text[start - 1 : start + 1]
            yield at, opens or ids[at] == self.unknown_token, start, end
