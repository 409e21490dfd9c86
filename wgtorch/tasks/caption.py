"""Picture to text, by a vision encoder-decoder: a caption, or the words that a picture shows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.steps import encodes_pictures
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape, Task


@dataclass(frozen=True, kw_only=True)
class Caption(Task):
    answer = "caption"
    output = "a generator's logits"

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return None

    def check(self, program: Program | Model) -> None:
        require(
            generation.generates(program)
            and encodes_pictures(program)
            and generation.Generation.of(program).tokenizer,
            "the caption task needs a generator with a tokenizer, whose encoder takes a picture: "
            "export the model with --generate",
        )

    def run(self, session: Session, given: Any, max_new_tokens: int | None = None) -> str:
        return "".join(session.engine.complete(given, max_new_tokens=max_new_tokens))

    def as_json(self, answer: str) -> Any:
        return answer

    def rows(self, answer: str) -> list[tuple[str, ...]]:
        return [(answer,)]
