"""What transformers says of a picture and some labels, and the embeddings that it gives."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from wgtorch.exporter.check.answers.pictures import FramedReference
from wgtorch.exporter.check.answers.reference import Sample, difference
from wgtorch.exporter.check.answers.text import AWKWARD, by_name, own_words
from wgtorch.exporter.sources.processors import SIZES, sharp_picture
from wgtorch.tasks.inputs.images import eight_bit
from wgtorch.tasks.zero_shot import ZeroShot


class ZeroShotReference(FramedReference):
    task: ZeroShot

    def samples(self) -> Iterator[Sample]:
        backend = self.task.tokenizer_in(self.session).backend
        short, other = own_words(backend, 1), own_words(backend, 3)
        texts = {"texts of several lengths": [short, other, other.upper()]}
        texts |= {name: [text] for name, text in AWKWARD.items()}
        texts["an over-long text"] = [own_words(backend, 100)]
        for name, each in texts.items():
            yield Sample(name, each, {"embed": "text"})
        for size, template in zip(SIZES[:2], ("{}", None), strict=True):
            options = {"labels": [short, f"{other} {short}"], "template": template}
            yield Sample("a picture of {} x {}".format(*size), sharp_picture(*size), options)

    def found(self, sample: Sample) -> Any:
        options = self.task.taken(sample.options)
        if "embed" in options:
            return np.array(self.task.run_all(self.session, sample.given, **options))
        labels = self.task.run(self.session, sample.given, **options)
        return by_name([(each.label, each.score) for each in labels])

    def expected(self, sample: Sample) -> Any:
        # transformers pads SigLIP's texts to 64 tokens even where the model has fewer positions.
        padding = {"padding": "max_length", "max_length": self.task.max_tokens, "truncation": True}
        padding = padding if self.task.max_tokens else {}
        if "embed" in sample.options:
            return np.array([self._embedding(text, padding) for text in sample.given])
        library, template = self._pipeline, sample.options.get("template")
        inputs = library.preprocess(
            eight_bit(sample.given, "RGB"),
            sample.options["labels"],
            tokenizer_kwargs=padding,
            **{"hypothesis_template": template} if template else {},
        )
        labels = library.postprocess(library.forward(inputs))
        return by_name([(each["label"], each["score"]) for each in labels])

    def difference(self, found: Any, expected: Any) -> str | None:
        is_embedding = isinstance(expected, np.ndarray)
        return difference(found, expected, *[] if is_embedding else [self.tolerance])

    def _embedding(self, text: str, padding: dict[str, Any]) -> Any:
        """Of a text alone, which shows whether the padding of a batch changes it."""
        tokens = self.checkpoint.original([text], return_tensors="pt", **padding)
        features = self.module.get_text_features(**tokens)
        vector = getattr(features, "pooler_output", features)[0]
        return (vector / torch.linalg.norm(vector)).numpy()

    @functools.cached_property
    def _pipeline(self) -> Any:
        import transformers

        parts = {"tokenizer": self.checkpoint.original, "image_processor": self.processor}
        return transformers.pipeline(
            "zero-shot-image-classification", self.module, **parts, device="cpu"
        )
