"""Classification: the best labels for a text, a recording or a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.tasks.candidates import sentences
from wgtorch.tasks.entailment import TEMPLATE, entailed
from wgtorch.tasks.listening import AudioTask
from wgtorch.tasks.looking import look
from wgtorch.tasks.rows import roles_of
from wgtorch.tasks.scores import Scores, chances, name_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Count, Shape
from wgtorch.tasks.text_task import TextTask


@dataclass(frozen=True)
class Label:
    label: str
    score: float


def ranked(
    labels: Sequence[str], scores: NDArray[Any], top: int | None, by: Any = None
) -> list[Label]:
    """The best first. Logits to sort them `by` tell apart the scores that round to 1."""
    best = np.argsort(-(scores if by is None else by), kind="stable")[:top].tolist()
    return [Label(name_of(labels, index), float(scores[index])) for index in best]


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
    pairs: bool = False
    """Whether it reads a pair of texts although no input says which text a token is from."""
    reranker: bool = False
    """Whether the command line takes its first text as a query, to pair with each other one."""
    cut_premise: Count | None = None
    """For an NLI model with `labels`: the tokens that a text is cut to, with its label."""

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return outputs[0][1] if len(outputs[0]) > 1 and set(outputs[0][2:]) <= {1} else None

    def run(
        self,
        session: Session,
        given: Any,
        *,
        top: int | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        multi_label: bool | None = None,
    ) -> list[Label]:
        chosen = {"labels": labels, "template": template, "multi_label": multi_label}
        if self.tokenizer or any(each is not None for each in chosen.values()):
            options = self.taken({"top": top, **chosen})
            return self.run_all(session, [given], **options)[0]  # type: ignore[no-any-return]
        if self.rate:
            logits = self.listen(session, self.clip(session, given))
        else:
            (logits,) = look(session, [given], lambda _, outputs: outputs[0])
        return self._best(session, logits, top)

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> Any:
        top, labels = options.get("top"), options.get("labels")
        if labels is not None:
            hypotheses = sentences(labels, options.get("template", TEMPLATE))
            apart = bool(options.get("multi_label"))
            found = entailed(self, session, items, hypotheses, apart=apart, cut_at=self.cut_premise)
            return [ranked(labels, scores, top) for scores in found]
        require(options.keys() <= {"top"}, "template and multi_label need labels")
        if self.tokenizer:
            return self.read(session, items, lambda logits, _: self._best(session, logits, top))
        if self.rate:
            return super().run_all(session, items, **options)
        return look(session, items, lambda _, outputs: self._best(session, outputs[0], top))

    def texts_of(self, session: Session, item: Any) -> tuple[str, ...]:
        if not isinstance(item, tuple):
            return super().texts_of(session, item)
        texts = len(item) == 2 and all(isinstance(each, str) for each in item)
        require(texts, "a tuple is a pair of two texts. Several inputs go in a list")
        require(
            self.pairs or "types" in roles_of(session.program),
            "this program has no token_type_ids to tell the texts of a pair apart. Export the "
            "model again, with --task pairs=true if it needs none",
        )
        return item

    def _best(self, session: Session, logits: NDArray[Any], top: int | None) -> list[Label]:
        scores = chances(logits.ravel(), self.scores)
        return ranked(session.labels, scores, 5 if top is None else top, logits.ravel())

    def rows(self, answer: list[Label]) -> list[tuple[str, ...]]:
        form = ".4g" if self.scores == "none" else ".1%"
        return [(format(each.score, form), each.label) for each in answer]
