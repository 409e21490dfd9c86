"""CLIP and its kin: pictures and texts as embeddings in one space, and labels by their nearness."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.candidates import sentences
from wgtorch.tasks.embedding import Embedding, unit
from wgtorch.tasks.labels import Labels, ranked
from wgtorch.tasks.looking import look, takes_a_picture
from wgtorch.tasks.rows import roles_of
from wgtorch.tasks.scores import chances
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape
from wgtorch.tasks.text_task import TextTask


@dataclass(frozen=True, kw_only=True)
class ZeroShot(TextTask):
    """A label's logit is `scale * cosine + bias`."""

    answer = "zero_shot"
    output = "[batch, width]"
    programs = {"vision": "image", "text": "text"}  # noqa: RUF012

    scale: float = 100
    bias: float = 0
    scores: Literal["softmax", "sigmoid"] = "softmax"
    template: str = "This is a photo of {}."

    @property
    def reads(self) -> str:
        return "image"

    def check(self, program: Program | Model) -> None:
        self.require_tokenizer()
        vision, text = self.require_programs(program).values()
        roles_of(text)
        require(takes_a_picture(vision.input_shapes), "the vision program takes no picture")
        widths = {each.tensor(n).shape[1:] for each in (vision, text) for n in each.output_ids[:1]}
        problem = f"both programs need a first output of {self.output}, with the same width"
        require([len(width) for width in widths] == [1], problem)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0

    def completed(self, given: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
        made_up = {"labels": ["a cat", "two dogs"], "template": "{}"}  # These fit any model.
        return options if options.get("labels") else {**options, **made_up}

    def run(
        self,
        session: Session,
        given: Any,
        *,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        top: int | None = None,
        embed: str | None = None,
    ) -> Any:
        options = {"labels": labels, "template": template, "top": top, "embed": embed}
        return self.run_all(session, [given], **self.taken(options))[0]

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> Any:
        labels, embed = options.get("labels"), options.get("embed")
        require(embed in (None, "text", "picture"), f"embed is 'text' or 'picture', not {embed!r}")
        if labels is None:
            require("template" not in options, "a template needs labels")
            require(
                embed or not any(isinstance(item, str) for item in items),
                "give labels=[...], or for an embedding say whether the string is a text or a "
                "file, with embed='text' or embed='picture'",
            )
            return (self._of_texts if embed == "text" else self._of_pictures)(session, items)
        require(embed is None, "give labels or embed, not both")
        texts = sentences(labels, options.get("template", self.template))
        latest = session.kept(_latest_labels)
        if latest.get("texts") != texts:
            with located("the labels, in their template"):
                vectors = np.array(self._of_texts(session, texts), float)
            latest |= {"vectors": vectors, "texts": texts}
        cosines = (latest["vectors"] @ each for each in self._of_pictures(session, items))
        logits = (self.scale * each + self.bias for each in cosines)
        return [ranked(labels, chances(x, self.scores), options.get("top"), x) for x in logits]

    def _of_texts(self, session: Session, texts: Sequence[Any]) -> list[NDArray[Any]]:
        return self.read(session.programs["text"], texts, lambda x, _: unit(x), scores=False)

    def _of_pictures(self, session: Session, pictures: Sequence[Any]) -> list[NDArray[Any]]:
        return look(session.programs["vision"], pictures, lambda _, x: unit(x[0]), scores=False)

    def gather(self, answers: list[Any]) -> Any:
        return np.array(answers) if answers and not isinstance(answers[0], list) else answers

    def as_json(self, answer: Any) -> Any:
        return (Labels() if isinstance(answer, list) else Embedding()).as_json(answer)

    def rows(self, answer: Any) -> list[tuple[str, ...]]:
        return (Labels() if isinstance(answer, list) else Embedding()).rows(answer)


def _latest_labels() -> dict[str, Any]:
    """Their sentences and embeddings, so that a stream of pictures reads them once."""
    return {}
