"""What the tasks on texts and recordings share: one input becomes a row of a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.lengths import holding, lengths_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Count, Index, Task
from wgtorch.tasks.text import Tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding


@dataclass(frozen=True, kw_only=True)
class TextTask(Task):
    """`tokenizer` is the text of a tokenizer.json."""

    tokenizer: str | None = None
    max_tokens: Count | None = None
    pad_token: Index = 0

    @property
    def reads(self) -> str:
        return "text" if self.tokenizer else super().reads

    def check(self, program: Program | Model) -> None:
        if self.tokenizer:
            roles_of(program)
        super().check(program)

    def require_tokenizer(self) -> None:
        require(self.tokenizer, f"the {self.answer} task needs a tokenizer: see --tokenizer")

    def read(
        self, session: Session, text: Any, *, scores: bool = True
    ) -> tuple[NDArray[Any], Encoding]:
        """The first output for a text, and its tokens."""
        require(isinstance(text, str), f"this model reads text, not {type(text).__name__}")
        tokenizer = session.kept(Tokenizer, generation.Tokenizing(self.tokenizer or ""))
        encoding = tokenizer.encoding(text)
        count, room = len(encoding), lengths_of(session.input.shape)[1][-1]
        room = min(room, self.max_tokens or room)
        require(count, "the text is empty")
        require(
            count <= room,
            f"the text has {count:,} tokens, and this model takes {room:,}: shorten or split it",
        )
        return _run_row(session, np.array(encoding.ids), self.pad_token, scores), encoding


def _run_row(session: Session, values: NDArray[Any], padding: int, scores: bool) -> NDArray[Any]:
    count = len(values)
    length = holding(lengths_of(session.input.shape)[1], count)
    rows = {
        "values": np.pad(values, (0, length - count), constant_values=padding),
        "mask": np.arange(length) < count,
        "zeros": np.zeros(length),
    }
    ports = zip(roles_of(session.program), session.program.inputs.values(), strict=True)
    return session.run(*(rows[role].astype(port.dtype) for role, port in ports), scores=scores)[0]


def roles_of(program: Program | Model) -> list[str]:
    """What fills each input of a model of text or audio: `values`, a `mask` of them, or `zeros`."""
    shapes, roles = program.input_shapes, list[str]()
    require(shapes, "this model takes no tensors")
    for name, shape in shapes.items():
        others = "mask" if "mask" in name else "zeros" if "type" in name else None
        role = others if roles else "values"
        require(
            role and len(shape) == 2 and shape == next(iter(shapes.values())),
            "a model of text or audio takes [batch, length], and then only inputs of that shape "
            f"with 'mask' or 'type' in their names, but this one takes {name}: {list(shape)}",
        )
        roles.append(str(role))
    return roles
