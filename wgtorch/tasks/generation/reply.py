"""`Reply`: the tokens of one request as they arrive, and all that is read from them."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from wgtorch.tasks.generation.calls import Call
from wgtorch.tasks.generation.codec import Codec
from wgtorch.tasks.generation.decoding import Outcome
from wgtorch.tasks.generation.detokenising import Cleaner, Stopper
from wgtorch.tasks.generation.markers import Format, Piece, Splitter

Item = TypeVar("Item", int, str)


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model itself, before any setting, bias or schema.

    `top` has the likeliest tokens at its place, best first. With no tokenizer, `text` is None.
    """

    token: int
    text: str | None
    logprob: float
    top: tuple[Logprob, ...] = ()


class Reader:
    """From tokens to pieces of a reply. Those for which `is_silent` holds have no text."""

    def __init__(
        self,
        codec: Codec,
        format: Format,
        stops: Sequence[str],
        after: Sequence[int],
        is_silent: Callable[[int], bool],
    ) -> None:
        self._special, self._stops, self._is_silent = codec.special_tokens, stops, is_silent
        self._detokenizer, self._splitter = codec.detokenizer(after), Splitter(format)
        self._cleaner = Cleaner(codec.facts.clean_up_spaces and not format.constrained)
        self._stopper, self.stopped = Stopper(stops), False
        if format.constrained:  # A grammar does not finish the prompt's last character.
            self._detokenizer.drop_unfinished()

    def push(self, token: int | None) -> list[Piece]:
        """None is the end."""
        if self.stopped or (token is not None and self._is_silent(token)):
            return []
        special = self._special.get(token, "") if token is not None else ""
        last = token is None or special in self._stops
        text = "" if token is None or special else self._detokenizer.push(token)
        if special and not last and self._splitter.heeds(special):
            text = special
            self._detokenizer.drop_unfinished()
        split = self._splitter.push(text, last=last)
        pieces = []
        for kind, value in [*split, Piece("text", "")]:
            if kind == "text":  # Only the last is empty.
                ends = last and not value
                value = self._stopper.push(self._cleaner.push(value, last=ends), last=ends)
            pieces += [Piece(kind, value)] if value else []
        self.stopped = self._stopper.stopped or (last and token is not None)
        return pieces


class Reply(Generic[Item]):
    """What `generate`, `complete` and `chat` return. A loop over it streams ids, or the answer.

    If no loop has begun, reading a property first runs the reply to its end. Once one has, the
    properties hold what has arrived so far.

    Attributes:
        outcome: The counts of tokens, the speed, and why it stopped.
    """

    def __init__(
        self,
        source: Generator[int, None, None],
        outcome: Outcome,
        reader: Reader | Callable[[], Reader],
        logprob: Callable[[int, int], Logprob] | None,
        gives_text: bool,
        cancel: Callable[[], None],
    ) -> None:
        self.outcome, self._cancel = outcome, cancel
        self._source, self._new_reader, self._logprob = source, reader, logprob
        self._tokens, self._texts = list[int](), list[str]()
        self._pieces, self._logprobs = list[Piece](), list[Logprob]()
        self._items: list[Any] = self._texts if gives_text else self._tokens
        self._reader = reader if isinstance(reader, Reader) else None
        self._given, self._begun, self._ended, self._began = 0, False, False, 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        self._begun = True
        while self._given == len(self._items):
            if not self._advance():
                raise StopIteration
        self._given += 1
        return self._items[self._given - 1]  # type: ignore[no-any-return]

    def pieces(self) -> Iterator[list[Piece]]:
        """Stream all of it: for each step, the `(kind, value)` pairs that the step completed.

        The kind is `"text"`, `"reasoning"` or `"call"`.
        """
        self._begun = True
        self._read()
        return self._steps()

    def _steps(self) -> Iterator[list[Piece]]:
        given = 0
        while given < len(self._pieces) or self._advance():
            pieces, given = self._pieces[given:], len(self._pieces)
            yield pieces

    def finish(self) -> Self:
        """Run it to its end."""
        while self._advance():
            pass
        return self

    def close(self) -> None:
        """Leave it where it is, so that another reply can take its place."""
        self._source.close()
        if not self._ended:
            self._ended = True
            self._keep(None)

    def cancel(self) -> None:
        """Stop its work from any thread, even within its prompt. Its reader gets an error."""
        self._cancel()

    @property
    def tokens(self) -> list[int]:
        """Every id, with those of the reasoning, of a stop string and of the end token."""
        return list(self._settled()._tokens)

    @property
    def text(self) -> str:
        """The answer, without reasoning, tool calls or a stop string."""
        return "".join(self._all("text"))

    @property
    def reasoning(self) -> str:
        """What the model thought before it answered, if anything."""
        return "".join(self._all("reasoning"))

    @property
    def tool_calls(self) -> list[Call]:
        """Each is `{"id": ..., "type": "function", "function": {"name", "arguments"}}`."""
        return self._all("call")

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}

    @property
    def logprobs(self) -> list[Logprob] | None:
        """One for each of the `tokens`, if the request asked for them."""
        if self._logprob is None:
            return None
        for at in range(len(self._logprobs), len(self._settled()._tokens)):
            self._logprobs.append(self._logprob(at, self._tokens[at]))
        return self._logprobs

    def _settled(self) -> Self:
        return self if self._begun else self.finish()

    def _all(self, kind: str) -> list[Any]:
        self._read()
        return [piece.value for piece in self._settled()._pieces if piece.kind == kind]

    def _read(self) -> None:
        """A stream of ids becomes text only once that is asked for."""
        if self._reader is None and not isinstance(self._new_reader, Reader):
            self._reader = self._new_reader()
            for token in [*self._tokens, *[None] * self._ended]:
                self._keep(token)

    def _advance(self) -> bool:
        if self._ended:
            return False
        outcome, self._began = self.outcome, self._began or time.perf_counter()
        token = next(self._source, None)
        self._ended = token is None
        if token is not None:
            outcome.new_tokens += 1
            outcome.seconds = time.perf_counter() - self._began
            outcome.first_token_seconds = outcome.first_token_seconds or outcome.seconds
        elif outcome.stop == "context":
            full = f"the context of {outcome.prompt_tokens + outcome.new_tokens:,} tokens is full"
            warnings.warn(f"the text is cut off, because {full}", stacklevel=3)
        self._tokens += [] if token is None else [token]
        self._keep(token)
        if self._reader and self._reader.stopped:
            outcome.stop = "stop"
            self.close()
        return True

    def _keep(self, token: int | None) -> None:
        pieces = self._reader.push(token) if self._reader else []
        self._pieces += pieces
        self._texts += [value for kind, value in pieces if kind == "text"]
