"""Speech recognition: one text from the windows of a recording."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.generation import SOURCE, Generation
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.audio import Mel, Samples, load_audio, log_mel, windows
from wgtorch.tasks.inputs.lengths import example, holding, lengths_of
from wgtorch.tasks.rows import AudioTask
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Count, Index, Shape
from wgtorch.tasks.text import Tokenizer

if TYPE_CHECKING:
    from wgtorch.tasks.generation import Generator, Outcome


@dataclass(frozen=True, kw_only=True)
class Transcript(AudioTask):
    answer = "transcript"
    output = "[batch, frames, classes]"
    heads = ("ForCTC",)
    needs_labels = True

    hop: Count | None = None
    blank: Index = 0
    separator: str = "|"
    mel: Mel | None = None

    def check(self, program: Program | Model) -> None:
        require(self.rate, "the transcript task needs a sample rate, as in rate=16000")
        if generation.generates(program):
            self._check_generator(program)
            return
        require(self.mel is None, "only a generator reads a spectrogram: export with --generate")
        super().check(program)

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return outputs[0][2] if len(outputs[0]) == 3 else None

    def run(self, session: Session, given: Any, *, language: str | None = None) -> str:
        require(self.mel or language is None, "this model takes no language")
        samples = load_audio(given, self.rate or 0)
        if self.mel:
            return "".join(dictated(session.engine, self, samples, language=language))
        return spelled(session.program, self, samples, functools.partial(self.listen, session))

    def as_json(self, answer: str) -> Any:
        return answer

    def rows(self, answer: str) -> list[tuple[str, ...]]:
        return [(answer,)]

    def first_window(self, path: os.PathLike[str], shape: Shape) -> Samples:
        if self.mel is None:
            return super().first_window(path, shape)
        frames, hop = lengths_of(shape)[-1][-1], self.hop or 1
        return log_mel(self.opening(path, frames * hop), self.mel, hop, frames)[None]

    def hop_in(self, program: Program | Model) -> int:
        """Samples from one frame to the next."""
        samples = example(next(iter(program.input_shapes.values())))[1]
        frames = example(next(iter(program.outputs.values())).shape)[1]
        return self.hop or max(round(samples / frames), 1)

    def _check_generator(self, program: Program) -> None:
        shape = program.input_shapes.get(generation.SOURCE, ())
        mel, tokenizer = self.mel, generation.Generation.of(program).tokenizer
        require(
            mel and self.hop and tokenizer and shape[1:-1] == (len(mel.filters),),
            "a generator's task is a transcript, for which it needs a tokenizer, a hop, and a mel "
            "filter for each row of its encoder's input",
        )
        assert mel is not None
        inside = all(first + len(weights) <= mel.window // 2 + 1 for first, weights in mel.filters)
        require(inside, f"a mel filter lies outside the spectrum of a window of {mel.window}")


def spelled(
    program: Program | Model,
    task: Transcript,
    samples: Samples,
    score: Callable[[Samples], NDArray[Any]],
) -> str:
    """For a model that scores each frame's letters (CTC). Repeats are one, and blanks none."""
    hop, lengths = task.hop_in(program), lengths_of(next(iter(program.input_shapes.values())))[1]
    letters: list[int] = []
    for window in windows(samples, lengths[-1], hop):
        count = len(window.samples)
        frames = max(round(count / hop), 1)
        first, spare = (round(n / count * frames) for n in (window.before, window.after))
        padded = holding(lengths, count) > count
        end = frames - spare if spare or padded else None
        letters += score(window.samples).argmax(-1)[first:end].tolist()
    labels = program.metadata["labels"]
    kept = (labels[letter] for letter, _ in itertools.groupby(letters) if letter != task.blank)
    return "".join(kept).replace(task.separator, " ").strip()


def dictated(
    generator: Generator, task: Transcript, samples: Samples, **settings: Any
) -> Iterator[str]:
    """For a model that writes tokens: pieces of the text, each once no window can change it."""
    from wgtorch.tasks.generation.detokenising import stream

    facts = Generation.of(generator.program)
    assert facts.tokenizer is not None
    tokens = _joined(generator, task, samples, facts.end_tokens, settings)
    pieces = itertools.dropwhile(str.isspace, stream(Tokenizer(facts.tokenizer), tokens))
    yield next(pieces, "").lstrip()
    yield from pieces


def _joined(
    generator: Generator, task: Transcript, samples: Samples, ends: Sequence[int], settings: Any
) -> Iterator[int]:
    assert task.mel is not None
    assert task.hop is not None
    frames = lengths_of(generator.program.input_shapes[SOURCE])[2][-1]
    open_end: list[int] = []
    outcomes: list[Outcome] = []
    for window in windows(samples, frames * task.hop, task.hop):
        features = log_mel(window.samples, task.mel, task.hop, frames)
        heard = (token for token in generator.generate(features, **settings) if token not in ends)
        if not window.before and not window.after:
            yield from heard
            return
        later = list(heard)
        keep, skip = seam(open_end, later)
        yield from open_end[:keep]
        open_end = later[skip:]
        outcomes.append(generator.outcome)
    yield from open_end
    total = generator.outcome
    total.new_tokens = sum(each.new_tokens for each in outcomes)
    total.seconds = sum(each.seconds for each in outcomes)
    total.first_token_seconds = outcomes[0].first_token_seconds


def seam(earlier: Sequence[int], later: Sequence[int]) -> tuple[int, int]:
    """Where to leave one and enter the other: the middle of the overlap that agrees best.

    An overlap needs two equal tokens, and of two that agree as well the longer wins.
    """
    best, place = 0.0, (len(earlier), 0)
    for reach in range(1, len(earlier) + len(later)):
        left, right = max(len(earlier) - reach, 0), max(reach - len(earlier), 0)
        pairs = list(zip(earlier[left:], later[right:], strict=False))
        equal = sum(a == b for a, b in pairs)
        if equal > 1 and (merit := equal / reach + reach / 10_000) > best:
            best, place = merit, (left + len(pairs) // 2, right + len(pairs) // 2)
    return place
