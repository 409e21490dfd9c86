"""What a program is for: how a text, a recording or a picture goes in, and what answer comes out.

This one record is read by `Pipeline`, by the commands, and by the bundled page.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import msgspec

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import symbols_of, value_at
from wgtorch.program import generation
from wgtorch.program.messages import located
from wgtorch.program.model import Program, Tensor

KEY = "task"
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

_TEXT, _AUDIO = ("tokenizer", "max_tokens", "pad_token"), ("rate", "standardise")
ANSWERS: dict[str, tuple[str, tuple[str, ...]]] = {
    "labels": ("[batch, classes]", ("scores", *_TEXT, *_AUDIO)),
    "spans": ("[batch, tokens, classes]", _TEXT),
    "embedding": ("[batch, tokens, width], or [batch, width] with pooling=none",
                  ("pooling", "normalise", *_TEXT)),
    "transcript": ("[batch, frames, classes]", ("hop", "blank", "separator", "mel", *_AUDIO)),
    "picture": ("[batch, 1 or 3, height, width], a whole multiple of the input's", ("margin",)),
    "boxes": ("[batch, 4 + classes, boxes], or with layout=queries [batch, boxes, classes] and "
              "then [batch, boxes, 4]", ("layout", "scores")),
    "mask": ("[batch, classes, height, width]", ()),
    "depth": ("[batch, 1, height, width]", ()),
}  # fmt: skip
"""Each with the first output that it is read from, and the settings that apply to it."""


@dataclass(frozen=True)
class Mel:
    """A log-mel spectrogram, scaled as Whisper's. A filter is its first bin and its weights."""

    window: _Count
    filters: tuple[tuple[_Index, tuple[float, ...]], ...]


@dataclass(frozen=True)
class Task:
    """docs/tasks.md describes each setting. `tokenizer` is the text of a tokenizer.json."""

    answer: str
    scores: Literal["softmax", "sigmoid", "none"] | None = None
    tokenizer: str | None = None
    max_tokens: _Count | None = None
    pad_token: _Index = 0
    pooling: Literal["mean", "first", "last", "max", "none"] = "mean"
    normalise: bool = False
    rate: _Count | None = None
    standardise: bool = False
    hop: _Count | None = None
    blank: _Index = 0
    separator: str = "|"
    mel: Mel | None = None
    margin: _Index = 16
    layout: Literal["rows", "queries"] = "rows"

    @property
    def reads(self) -> str:
        return "text" if self.tokenizer else "audio" if self.rate else "image"

    @staticmethod
    def parse(document: Mapping[str, Any]) -> Task:
        """Numbers and booleans may be text, as they are on the command line."""
        answer, choices = document.get("answer"), ", ".join(ANSWERS)
        require(answer in list(ANSWERS), f"the task must be one of {choices}, not {answer!r}")
        known = ANSWERS[str(answer)][1]
        for name in document.keys() - {"answer", *known}:
            listed = ", ".join(known) or "none"
            raise WgtorchError(f"the {answer} task has no setting {name!r}: it has {listed}")
        try:
            return msgspec.convert(document, Task, strict=False)
        except msgspec.ValidationError as error:
            raise WgtorchError(f"the {answer} task has a wrong setting: {error}") from None

    @staticmethod
    def recorded(metadata: Mapping[str, Any] | None) -> Task | None:
        document = (metadata or {}).get(KEY)
        # Metadata is free, so a program's author may have used the key for something else.
        if not isinstance(document, Mapping) or "answer" not in document:
            return None
        with located(f"metadata.{KEY}"):
            return Task.parse(document)

    @staticmethod
    def of(program: Program) -> Task | None:
        """The recorded one, unchecked. Labels alone, one for each score, make a classifier."""
        if task := Task.recorded(program.metadata):
            return task
        scored = program.metadata.get("labels") and program.output_ids
        return Task("labels") if scored and Task("labels").classes(program) is not None else None

    def as_metadata(self) -> dict[str, Any]:
        document = msgspec.json.decode(msgspec.json.encode(self))
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return {KEY: {name: document[name] for name in changed}}

    def check(self, program: Program) -> None:
        """Refuse a program that cannot give this answer."""
        if self.answer in ("spans", "embedding"):
            require(self.tokenizer, f"the {self.answer} task needs a tokenizer: see --tokenizer")
        if self.answer == "transcript":
            require(self.rate, "the transcript task needs a sample rate, as in rate=16000")
        if generation.KEY in program.metadata:
            self._check_generator(program)
            return
        require(self.mel is None, "only a generator reads a spectrogram: export with --generate")
        if self.reads != "image":
            roles_of(program)
        outputs = [program.values[index] for index in program.output_ids[:2]]
        got = " and ".join(f"{t.dtype} {list(t.shape)}" for t in outputs if isinstance(t, Tensor))
        wanted = f"the {self.answer} view needs a first output of floats, {ANSWERS[self.answer][0]}"
        classes = self.classes(program)
        require(classes is not None, f"{wanted}, but this model gives {got or 'none'}")
        labels = program.metadata.get("labels") or ()
        if classes and (labels or self.answer in ("spans", "transcript")):
            require(len(labels) == classes, f"there are {len(labels)} labels for {classes} classes")

    def classes(self, program: Program) -> int | None:
        """How many the outputs score: 0 if the answer has none, and None if they do not fit it."""
        outputs = [program.values[index] for index in program.output_ids[:2]]
        floats = [t for t in outputs if isinstance(t, Tensor) and t.dtype.startswith("float")]
        if not floats or floats[0] is not outputs[0] or 0 in (shape := example(floats[0].shape)):
            return None
        given = example(next(iter(program.input_shapes.values()), ()))
        match self.answer, shape:
            case "labels", (_, classes, *rest) if set(rest) <= {1}:
                return classes
            case "spans", (_, tokens, classes) if given[1:] == (tokens,):
                return classes
            case "transcript", (_, _, classes):
                return classes
            case "embedding", (_, _) if self.pooling == "none":
                return 0
            case "embedding", (_, tokens, _) if self.pooling != "none" and given[1:] == (tokens,):
                return 0
            case "picture", (_, 1 | 3, height, width) if len(given) == 4 and given[1] in (1, 3):
                scale = height // max(given[2], 1)
                return 0 if (height, width) == (scale * given[2], scale * given[3]) else None
            case "boxes", (_, rows, _) if self.layout == "rows" and rows > 4:
                return rows - 4
            case "boxes", (batch, boxes, classes) if self.layout == "queries":
                paired = example(floats[-1].shape) == (batch, boxes, 4) and len(floats) == 2
                return classes - (self.scores in (None, "softmax")) if paired else None
            case ("mask", (_, _, _) | (_, _, _, _)) | ("depth", (_, _, _) | (_, 1, _, _)):
                return 0
        return None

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


def roles_of(program: Program) -> list[str]:
    """What fills each input of a model of text or audio: `values`, a `mask` of them, or `zeros`."""
    shapes, roles = program.input_shapes, list[str]()
    require(shapes, "this model takes no tensors")
    for name, shape in shapes.items():
        others = "mask" if "mask" in name else "zeros" if "type" in name else None
        role = others if roles else "values"
        require(
            role and len(shape) == 2 and shape == next(iter(shapes.values())),
            "a model of text or audio takes [batch, length], and then only inputs of that shape "
            f"with 'mask' or 'type' in their names, but this one takes {name}: {list(shape)}",
        )
        roles.append(str(role))
    return roles


def hop_of(program: Program, task: Task) -> int:
    """Samples from one frame to the next."""
    samples = example(next(iter(program.input_shapes.values())))[1]
    frames = example(program.tensor(program.output_ids[0]).shape)[1]
    return task.hop or max(round(samples / frames), 1)


def example(shape: tuple[int, ...]) -> tuple[int, ...]:
    point = {symbol.name: symbol.example for symbol in symbols_of(*shape)}
    return tuple(value_at(length, point) for length in shape)


def lengths_of(shape: tuple[int, ...]) -> list[range]:
    """Those that each axis can have. Axes that depend on each other keep the example's."""
    ranges = []
    for axis, (length, usual) in enumerate(zip(shape, example(shape), strict=True)):
        own, others = list(symbols_of(length)), symbols_of(*shape[:axis], *shape[axis + 1 :])
        if len(own) != 1 or own[0] in others:
            ranges.append(range(usual, usual + 1))
            continue
        name, low, high = own[0].name, own[0].min, own[0].max
        least, second, most = (value_at(length, {name: n}) for n in (low, low + 1, high))
        ranges.append(range(least, most + 1, second - least))
    return ranges


def holding(lengths: range, count: int) -> int:
    """The shortest that has room for `count`, or else the longest."""
    steps = max(-((lengths.start - count) // lengths.step), 0)
    return lengths[min(steps, len(lengths) - 1)]
