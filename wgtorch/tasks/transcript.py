"""Speech recognition: the text of a recording, by a model that spells (CTC) or by Whisper."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program import generation, steps
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.dictation import Dictation
from wgtorch.tasks.inputs.audio import Recording, Samples, load_audio, windows
from wgtorch.tasks.inputs.lengths import example, holding, lengths_of
from wgtorch.tasks.inputs.spectrogram import Mel, Spectrogram
from wgtorch.tasks.listening import AudioTask
from wgtorch.tasks.session import Session
from wgtorch.tasks.subtitles import Segment, clock, trimmed
from wgtorch.tasks.task import Count, Index, Shape


@dataclass(frozen=True, kw_only=True)
class Transcript(AudioTask):
    answer = "transcript"
    output = "[batch, frames, classes]"
    heads = ("ForCTC",)
    needs_labels = True

    hop: Count | None = None
    blank: Index = 0
    separator: str = "|"
    clean_up_spaces: bool = False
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

    def run(
        self,
        session: Session,
        given: Any,
        *,
        language: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        timestamps: str | None = None,
    ) -> str | list[Segment]:
        request = {"language": language, "task": task, "prompt": prompt, "timestamps": timestamps}
        if self.mel is None:
            for name, value in request.items():
                require(value is None, f"this model takes no {name}: that is for Whisper")
            with Recording(given, self.rate or 0) as recording:
                letters = (each.argmax(-1).tolist() for each in self.scored(session, recording))
                return self.spelled(session.labels, itertools.chain.from_iterable(letters))
        dictation = session.kept(self.dictation, session)
        asked = dictation.request(language, task, prompt, timestamps)
        with Recording(given, self.rate or 0) as recording:
            if timestamps:
                return list(trimmed(dictation.segments(recording, asked)))
            return "".join(dictation.text(recording, asked))

    def vet(self, session: Session, given: Any) -> None:
        load_audio(given, self.rate or 0, enough=0)

    def as_json(self, answer: str | list[Segment]) -> Any:
        return answer if isinstance(answer, str) else [asdict(each) for each in answer]

    def rows(self, answer: str | list[Segment]) -> list[tuple[str, ...]]:
        if isinstance(answer, str):
            return [(answer,)]
        return [(clock(each.start), each.text) for each in answer]

    def first_window(self, path: os.PathLike[str], shape: Shape, device: Any = None) -> Samples:
        from wgtorch.runtime.gpu.runner import Runner

        if self.mel is None:
            return super().first_window(path, shape)
        frames, hop = lengths_of(shape)[-1][-1], self.hop or 1
        sound = self.opening(path, frames * hop)
        with Runner(self.mel.program(hop, frames), device) as runner:
            return Spectrogram(sound, runner.run, self.mel.window, hop, frames).window()[None]

    def beside(self, whole: Program | Model) -> Mapping[str, Program]:
        if self.mel is None:
            return {}
        frames = lengths_of(whole.input_shapes[steps.SOURCE])[2][-1]
        return {"spectrogram": self.mel.program(self.hop or 1, frames)}

    def dictation(self, session: Session) -> Dictation:
        assert self.mel is not None
        filters = session.beside(self.beside(session.program)["spectrogram"])
        return Dictation(session.engine, filters.run, self.mel.window, self.hop or 1)

    def hop_in(self, program: Program | Model) -> int:
        """Samples from one frame to the next."""
        samples = example(next(iter(program.input_shapes.values())))[1]
        frames = example(next(iter(program.outputs.values())).shape)[1]
        return self.hop or max(round(samples / frames), 1)

    def scored(self, session: Session, recording: Recording) -> Iterator[NDArray[Any]]:
        """Frames x letters for each window, without the frames that are only its context."""
        hop, lengths = self.hop_in(session.program), lengths_of(session.input.shape)[1]
        for window in windows(recording, lengths[-1], hop):
            count = len(window.samples)
            frames = max(round(count / hop), 1)
            first, spare = (round(n / count * frames) for n in (window.before, window.after))
            padded = holding(lengths, count) > count
            end = frames - spare if spare or padded else None
            yield self.listen(session, window.samples)[first:end]

    def spelled(self, labels: Sequence[str], letters: Iterable[int]) -> str:
        """Repeats are one letter, and blanks none."""
        from wgtorch.tasks.generation.detokenising import cleaned

        kept = (labels[letter] for letter, _ in itertools.groupby(letters) if letter != self.blank)
        text = "".join(kept).replace(self.separator, " ").strip()
        return cleaned(text) if self.clean_up_spaces else text

    def _check_generator(self, program: Program) -> None:
        shape = program.input_shapes.get(steps.SOURCE, ())
        mel, tokenizer = self.mel, generation.Generation.of(program).tokenizer
        require(
            mel and self.hop and tokenizer and shape[1:-1] == (len(mel.filters),),
            "a generator's task is a transcript, for which it needs a tokenizer, a hop, and a mel "
            "filter for each row of its encoder's input",
        )
        assert mel is not None
        inside = all(first + len(weights) <= mel.window // 2 + 1 for first, weights in mel.filters)
        require(inside, f"a mel filter lies outside the spectrum of a window of {mel.window}")
