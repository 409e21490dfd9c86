"""The part of `wgtorch verify` that starts from texts, pictures and recordings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.messages import brief
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Task
from wgtorch.tasks.text_task import TextTask
from wgtorch.verification.report import Report

if TYPE_CHECKING:
    from wgtorch.exporter.sources.loaded_model import LoadedModel


@dataclass(frozen=True, repr=False)
class WrongAnswer(Report):
    """Every call may be right, and the work around them wrong."""

    problem: str = ""
    calls: Report = field(kw_only=True)
    """As it was. That of a Model knows which program each call is in."""

    @staticmethod
    def of(report: Report, problem: str) -> WrongAnswer:
        facts = {each.name: getattr(report, each.name) for each in fields(Report)}
        return WrongAnswer(**facts, problem=problem, calls=report)

    @property
    def failed(self) -> bool:
        return True

    @property
    def verdict(self) -> str:
        calls = f" {self.calls.verdict}" if self.calls.failed else ""
        return f"FAILED: {self.problem}. Unless you chose other settings, export it again.{calls}"

    @property
    def elsewhere(self) -> list[str]:
        return self.calls.elsewhere

    def to_json(self) -> dict[str, Any]:
        return self.calls.to_json() | {"ok": False, "verdict": self.verdict}


def text_inputs(program: Program | Model, items: Sequence[Any]) -> list[NDArray[Any]]:
    """The first batch that the program's task makes of these texts, which has the longest."""
    task = Task.of(program)
    require(task and task.reads == "text", "--text is for a program whose task reads text")
    assert isinstance(task, TextTask)
    task.check(program)
    session = Session(program, None)
    rows = task.tokenised(session, items)
    each = (task.inputs(program, rows[at], length) for at, length in task.batched(session, rows))
    return next(session.batches(each))[1]


def prompt_inputs(model: Model, texts: Sequence[str]) -> Sequence[Any]:
    """What the model's task gives its programs, to make a picture or speech of this text."""
    from wgtorch.reference.networks import model_inputs

    require(len(texts) == 1, f"this model is checked on one --text, not {len(texts)}: use quotes")
    return model_inputs(model, texts[0])


def call_inputs(model: Model, files: Sequence[Path], options: Mapping[str, Any]) -> Sequence[Any]:
    """What the model's task gives its programs in this call."""
    from wgtorch.reference.networks import model_inputs
    from wgtorch.tasks.rehearsal import made_up_picture

    require(len(files) <= 1, f"a model is checked on one picture, not {len(files)}")
    return model_inputs(model, files[0] if files else made_up_picture(0), options)


def with_answers(
    report: Report,
    model: LoadedModel,
    program: Program | Model,
    items: Sequence[Any],
    options: Mapping[str, Any],
) -> Report:
    """With what a comparison of each item's answer with that of the model's library shows."""
    from wgtorch.exporter.check.answers.comparison import compare, reference_for
    from wgtorch.exporter.check.answers.reference import Sample

    reference = reference_for(model, program)
    if not program.metadata.keys() & reference.keys:
        return report
    notes = list(report.notes)
    for item in items:
        task, name = reference.task, brief(item if type(item) is tuple else str(item))
        asked = task.taken(task.completed(item, options)) if task else {}
        found = compare(reference, Sample(name, item, asked))
        if found.verdict == "wrong":
            return WrongAnswer.of(report, found.message)
        if found.verdict == "right":
            how = "The task is right: with the module in the program's place,"
            notes.append(f"{how} {found.message}.")
        else:
            notes.append(f"An answer was not compared, because {found.message}.")
    return replace(report, notes=tuple(notes))
