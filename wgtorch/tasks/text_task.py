"""What the tasks on texts share: texts become rows of tokens, and rows of like length a batch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from wgtorch.errors import require
from wgtorch.program.generation import Tokenizing
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.lengths import holding, lengths_of
from wgtorch.tasks.rows import roles_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Count, Index, Task, each_named
from wgtorch.tasks.text import Tokenizer

POOLING_MASK = "pooling_mask"
"""The name of an input that marks a text's tokens, but not its prompt's."""
_SPARE_TOKENS = 256
"""Padding that costs less than another run. A batch may have this and a quarter of its tokens."""


class Row(NamedTuple):
    """`types` says which text of a pair each token is from. The first `prompt` are the prompt's."""

    ids: NDArray[np.int32]
    types: NDArray[np.int8]
    prompt: int = 0


@dataclass(frozen=True, kw_only=True)
class TextTask(Task):
    tokenizer: str | None = None
    """The text of a tokenizer.json."""
    max_tokens: Count | None = None
    truncate: Literal["right", "left"] | None = None
    """The end at which a longer text is cut. Without one it is refused."""
    pad_token: Index = 0
    padding: Literal["right", "left", "none"] | None = None
    """Where it leaves the answer unchanged, as export found. Unstated, it goes on the right, and
    only as far as the program's length demands."""
    prompt: str = ""

    @property
    def reads(self) -> str:
        return "text" if self.tokenizer else super().reads

    def check(self, program: Program | Model) -> None:
        if self.tokenizer:
            roles_of(program)
        super().check(program)

    def require_tokenizer(self) -> None:
        require(self.tokenizer, f"the {self.answer} task needs a tokenizer: see --tokenizer")

    def tokenizer_in(self, session: Session) -> Tokenizer:
        tokenizer: Tokenizer = session.kept(Tokenizer, Tokenizing(self.tokenizer or ""))
        return tokenizer

    def texts_of(self, session: Session, item: Any) -> tuple[str, ...]:
        """One text, or for a task that takes them the two of a pair."""
        kind = "a pair" if isinstance(item, tuple) else type(item).__name__
        require(isinstance(item, str), f"this model reads text, not {kind}")
        return (item,)

    def read(
        self,
        session: Session,
        items: Sequence[Any],
        answer: Callable[[NDArray[Any], Any], Any],
        *,
        prompt: str | None = None,
        scores: bool = True,
    ) -> list[Any]:
        """`answer(output, item)` for each item. `output` is the first, without any padding."""
        rows = self.tokenised(session, items, prompt)
        answers: list[Any] = [None] * len(items)
        for at, (output,) in self.outputs(session, rows, scores=scores):
            answers[at] = answer(output, items[at])
        return answers

    def outputs(
        self, session: Session, rows: Sequence[Row], *, count: int = 1, scores: bool = True
    ) -> Iterator[tuple[int, list[NDArray[Any]]]]:
        """Each row's index and its first `count` outputs, without any padding, in any order."""
        session.tokens_read += sum(len(row.ids) for row in rows)
        plan = list(self.batched(session, rows))
        inputs = (self.inputs(session.program, rows[at], length) for at, length in plan)
        results = session.run_each(inputs, count=count, scores=scores)
        for (at, _), outputs in zip(plan, results, strict=True):
            yield at, [self.unpadded(output, rows[at]) for output in outputs]

    def require_paddable(self, lengths: range, count: int) -> None:
        require(
            self.padding != "none" or count in lengths,
            f"the text has {count:,} tokens, and padding it to {holding(lengths, count):,} "
            "would change this model's answer. Export it with a length that varies",
        )

    def tokenised(
        self, session: Session, items: Sequence[Any], prompt: str | None = None
    ) -> list[Row]:
        """Every refusal of an item is made here, before any of them runs."""
        tokenizer, lengths = self.tokenizer_in(session), lengths_of(session.input.shape)[1]
        prompt = self.prompt if prompt is None else prompt
        limit = min(lengths[-1], self.max_tokens or lengths[-1])
        # To cut a text shorter than its library would is to give another answer.
        side = self.truncate if limit == (self.max_tokens or limit) else None
        takes = f"and this model takes {limit:,}: shorten or split it"
        if self.truncate and not side:
            takes += f", or export with --size length=1..{self.max_tokens}"

        cut = 0

        def shortened(item: Any) -> tuple[str, ...]:
            first, *rest = self.texts_of(session, item)
            texts = (prompt + first, *rest)
            parts = tuple(tokenizer.enough(text, limit, side or "right") for text in texts)
            if parts == texts:
                return texts
            require(side, f"the text has far more than {limit:,} tokens, {takes}")
            # Where both of a pair are cut, the longer keeps the odd token.
            both = rest and all(2 * len(tokenizer.encoding(part)) > limit for part in parts)
            return texts if both else parts

        def row(texts: tuple[str, ...]) -> Row:
            nonlocal cut
            encoding: Encoding = next(encodings)
            if side and len(encoding) > limit:
                encoding, cut = tokenizer.truncated(texts, limit, side), cut + 1
            count = len(encoding)
            require(count, "the text is empty")
            require(count <= limit, f"the text has {count:,} tokens, {takes}")
            self.require_paddable(lengths, count)
            return Row(np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int8), skip)

        skip = tokenizer.length_as_prompt(prompt) if prompt else 0
        every = each_named(items, shortened)
        encodings = tokenizer.encodings(every)
        rows = each_named(every, row)
        if cut:
            session.truncated += cut
            which = f"{cut:,} of {len(items):,} texts" if items[1:] else "1 text"
            was = "were" if cut > 1 else "was"
            warnings.warn(f"{which} {was} cut to the model's {limit:,} tokens", stacklevel=2)
        return rows

    def batched(self, session: Session, rows: Sequence[Row]) -> Iterator[tuple[int, int]]:
        """Each row's index and the length to pad it to, with the longest first."""
        batches, lengths = lengths_of(session.input.shape)[:2]
        length = count = spare = 0
        for at in sorted(range(len(rows)), key=lambda at: -len(rows[at].ids)):
            own = holding(lengths, len(rows[at].ids))
            spare -= length - own - own // 4
            if not (self.padding in ("right", "left") and 0 < count < batches[-1] and spare >= 0):
                length, count, spare = own, 0, _SPARE_TOKENS + own // 4
            count += 1
            yield at, length

    def inputs(self, program: Program | Model, row: Row, length: int) -> list[NDArray[Any]]:
        """An array of this length for each input of the program."""
        count = len(row.ids)
        start = length - count if self.padding == "left" else 0
        arrays = []
        for role, (name, port) in zip(roles_of(program), program.inputs.items(), strict=True):
            array = np.full(length, self.pad_token if role == "values" else 0, port.dtype)
            own = array[start : start + count]
            own[:] = row.ids if role == "values" else 1 if role == "mask" else row.types
            own[: row.prompt if name == POOLING_MASK else 0] = 0
            arrays.append(array)
        return arrays

    def unpadded(self, output: NDArray[Any], row: Row) -> NDArray[Any]:
        """One item's output. A task whose output has an axis of tokens calls `own_tokens`."""
        return output

    def own_tokens(self, output: NDArray[Any], row: Row) -> NDArray[Any]:
        return output[-len(row.ids) :] if self.padding == "left" else output[: len(row.ids)]
