"""Token classification: the spans of a text, such as named entities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.rows import TextTask
from wgtorch.tasks.scores import chances
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape

if TYPE_CHECKING:
    from tokenizers import Encoding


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

    def check(self, program: Program | Model) -> None:
        self.require_tokenizer()
        super().check(program)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return outputs[0][2] if len(outputs[0]) == 3 and given[1:] == outputs[0][1:2] else None

    def run(self, session: Session, given: Any) -> list[Span]:
        logits, encoding = self.read(session, given)
        return find_spans(logits, session.labels, given, encoding)

    def rows(self, answer: list[Span]) -> list[tuple[str, ...]]:
        return [(f"{s.score:.1%}", s.label, s.text, f"{s.start}..{s.end}") for s in answer]


def find_spans(
    logits: NDArray[Any], labels: Sequence[str], text: str, encoding: Encoding
) -> list[Span]:
    """A word has its first token's label. Words of one kind join, unless the later is a `B-`."""
    scores = chances(logits, "softmax")
    groups: list[tuple[str, list[float], list[int]]] = []
    previous = None
    for row, word, (start, end) in zip(scores, encoding.word_ids, encoding.offsets, strict=False):
        if word is None:
            continue
        if word != previous:
            label = labels[row.argmax()]
            kind = label[2:] if label.startswith(("B-", "I-")) else label
            if not groups or groups[-1][0] != kind or label.startswith("B-"):
                groups.append((kind, [], [start, end]))
            groups[-1][1].append(row.max())
        groups[-1][2][1], previous = end, word
    spans = []
    for kind, found, (start, end) in groups:
        said = text[start:end].strip()  # Some tokenizers count the space before a word.
        if kind != _OUTSIDE and said:
            start = text.index(said, start)
            spans.append(Span(kind, float(np.mean(found)), said, start, start + len(said)))
    return spans
