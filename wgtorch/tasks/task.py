"""What every task has in common, and the record of one in a program's metadata.

This one record is read by `Pipeline`, by the commands, and by the bundled page.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from wgtorch.errors import WgtorchError, require
from wgtorch.program import generation
from wgtorch.program.messages import located
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.images import upright
from wgtorch.tasks.inputs.lengths import example
from wgtorch.tasks.session import Session

KEY = "task"
Count = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Shape = tuple[int, ...]
_T = TypeVar("_T")
_FOR_ANY_TASK = ("top", "threshold", "progress")
"""Options that a task with no use for them passes over."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """A subclass in any module of this package is found by its `answer`. Fields are settings."""

    answer: ClassVar[str]
    output: ClassVar[str]
    """The shape that the answer is read from, for messages."""
    heads: ClassVar[tuple[str, ...]] = ()
    """How the names of transformers' classes for this task end."""
    needs_labels: ClassVar[bool] = False
    programs: ClassVar[Mapping[str, str | None]] = {}
    """For a task that drives a Model: its programs, each with `text` or `image` if it reads one."""

    @property
    def reads(self) -> str:
        """`text`, `audio` or `image`."""
        return "image"

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        """How many the outputs score: 0 if the answer has none, and None if they do not fit it."""
        raise NotImplementedError

    def run(self, session: Session, given: Any) -> Any:
        """The answer for one input. Further parameters are options of a `Pipeline` call."""
        raise NotImplementedError

    def run_all(self, session: Session, items: Sequence[Any], **options: Any) -> Any:
        """The answers for a list. A task that can batch them overrides this.

        It first passes every item through `each_named`, so that a bad one stops it before any work.
        """

        def vet(item: Any) -> None:
            is_path = self.reads != "text" and isinstance(item, str | os.PathLike)
            is_pipe = is_path and os.path.exists(item) and not os.path.isfile(item)
            if not is_pipe and not hasattr(item, "read"):  # These can be read only once.
                self.vet(session, item)

        each_named(items if len(items) > 1 else (), vet)
        return each_named(items, lambda item: self.run(session, item, **options))

    def vet(self, session: Session, given: Any) -> None:
        """Refuse an input, where that takes little reading and no run."""
        if self.reads == "text":
            require(isinstance(given, str), f"this model reads text, not {type(given).__name__}")
        elif not hasattr(given, "shape"):  # A generator takes prepared pixels too.
            upright(given)

    def taken(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a call's options that `run` has a use for. An unknown one is refused."""
        known = _options_of(type(self).run)
        for name, value in options.items():
            taken = value is None or name in (*known, *_FOR_ANY_TASK)
            require(taken, f"this model takes no {name}")
        return {name: options[name] for name in known if options.get(name) is not None}

    def completed(self, given: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options, with made-up ones wherever a program would not run without them."""
        return options

    def made_up_text(self) -> str:
        """For a task that drives a Model and reads text, where `verify` or fp16 is given none."""
        return "A red fox in the snow"

    def require_programs(self, whole: Program | Model) -> Mapping[str, Program]:
        problem = f"the {self.answer} task needs a Model of {' and '.join(self.programs)}"
        require(isinstance(whole, Model) and [*whole.programs] == [*self.programs], problem)
        assert isinstance(whole, Model)
        return whole.programs

    def forms(self, name: str, program: Program) -> Iterable[Program]:
        """Those in which a Model's program can be loaded. A device takes the first that fits."""
        return [program]

    def beside(self, whole: Program | Model) -> Mapping[str, Program]:
        """Programs that follow from the settings, and so are not stored. A bundle compiles them."""
        return {}

    def gather(self, answers: list[Any]) -> Any:
        """What a list of inputs gives."""
        return answers

    def preparation(self, settings: ImageSettings) -> ImageSettings:
        """How this task prepares a picture, given the program's own settings."""
        return settings

    def draw(self, given: Any, answer: Any) -> Any:
        """The answer as a PIL image, for the tasks whose answer can be seen."""
        raise NotImplementedError

    def as_json(self, answer: Any) -> Any:
        return [asdict(each) for each in answer]

    def rows(self, answer: Any) -> list[tuple[str, ...]]:
        """The answer as a table, for a terminal."""
        raise NotImplementedError

    def check(self, program: Program | Model) -> None:
        """Refuse a program that cannot give this answer."""
        require(not generation.generates(program), "a generator's task is a transcript")
        outputs = list(program.outputs.values())[:2]
        got = " and ".join(f"{each.dtype} {list(each.shape)}" for each in outputs)
        wanted = f"the {self.answer} view needs a first output of floats, {self.output}"
        classes = self.classes(program)
        require(classes is not None, f"{wanted}, but this model gives {got or 'none'}")
        labels = program.metadata.get("labels") or ()
        if classes and (labels or self.needs_labels):
            require(len(labels) == classes, f"there are {len(labels)} labels for {classes} classes")

    def classes(self, program: Program | Model) -> int | None:
        outputs = list(program.outputs.values())[:2]
        floats = [each for each in outputs if each.dtype.startswith("float")]
        if not floats or floats[0] is not outputs[0] or 0 in example(floats[0].shape):
            return None
        given = example(next(iter(program.input_shapes.values()), ()))
        return self.classes_in(given, *(example(each.shape) for each in floats))

    @classmethod
    def settings(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    def as_metadata(self) -> dict[str, Any]:
        document = msgspec.json.decode(msgspec.json.encode(self))
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return {KEY: {"answer": self.answer} | {name: document[name] for name in changed}}

    @staticmethod
    def parse(document: Mapping[str, Any]) -> Task:
        """Numbers and booleans may be text, as they are on the command line."""
        answer, choices = document.get("answer"), ", ".join(kinds())
        require(answer in list(kinds()), f"the task must be one of {choices}, not {answer!r}")
        kind = kinds()[str(answer)]
        for name in document.keys() - {"answer", *kind.settings()}:
            listed = ", ".join(kind.settings()) or "none"
            raise WgtorchError(f"the {answer} task has no setting {name!r}: it has {listed}")
        try:
            return msgspec.convert(document, kind, strict=False)
        except msgspec.ValidationError as error:
            raise WgtorchError(f"the {answer} task has a wrong setting: {error}") from None

    @staticmethod
    def recorded(metadata: Mapping[str, Any] | None) -> Task | None:
        document = (metadata or {}).get(KEY)
        # Metadata is free, so a program's author may have used the key for something else.
        if not isinstance(document, Mapping) or document.get("answer") not in list(kinds()):
            return None
        with located(f"metadata.{KEY}"):
            return Task.parse(document)

    @staticmethod
    def require_known(metadata: Mapping[str, Any] | None) -> None:
        """Where a task is being asked for, an `answer` that names none is a mistake."""
        document = (metadata or {}).get(KEY)
        if isinstance(document, Mapping) and "answer" in document:
            with located(f"metadata.{KEY}"):
                Task.parse(document)

    @staticmethod
    def of(program: Program | Model) -> Task | None:
        """The recorded one, unchecked. Labels alone, one for each score, make a classifier."""
        if task := Task.recorded(program.metadata):
            return task
        labels = Task.parse({"answer": "labels"})
        scored = program.metadata.get("labels") and labels.classes(program) is not None
        return labels if scored else None


@functools.cache
def _options_of(run: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(run).parameters)[3:]


def is_driven(whole: Program | Model) -> bool:
    """Whether its task runs its programs one by one, and not as a single run of the whole."""
    task = Task.recorded(whole.metadata) if isinstance(whole, Model) else None
    return bool(task and task.programs)


def each_named(items: Sequence[Any], function: Callable[[Any], _T]) -> list[_T]:
    """The function of each item. Among several, an error says which one is at fault."""
    if len(items) == 1:
        return [function(items[0])]
    results = []
    for number, item in enumerate(items, 1):
        with located(f"item {number} of {len(items)}"):
            results.append(function(item))
    return results


@functools.cache
def kinds() -> dict[str, type[Task]]:
    """Every task, by its answer."""
    assert __package__ is not None
    found: dict[str, type[Task]] = {}
    for each in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        if not each.ispkg:
            members = vars(importlib.import_module(f"{__package__}.{each.name}")).values()
            tasks: Any = (m for m in members if isinstance(m, type) and Task in m.__mro__)
            found |= {task.answer: task for task in tasks if "answer" in vars(task)}
    return found
