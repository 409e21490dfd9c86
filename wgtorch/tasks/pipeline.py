"""From a text, a recording or a photograph to the answer that a program's task gives."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.model import Program
from wgtorch.program.task import Task, holding, lengths_of, roles_of
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.tasks import answers, transcripts
from wgtorch.tasks.audio import Samples, load_audio, standardised
from wgtorch.tasks.boxes import find_boxes
from wgtorch.tasks.generation import Generator
from wgtorch.tasks.images import load_image
from wgtorch.tasks.text import Tokenizer
from wgtorch.tasks.tiles import redrawn


class Pipeline:
    """A program with its task, loaded on a device. It needs neither torch nor transformers."""

    def __init__(self, program: Program, device: DeviceChoice = None) -> None:
        problem = f"expected a Program, not {type(program).__name__}: wgtorch.load reads one"
        require(isinstance(program, Program), problem)
        self.program, self._task = program, task_of(program)
        self._labels = program.metadata.get("labels") or ()
        self._shape = next(iter(program.input_shapes.values()))
        if definition := self._task.tokenizer:
            self._tokenizer = Tokenizer(generation.Tokenizing(definition))
        self._engine = (Generator if self._task.mel else Runner)(program, device)

    def __call__(
        self,
        given: Any,
        *,
        top: int = 5,
        threshold: float = 0.5,
        language: str | None = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Any:
        """The answer for a text, a recording or a picture, or a list of them for a list.

        A recording is a file or `(samples, rate)`, and a picture a file or a PIL image. The answer
        is the `top` labels, spans, an embedding, a transcript, a PIL image, or the boxes that
        score above `threshold`. `progress` is told of a picture's tiles.
        """
        require(isinstance(top, Integral) and top >= 0, f"top must be 0 or more, not {top!r}")
        require(isinstance(threshold, Real), f"threshold must be a number, not {threshold!r}")
        task, program, engine = self._task, self.program, self._engine
        require(task.mel or language is None, "this model takes no language")
        if isinstance(given, list):
            options: Any = {"top": top, "threshold": threshold, "language": language}
            found = [self(each, progress=progress, **options) for each in given]
            return np.array(found) if task.answer == "embedding" else found
        if task.reads == "text":
            return self._of_text(given, top)
        if task.rate:
            samples = load_audio(given, task.rate)
            if isinstance(engine, Generator):
                return "".join(transcripts.dictated(engine, task, samples, language=language))
            if task.answer == "transcript":
                return transcripts.spelled(program, task, samples, self._of_samples)
            return answers.top_labels(self._of_samples(samples), task, self._labels, top)
        if task.answer == "boxes":
            return find_boxes(program, task, given, self._run, threshold)
        if task.answer == "picture":
            return redrawn(program, task, given, lambda tile: self._run(tile)[0], progress)
        dtype = program.tensor(program.input_ids[0]).dtype
        pixels = load_image(given, self._shape[1:], program.metadata, dtype)
        return answers.top_labels(self._run(pixels)[0], task, self._labels, top)

    def close(self) -> None:
        """Free the GPU memory. Closing twice is harmless."""
        self._engine.close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _of_text(self, text: Any, top: int) -> Any:
        require(isinstance(text, str), f"this model reads text, not {type(text).__name__}")
        task, encoding = self._task, self._tokenizer.encoding(text)
        count, room = len(encoding), lengths_of(self._shape)[1][-1]
        room = min(room, task.max_tokens or room)
        require(count, "the text is empty")
        require(
            count <= room,
            f"the text has {count:,} tokens, and this model takes {room:,}: shorten or split it",
        )
        result = self._of_row(np.array(encoding.ids), task.pad_token)
        if task.answer == "spans":
            return answers.find_spans(result, self._labels, text, encoding)
        if task.answer == "embedding":
            return answers.pooled(result, task, count)
        return answers.top_labels(result, task, self._labels, top)

    def _of_samples(self, samples: Samples) -> NDArray[Any]:
        room, rate = lengths_of(self._shape)[1][-1], self._task.rate or 1
        require(
            len(samples) <= room,
            f"the recording lasts {len(samples) / rate:.1f} s, and this model takes "
            f"{room / rate:.1f}: shorten or split it",
        )
        return self._of_row(standardised(samples) if self._task.standardise else samples, 0)

    def _of_row(self, values: NDArray[Any], padding: int) -> NDArray[Any]:
        count = len(values)
        length = holding(lengths_of(self._shape)[1], count)
        rows = {
            "values": np.pad(values, (0, length - count), constant_values=padding),
            "mask": np.arange(length) < count,
            "zeros": np.zeros(length),
        }
        ports = zip(roles_of(self.program), self.program.input_ids, strict=True)
        return self._run(*(rows[r].astype(self.program.tensor(i).dtype) for r, i in ports))[0]

    def _run(self, *items: NDArray[Any]) -> list[NDArray[Any]]:
        """The results for one item. A batch that must be larger is filled with copies."""
        assert isinstance(self._engine, Runner)
        batch = holding(lengths_of(self._shape)[0], 1)
        outputs = self._engine.run(*(np.stack([item] * batch) for item in items))
        used = [output[0] for output in outputs[: 1 + (self._task.layout == "queries")]]
        # Minus infinity is how a model rules a class out.
        scored = self._task.answer not in ("embedding", "picture")
        require(
            all(np.isfinite(each.max(-1) if scored else each).all() for each in used),
            "the model's output holds NaN or infinity. `wgtorch verify` finds where it starts",
        )
        return used


def task_of(program: Program) -> Task:
    """The program's task, if it is one that a pipeline can carry out."""
    task = Task.of(program)
    require(
        task or generation.KEY not in program.metadata,
        "this program generates text: use `wgtorch generate` or wgtorch.Generator",
    )
    require(task, "this program records no task: export it with --task, or give it arrays")
    assert task is not None
    drawn = f"only the bundled page draws the {task.answer} task: a Runner gives its numbers"
    require(task.answer not in ("mask", "depth"), drawn)
    task.check(program)
    ranks = [len(shape) for shape in program.input_shapes.values()]
    require(
        task.reads != "image" or ranks == [4],
        "this program takes no picture, and has no tokenizer or sample rate: export it with "
        "--tokenizer, or with --task and rate=",
    )
    return task
