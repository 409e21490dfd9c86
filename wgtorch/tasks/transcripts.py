"""One text from the windows of a recording. demo/transcripts.js does the same."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from wgtorch.program.generation import SOURCE, Generation
from wgtorch.program.model import Program
from wgtorch.program.task import Task, holding, hop_of, lengths_of
from wgtorch.tasks.audio import Samples, log_mel, windows
from wgtorch.tasks.generation import Generator, Outcome
from wgtorch.tasks.generation.detokenising import stream
from wgtorch.tasks.text import Tokenizer


def spelled(
    program: Program, task: Task, samples: Samples, score: Callable[[Samples], NDArray[Any]]
) -> str:
    """For a model that scores each frame's letters (CTC). Repeats are one, and blanks none."""
    hop, lengths = hop_of(program, task), lengths_of(next(iter(program.input_shapes.values())))[1]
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


def dictated(generator: Generator, task: Task, samples: Samples, **settings: Any) -> Iterator[str]:
    """For a model that writes tokens: pieces of the text, each once no window can change it."""
    facts = Generation.of(generator.program)
    assert facts.tokenizer is not None
    tokens = _joined(generator, task, samples, facts.end_tokens, settings)
    pieces = itertools.dropwhile(str.isspace, stream(Tokenizer(facts.tokenizer), tokens))
    yield next(pieces, "").lstrip()
    yield from pieces


def _joined(
    generator: Generator, task: Task, samples: Samples, ends: Sequence[int], settings: Any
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
