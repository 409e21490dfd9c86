"""Image features: one vector for a picture, from a model with no head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from wgtorch.tasks.looking import look
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Shape, Task


@dataclass(frozen=True, kw_only=True)
class Features(Task):
    answer = "features"
    output = "[batch, width], or with pooled=1 a second output of that shape"

    pooled: Annotated[int, msgspec.Meta(ge=0, le=1)] = 0
    """Which output is the vector. transformers gives its `pooler_output` second."""

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        shape = outputs[self.pooled] if self.pooled < len(outputs) else ()
        return 0 if len(shape) > 1 and set(shape[2:]) <= {1} else None

    def run(self, session: Session, given: Any) -> NDArray[np.float32]:
        return self.run_all(session, [given])[0]

    def run_all(self, session: Session, items: Sequence[Any], **_: Any) -> list[NDArray[Any]]:
        def vector(_: object, outputs: list[NDArray[Any]]) -> NDArray[Any]:
            return outputs[-1].astype(np.float32).ravel()

        return look(session, items, vector, count=self.pooled + 1, scores=False)

    def gather(self, answers: list[Any]) -> NDArray[Any]:
        return np.array(answers)

    def as_json(self, answer: NDArray[Any]) -> Any:
        return answer.tolist()
