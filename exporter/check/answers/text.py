"""Awkward texts, and the answers that the model's own library gives for them."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.tasks.embedding import Embedding
from wgtorch.tasks.entailment import entailment_class
from wgtorch.tasks.inputs.lengths import lengths_of
from wgtorch.tasks.labels import Labels
from wgtorch.tasks.spans import Spans
from wgtorch.tasks.text_task import TextTask

AWKWARD = {
    "a text with spaces round it": "  The CAT's sat,\ton a mat.\n",
    "a text in several scripts": "Zoë left ΟΔΟΣ 🙂 हिंदी 猫 3.5%",
}


def own_words(backend: Any, count: int) -> str:
    """A text of a tokenizer's own pieces, since a small vocabulary may know no others."""
    size = backend.get_vocab_size(with_added_tokens=False)
    draw = random.Random(0)
    pieces = (backend.decode([draw.randrange(size)]).strip("# ") for _ in range(4 * count))
    return " ".join([piece for piece in pieces if piece][:count])


class TextReference(Reference):
    def samples(self) -> Iterator[Sample]:
        task = self.task
        if not isinstance(task, TextTask):
            return
        backend = task.tokenizer_in(self.session).backend
        room = lengths_of(self.session.input.shape)[1][-1]
        short, other = own_words(backend, 2), own_words(backend, 5)
        long = own_words(backend, min(room, task.max_tokens or room) + 9)
        special = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
        texts = {"a short text": short, **AWKWARD, "a text in capitals": other.upper()}
        texts["a text with special tokens"] = " ".join([short, *special[-2:], short])
        texts["an over-long text"] = long
        pairs = {"a pair of texts": (short, other), "an over-long pair": (other, long)}
        given: dict[str, Any] = {**texts, **pairs} if isinstance(task, Labels) else texts
        if isinstance(task, Labels) and self.checkpoint.library == "sentence-transformers":
            given = {name: (short, text) for name, text in texts.items()} | pairs
        yield from (Sample(name, each) for name, each in given.items())
        if isinstance(task, Labels) and self._infers():
            labels = {"labels": [short, own_words(backend, 1) + "s"]}
            yield Sample("a text with labels", other, labels)
            yield Sample("an over-long text with labels", long, {**labels, "multi_label": True})
        if isinstance(task, Embedding):
            for name in list(task.prompts or ())[:4]:
                yield Sample(f"the prompt {name!r}", other, {"prompt_name": name})
            yield Sample("a prompt of the caller's", other, {"prompt": f"{short}: "})

    def _infers(self) -> bool:
        """Whether transformers finds the entailment class that the model's labels name."""
        entails = entailment_class(self.session.labels)
        if entails is None or self.checkpoint.library != "transformers":
            return False
        return bool(
            (self.module.config.label2id or {}).get(self.session.labels[entails]) == entails
        )

    def found(self, sample: Sample) -> Any:
        """A list is batched, as it is for a user."""
        assert self.task is not None
        items = sample.given if isinstance(sample.given, list) else [sample.given]
        if not isinstance(self.task, Labels):
            return self.task.run_all(self.session, items, **sample.options)
        answers = self.task.run_all(self.session, items, top=2**31, **sample.options)
        return [by_name([(each.label, each.score) for each in labels]) for labels in answers]

    def expected(self, sample: Sample) -> Any:
        items = sample.given if isinstance(sample.given, list) else [sample.given]
        return [self._answer(item, sample.options) for item in items]

    def _answer(self, given: Any, options: Mapping[str, Any]) -> Any:
        library = self.checkpoint.original
        if self.checkpoint.library == "sentence-transformers":
            if hasattr(library, "encode"):
                return library.encode(given, show_progress_bar=False, **options)
            require(isinstance(given, tuple), "a cross-encoder reads pairs")
            scores = np.ravel(library.predict([given], show_progress_bar=False)).tolist()
            return by_name([(library.config.id2label[n], s) for n, s in enumerate(scores)])
        if isinstance(self.task, Spans):
            return _spans(given, self._pipeline(given, aggregation_strategy="first"))
        if "labels" in options:
            import transformers

            kind, apart = "zero-shot-classification", bool(options.get("multi_label"))
            infer: Any = transformers.pipeline(kind, self.module, tokenizer=library, device="cpu")
            said = infer(given, options["labels"], multi_label=apart)
            return by_name(list(zip(said["labels"], said["scores"], strict=True)))
        if isinstance(given, tuple):
            given = {"text": given[0], "text_pair": given[1]}
        (labels,) = self._pipeline([given], top_k=None)
        return by_name([(each["label"], each["score"]) for each in labels])

    @functools.cached_property
    def _pipeline(self) -> Any:
        import transformers

        kind = "token-classification" if isinstance(self.task, Spans) else "text-classification"
        return transformers.pipeline(
            kind, self.module, tokenizer=self.checkpoint.original, device="cpu"
        )


def by_name(labels: list[tuple[str, float]]) -> dict[str, Any]:
    """Scores that nearly tie may come in either order."""
    names, scores = zip(*sorted(labels), strict=True)
    return {"names": names, "scores": np.array(scores)}


def _spans(text: str, entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the space before a word, which some tokenizers count."""
    spans = []
    for each in entities:
        if said := text[each["start"] : each["end"]].strip():
            start = text.index(said, each["start"])
            place = {"start": start, "end": start + len(said)}
            spans.append({"label": each["entity_group"], **place, "score": each["score"]})
    return spans
