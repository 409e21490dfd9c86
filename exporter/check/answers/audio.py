"""Awkward recordings, and the answers that the model's own library gives for them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.tasks.inputs.audio import Recording, Samples, load_audio
from wgtorch.tasks.inputs.lengths import holding, lengths_of
from wgtorch.tasks.listening import AudioTask
from wgtorch.tasks.transcript import Transcript

_LETTERS = "every letter"
_SECONDS = (0.2311, 0.9173)


def awkward_sound(count: int) -> Samples:
    """Noise that is loud, faint and silent in turn, and off centre, so that scaling shows."""
    noise = np.random.default_rng(count).normal(0.03, 0.1, count)
    loudness = np.array([1, 1e-3, 0, 0.1, 1e-4])[5 * np.arange(count) // count]
    return np.array(noise * loudness, np.float32)


class AudioReference(Reference):
    """For models on raw samples. A trained one spells nothing for noise, so scores count too."""

    def samples(self) -> Iterator[Sample]:
        if not isinstance(self.task, AudioTask) or not (rate := self.task.rate):
            return
        for count in sorted({holding(self._lengths, int(rate * each)) for each in _SECONDS}):
            yield Sample(f"{count / rate:.1f} s of noise", (awkward_sound(count), rate))
        if isinstance(self.task, Transcript):
            # Each letter is held, said again after a blank, and then stands between two spaces.
            labels, blank = self.session.labels, self.task.blank
            space = labels.index(self.task.separator) if self.task.separator in labels else blank
            runs = ([n, n, blank, n, space, n, space] for n in range(len(labels)))
            yield Sample(_LETTERS, [letter for run in runs for letter in run])

    def found(self, sample: Sample) -> Any:
        task, session = self.task, self.session
        assert isinstance(task, AudioTask)
        if not isinstance(task, Transcript):
            labels: Any = task.run(session, sample.given, top=len(session.labels))  # type: ignore[call-arg]
            return sorted((each.label, each.score) for each in labels)
        if sample.name == _LETTERS:
            return task.spelled(session.labels, sample.given)
        with Recording(sample.given, task.rate or 0) as recording:
            scores = np.concatenate(list(task.scored(session, recording)))
        return {"scores": scores, "text": task.spelled(session.labels, scores.argmax(-1).tolist())}

    def expected(self, sample: Sample) -> Any:
        """The file is read by us on both sides: the library needs the `ffmpeg` program for that."""
        if sample.name == _LETTERS:
            return self._library.tokenizer.decode(sample.given)
        rate, room = self._library.feature_extractor.sampling_rate, self._lengths[-1]
        samples = load_audio(sample.given, rate)
        if not isinstance(self.task, Transcript):
            labels = self._library(samples, top_k=None)
            return sorted((each["label"], each["score"]) for each in labels)
        if len(samples) > room:
            return {"text": self._library(samples, chunk_length_s=room / rate)["text"]}
        seen: list[Any] = []
        with self.module.register_forward_hook(lambda _, __, output: seen.append(output.logits)):
            text = self._library(samples)["text"]
        return {"scores": seen[0][0].float().numpy(), "text": text}

    def padded(self) -> Iterator[Sample]:
        task, lengths = self.task, self._lengths
        if not isinstance(task, AudioTask) or not task.rate or task.padding:
            return
        for count in (lengths[0] * 3 // 5, holding(lengths, task.rate) - 1):
            # A model's own least length is a few hundredths of a second, with no answer below it.
            if count not in lengths and count > task.rate // 20:
                yield Sample("a padded recording", (awkward_sound(count), task.rate))

    @property
    def _lengths(self) -> range:
        return lengths_of(self.session.input.shape)[1]

    @functools.cached_property
    def _library(self) -> Any:
        import transformers

        name, spells = self.checkpoint.name, isinstance(self.task, Transcript)
        return transformers.pipeline(
            "automatic-speech-recognition" if spells else "audio-classification",
            self.module,
            feature_extractor=transformers.AutoFeatureExtractor.from_pretrained(name),
            tokenizer=transformers.AutoTokenizer.from_pretrained(name) if spells else None,
            device=self.module.device,
        )
