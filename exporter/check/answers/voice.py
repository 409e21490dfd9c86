"""The sound that transformers makes of a text, from the same noise."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch

from wgtorch.errors import require
from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.exporter.custom_ops.seeded import Drawing
from wgtorch.ops.core.sizes import largest
from wgtorch.ops.seeded import normal
from wgtorch.tasks.seeds import seed_of_draw
from wgtorch.tasks.voice import Voice


def with_our_noise(model: Any, ids: Any, seed: int, **options: Any) -> Any:
    """A VitsModel's samples, where it draws what our task would for a text of one run."""
    draws = [0, 1] if model.config.use_stochastic_duration_prediction else [1]
    with Drawing(lambda shape: torch.tensor(normal(seed_of_draw(seed, draws.pop(0)), shape))):
        return model(ids, **options).waveform[0].detach().numpy()


class VoiceReference(Reference):
    task: Voice

    def samples(self) -> Iterator[Sample]:
        letters = self.task.made_up_text()[:12]
        whole = "".join(each for each in self.task.whole_tokens if len(each) == 1)
        yield Sample("its own letters", letters, {"seed": 1})
        awkward = f" {whole}{letters.upper()}, {whole} 7 {whole * 2}{letters[-1]}! "
        other = {"seed": 2**40, "speed": 1.25, "speaker": self.task.speakers - 1}
        yield Sample("capitals and punctuation", awkward, other)

    def expected(self, sample: Sample) -> Any:
        ids = self.checkpoint.original(sample.given, return_tensors="pt").input_ids
        asked = sample.options
        manner = {"speaker_id": asked.get("speaker", 0), "speaking_rate": asked.get("speed")}
        samples = with_our_noise(self.module, ids, asked["seed"], **manner)
        ports = self.session.program.inputs | self.session.program.outputs
        most = (largest(ports[n].shape[-1]) for n in ("text_encoder.input_ids", "decoder.waveform"))
        whole = all(map(operator.le, (ids.shape[1], len(samples)), most))
        require(whole, "it cannot speak a long text sentence by sentence, as the task does")
        return samples, self.module.config.sampling_rate
