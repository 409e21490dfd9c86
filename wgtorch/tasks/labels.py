"""Classification: the best labels for a text, a recording or a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.tasks.listening import AudioTask
from wgtorch.tasks.looking import look
from wgtorch.tasks.rows import TextTask
from wgtorch.tasks.scores import Scores, chances, name_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape


@dataclass(frozen=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True, kw_only=True)
class Labels(TextTask, AudioTask):
    answer = "labels"
    output = "[batch, classes]"
    heads = (
        "ForSequenceClassification",
        "ForImageClassification",
        "ForImageClassificationWithTeacher",
    )

    scores: Scores | None = None

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return outputs[0][1] if len(outputs[0]) > 1 and set(outputs[0][2:]) <= {1} else None

    def run(self, session: Session, given: Any, *, top: int = 5) -> list[Label]:
        if self.tokenizer:
            logits, _ = self.read(session, given)
        elif self.rate:
            logits = self.listen(session, self.clip(session, given))
        else:
            (logits,) = look(session, [given], lambda _, outputs: outputs[0])
        return self._best(session, logits, top)

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> Any:
        if self.reads != "image":
            return super().run_all(session, items, **options)
        top = options.get("top", 5)
        return look(session, items, lambda _, outputs: self._best(session, outputs[0], top))

    def _best(self, session: Session, logits: NDArray[Any], top: int) -> list[Label]:
        scores = chances(logits.ravel(), self.scores)
        best = np.argsort(-logits.ravel(), kind="stable")[:top].tolist()
        return [Label(name_of(session.labels, index), float(scores[index])) for index in best]

    def rows(self, answer: list[Label]) -> list[tuple[str, ...]]:
        form = ".4g" if self.scores == "none" else ".1%"
        return [(format(each.score, form), each.label) for each in answer]
