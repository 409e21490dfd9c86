"""Whisper's sequential decoding, as in transformers' `generate`.

The model hears one window, and says when each segment of its text starts and ends. The next window
starts where the last finished segment ended, so what the edge of a window cuts is heard again.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from wgtorch.errors import require
from wgtorch.program.generation import Generation, vocabulary_of
from wgtorch.program.messages import brief
from wgtorch.program.speech import Speech
from wgtorch.program.steps import ALIGNMENT, SOURCE
from wgtorch.tasks.inputs.audio import Recording, Samples
from wgtorch.tasks.inputs.lengths import lengths_of
from wgtorch.tasks.inputs.spectrogram import Spectrogram
from wgtorch.tasks.subtitles import Segment, clock
from wgtorch.tasks.words import UNSPACED, token_ends, words_of

if TYPE_CHECKING:
    from wgtorch.tasks.generation.generator import Generator

_STRIDE = 2
"""Frames from one timestamp to the next, and to each of the encoder's."""
_TIMESTAMPS = ("segment", "word")


@dataclass(frozen=True)
class Request:
    """A null in the `opening` is a language to detect. `prompt` is an earlier text."""

    opening: list[int | None]
    prompt: list[int]
    timestamps: str | None
    settings: dict[str, Any]


class _Span(NamedTuple):
    """Tokens, with their timestamps, that were heard from one frame to another."""

    start: int
    end: int
    tokens: list[int]
    edges: Sequence[int] = ()
    """Where words are timed: the frame at which the first token starts, and each one ends."""
    spaced: bool = True


class Dictation:
    """`outcome` sums those of the last recording's windows. Its `stop` is `end` if none was cut.

    `filters` runs the spectrogram's program, whose frames have `size` samples and are `hop` apart.
    """

    def __init__(
        self, generator: Generator, filters: Callable[..., Any], size: int, hop: int
    ) -> None:
        from wgtorch.tasks.generation.codec import Codec

        self._generator, self._filters, self._size, self._hop = generator, filters, size, hop
        self._facts = facts = Generation.of(generator.program)
        assert facts.tokenizer is not None
        self._speech = facts.speech or Speech()
        self._codec = Codec(facts.tokenizer, generator.context)
        self._width = lengths_of(generator.program.input_shapes[SOURCE])[2][-1]
        count, last = vocabulary_of(generator.program), self._speech.no_timestamps
        self._zero = count if last is None else last + 1
        self._tells_time = self._speech.has_timestamps(count)
        self._memory = generator.context // 2 - 1
        """The most tokens of earlier text that a window is shown."""
        self.outcome = generator.outcome

    def request(
        self,
        language: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        timestamps: str | None = None,
        **settings: Any,
    ) -> Request:
        """Checked before a recording is read. `settings` are the generator's, for each window."""
        facts = self._facts
        opening = self._speech.opening(facts.opening, facts.languages, language, task)
        known = timestamps is None or (isinstance(timestamps, str) and timestamps in _TIMESTAMPS)
        require(known, f"timestamps must be 'segment' or 'word', not {brief(timestamps)}")
        require(self._tells_time or not timestamps, "this model has no tokens for timestamps")
        require(
            timestamps != "word" or ALIGNMENT in self._generator.program.outputs,
            "this program cannot time words: export it again, from a checkpoint whose "
            "generation_config has alignment_heads. Its segments do have timestamps",
        )
        require(
            isinstance(prompt, str | None), f"the prompt is a text, not {type(prompt).__name__}"
        )
        earlier = self._earlier(prompt.strip()) if prompt and prompt.strip() else []
        return Request(opening, earlier, timestamps, settings)

    def text(self, recording: Recording, request: Request) -> Iterator[str]:
        """In pieces, as the windows are done, with no space at either end."""
        spans, space = self._spans(recording, request), None
        for piece in self._codec.decode(t for span in spans for t in span.tokens if t < self._zero):
            piece = piece.lstrip() if space is None else space + piece
            if piece:
                space = piece[len(piece.rstrip()) :]
                yield piece.rstrip()

    def segments(self, recording: Recording, request: Request) -> Iterator[Segment]:
        """Or words, if the request is for those. They keep the spaces between them."""
        for span in self._spans(recording, request):
            if request.timestamps == "word":
                words = words_of(span.tokens, self._decode, spaced=span.spaced)
                timed = [(span.edges[w.first], span.edges[w.last + 1], w.text) for w in words]
            else:
                said = self._codec.decode(t for t in span.tokens if t < self._zero)
                timed = [(span.start, span.end, "".join(said))]
            for start, end, text in timed:
                yield Segment(
                    start * self._hop / recording.rate, end * self._hop / recording.rate, text
                )

    def _earlier(self, prompt: str) -> list[int]:
        require(self._speech.previous is not None, "this model has no token to open a prompt with")
        tokens = self._codec.encode(f" {prompt}", special=False)
        require(
            max(tokens, default=0) < min(self._facts.end_tokens, default=self._zero),
            "the prompt holds one of the model's control tokens: give it plain text",
        )
        require(
            len(tokens) <= self._memory,
            f"the prompt has {len(tokens):,} tokens, and this model takes {self._memory}: "
            "shorten it",
        )
        return tokens

    def _decode(self, tokens: Sequence[int]) -> str:
        """An unfinished character shows as U+FFFD."""
        return str(self._codec.tokenizer.backend.decode([t for t in tokens if t < self._zero]))

    def _is_spaced(self, opening: Sequence[int | None]) -> bool:
        """Whether the text's language is written with spaces. A translation is in English."""
        unspaced = {self._facts.languages.get(code, -1) for code in UNSPACED}
        return unspaced.isdisjoint(opening) or self._speech.tasks.get("translate") in opening

    def _spans(self, recording: Recording, request: Request) -> Iterator[_Span]:
        facts, speech, width = self._facts, self._speech, self._width
        long = len(recording) // self._hop > width
        require(
            self._tells_time or not long,
            f"the recording lasts {len(recording) / recording.rate:,.1f} s. Past "
            f"{width * self._hop / recording.rate:.1f} s this model needs tokens for timestamps, "
            "and it has none: split the recording",
        )
        spectrogram = Spectrogram(recording, self._filters, self._size, self._hop, width)
        begun = min(-(-len(recording) // self._hop), spectrogram.frames)
        opening, earlier, seek = request.opening, request.prompt, 0
        if (long or request.timestamps) and opening[-1] == speech.no_timestamps:
            opening = opening[:-1]
        # transformers adds each window's prompt to max_length. The facts have the usual one in it.
        longest = facts.settings.max_length and facts.settings.max_length - len(facts.opening)
        while seek < spectrogram.frames:
            shown = [*([speech.previous, *earlier] if earlier else []), *opening]
            longest = longest and longest + min(len(shown), self._memory)
            settings = request.settings | {"opening": shown, "max_length": longest}
            scores: list[Any] = []
            settings |= {"on_alignment": scores.append} if request.timestamps == "word" else {}
            tokens = self._heard(spectrogram.window(seek), settings, first=not seek)
            outcome, room = self._generator.outcome, min(spectrogram.frames - seek, width)
            opening = [facts.languages[outcome.language or ""] if t is None else t for t in opening]
            sounding = min(room, max(len(recording) // self._hop - seek, 0))
            spans, finished = self._split(tokens, sounding)
            if not finished and outcome.stop != "end":
                self._report_cut(seek * self._hop / recording.rate)
            ends = token_ends(scores, (begun - seek) // _STRIDE, speech.smoothing)
            edges, spaced = [seek + _STRIDE * at for at in (0, *ends)], self._is_spaced(opening)
            for span in spans:
                yield _Span(seek + span.start, seek + span.end, span.tokens, edges, spaced)
                edges = edges[len(span.tokens) :]
                if speech.conditioned and speech.previous is not None:
                    earlier = (earlier + span.tokens)[-self._memory :]
            seek += finished or room

    def _heard(self, window: Samples, settings: dict[str, Any], first: bool) -> list[int]:
        generator, tokens = self._generator, []
        for token in generator.generate(window, **settings):
            tokens += [] if token in self._facts.end_tokens else [token]
            if generator.outcome.stop:  # Only here is it known whether a full context loses words.
                break
        if first:
            self.outcome = replace(generator.outcome, stop="end")
        else:
            self.outcome.new_tokens += generator.outcome.new_tokens
            self.outcome.seconds += generator.outcome.seconds
        return tokens

    def _split(self, tokens: Sequence[int], frames: int) -> tuple[list[_Span], int]:
        """A window's segments, and the frame from which it must be heard again, or else 0."""
        times = [_STRIDE * (token - self._zero) for token in tokens]
        timed = [time >= 0 for time in times]
        ends = [at for at in range(1, len(tokens)) if timed[at - 1] and timed[at]]
        closed = timed[-2:] == [False, True]
        if not ends:
            start = max(times[0], 0) if tokens else 0
            end = max(times, default=0)
            return [_Span(start, end if end > start else max(frames, start), [*tokens])], 0
        spans = [
            _Span(max(times[start], 0), times[end - 1], [*tokens[start:end]])
            for start, end in itertools.pairwise([0, *ends, *([len(tokens)] if closed else [])])
        ]
        return spans, 0 if closed else spans[-1].end

    def _report_cut(self, seconds: float) -> None:
        self.outcome.stop = self._generator.outcome.stop
        if self.outcome.stop == "context":
            warnings.warn(
                f"the text of the window at {clock(seconds)} is cut off, because the context of "
                f"{self._generator.context:,} tokens is full",
                stacklevel=2,
            )
