"""A reader's best span, from transformers' own windows and its own choice of start and end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from wgtorch.errors import require
from wgtorch.exporter.check.answers.reference import Reference, Sample, difference
from wgtorch.exporter.check.answers.text import AWKWARD, own_words
from wgtorch.tasks.inputs.lengths import lengths_of
from wgtorch.tasks.question import Question

_CANDIDATES = 32
"""Ours, among which the library's best must be: scores that nearly tie come in any order."""


class QuestionReference(Reference):
    task: Question

    def samples(self) -> Iterator[Sample]:
        backend = self.task.tokenizer_in(self.session).backend
        question, short = own_words(backend, 2), own_words(backend, 6)
        contexts = {"a short context": short, **{n: f"{short} {t}" for n, t in AWKWARD.items()}}
        contexts["a context of several windows"] = own_words(backend, self._window * 5 // 4)
        yield from (Sample(name, (question, context)) for name, context in contexts.items())

    def found(self, sample: Sample) -> Any:
        spans = self.task.run(self.session, sample.given, top=_CANDIDATES)
        return {(span.start, span.end): span.score for span in spans}

    def expected(self, sample: Sample) -> Any:
        question, context = sample.given
        tokenizer = self.checkpoint.original
        # The tokenizers library aborts on an overlap that leaves a window nothing new.
        room = self._window - len(tokenizer(question, " ").input_ids)
        overlap = min(self.task.overlap, self._window // 2)
        require(overlap < room, "the question leaves too little of a window")
        windows = tokenizer(
            question,
            context,
            truncation="only_second",
            max_length=self._window,
            stride=overlap,
            return_overflowing_tokens=True,
        )
        whole, spans = tokenizer(question, context), []
        for number in range(len(windows.input_ids)):
            for first, last, score in self._best_tokens(windows, number):
                own = windows[number]
                start, end = own.offsets[first][0], own.offsets[last][1]
                if self.task.whole_words:
                    start = whole.word_to_chars(0, own.word_ids[first], sequence_index=1).start
                    end = whole.word_to_chars(0, own.word_ids[last], sequence_index=1).end
                if said := context[start:end].strip():
                    start = context.index(said, start)
                    spans.append((float(score), (start, start + len(said))))
        return max(spans)

    def difference(self, found: Any, expected: Any) -> str | None:
        score, place = expected
        if place not in found:
            return "no span of ours is its best, from {} to {}".format(*place)
        return difference([found[place] / score, max(found.values()) / score], [1.0, 1.0])

    @property
    def _window(self) -> int:
        return min(self.task.window, lengths_of(self.session.input.shape)[1][-1])

    def _best_tokens(self, windows: Any, number: int) -> Iterator[tuple[int, int, float]]:
        from transformers.pipelines.document_question_answering import select_starts_ends

        tokenizer = self.checkpoint.original
        inputs = {
            name: torch.tensor([windows[name][number]]) for name in tokenizer.model_input_names
        }
        outputs = self.module(**inputs)
        tokens = list(zip(windows.sequence_ids(number), windows.input_ids[number], strict=True))
        hidden = [text != 1 and token != tokenizer.cls_token_id for text, token in tokens]
        logits = outputs.start_logits.numpy(), outputs.end_logits.numpy()
        options = {"top_k": _CANDIDATES, "max_answer_len": self.task.longest}
        *best, _ = select_starts_ends(*logits, np.array(hidden, int), None, **options)
        for first, last, score in zip(*best, strict=True):
            if tokens[first][0] == tokens[last][0] == 1:
                yield first, last, score
