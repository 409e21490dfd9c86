"""Sentence embeddings: one vector for a text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.rows import TextTask
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape


@dataclass(frozen=True, kw_only=True)
class Embedding(TextTask):
    answer = "embedding"
    output = "[batch, tokens, width], or [batch, width] with pooling=none"

    pooling: Literal["mean", "first", "last", "max", "none"] = "mean"
    normalise: bool = False

    def check(self, program: Program | Model) -> None:
        self.require_tokenizer()
        super().check(program)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        if self.pooling == "none":
            return 0 if len(outputs[0]) == 2 else None
        return 0 if len(outputs[0]) == 3 and given[1:] == outputs[0][1:2] else None

    def run(self, session: Session, given: Any) -> NDArray[np.float32]:
        states, encoding = self.read(session, given, scores=False)
        vector = states.astype(np.float64)
        if self.pooling != "none":
            own = vector[: len(encoding)]
            choices = {"mean": own.mean(0), "max": own.max(0), "first": own[0], "last": own[-1]}
            vector = choices[self.pooling]
        return (unit(vector) if self.normalise else vector).astype(np.float32)

    def gather(self, answers: list[Any]) -> NDArray[Any]:
        return np.array(answers)

    def as_json(self, answer: NDArray[Any]) -> Any:
        return answer.tolist()

    def rows(self, answer: NDArray[Any]) -> list[tuple[str, ...]]:
        start = " ".join(f"{number:.4f}" for number in answer[:6])
        return [(f"{len(answer)} numbers: {start} ... (--json or -o gives them all)",)]


def unit(vectors: NDArray[Any]) -> NDArray[Any]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)  # type: ignore[no-any-return]
