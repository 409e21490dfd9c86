"""Sentence embeddings: one vector for a text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape
from wgtorch.tasks.text_task import Row, TextTask

_POOLINGS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.max(0),
    "first": lambda states: states[0],
    "last": lambda states: states[-1],
    "none": lambda vector: vector,
}


@dataclass(frozen=True, kw_only=True)
class Embedding(TextTask):
    answer = "embedding"
    output = "[batch, tokens, width], or [batch, width] with pooling=none"

    pooling: Literal["mean", "first", "last", "max", "none"] = "mean"
    normalise: bool = False
    prompts: dict[str, str] | None = None
    """Those that `prompt_name` chooses from, in place of `prompt`."""

    def check(self, program: Program | Model) -> None:
        self.require_tokenizer()
        super().check(program)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        if self.pooling == "none":
            return 0 if len(outputs[0]) == 2 else None
        return 0 if len(outputs[0]) == 3 and given[1:] == outputs[0][1:2] else None

    def run(
        self,
        session: Session,
        given: Any,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Any:
        return self.run_all(session, [given], prompt=prompt, prompt_name=prompt_name)[0]

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> Any:
        return self.read(session, items, self._vector, prompt=self.chosen(**options), scores=False)

    def chosen(self, prompt: Any = None, prompt_name: Any = None) -> str | None:
        """The prompt that a call asks for, if any."""
        require(isinstance(prompt, str | None), f"prompt must be text, not {prompt!r}")
        if prompt_name is None:
            return prompt  # type: ignore[no-any-return]
        require(prompt is None, "give a prompt or a prompt's name, not both")
        prompts = self.prompts or {}
        problem = (
            f"there is no prompt called {prompt_name!r}: it has {', '.join(prompts) or 'none'}"
        )
        require(prompt_name in list(prompts), problem)
        return prompts[prompt_name]

    def unpadded(self, output: NDArray[Any], row: Row) -> NDArray[Any]:
        return output if self.pooling == "none" else self.own_tokens(output, row)

    def _vector(self, output: NDArray[Any], item: Any) -> NDArray[np.float32]:
        vector = _POOLINGS[self.pooling](output.astype(np.float64))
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
