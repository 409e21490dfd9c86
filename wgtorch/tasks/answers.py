"""From a model's numbers to labels, spans and embeddings. demo/answers.js does the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.program.task import Task

if TYPE_CHECKING:
    from tokenizers import Encoding

_OUTSIDE = "O"


@dataclass(frozen=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True)
class Span:
    """`text` is the original's characters from `start` up to `end`."""

    label: str
    score: float
    text: str
    start: int
    end: int


def name_of(labels: Sequence[str], index: int) -> str:
    return labels[index] if labels else f"class {index}"


def chances(logits: NDArray[Any], scores: str | None) -> NDArray[Any]:
    """Along the last axis. Where no function is recorded, probabilities are left as they are."""
    values = logits.astype(np.float64)
    if scores is None:
        lone = values.size == 1
        whole = values.max() <= 1 if lone else math.isclose(values.sum(), 1, abs_tol=1e-2)
        scores = "none" if whole and values.min() >= 0 else "sigmoid" if lone else "softmax"
    if scores == "none":
        return values
    if scores == "sigmoid":
        return np.exp(-np.logaddexp(-values, 0))
    return np.exp(values - np.logaddexp.reduce(values, -1, keepdims=True))


def top_labels(logits: NDArray[Any], task: Task, labels: Sequence[str], count: int) -> list[Label]:
    scores = chances(logits.ravel(), task.scores)
    best = np.argsort(-logits.ravel(), kind="stable")[:count].tolist()
    return [Label(name_of(labels, index), float(scores[index])) for index in best]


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


def pooled(states: NDArray[Any], task: Task, count: int) -> NDArray[np.float32]:
    """One vector from the states of a text's `count` tokens."""
    vector = states.astype(np.float64)
    if task.pooling != "none":
        own = vector[:count]
        choices = {"mean": own.mean(0), "max": own.max(0), "first": own[0], "last": own[-1]}
        vector = choices[task.pooling]
    return (unit(vector) if task.normalise else vector).astype(np.float32)


def unit(vectors: NDArray[Any]) -> NDArray[Any]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)  # type: ignore[no-any-return]
