"""Runs samples through a model's library and through our task, and acts on a difference."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, refusing
from wgtorch.exporter.check.answers.audio import AudioReference
from wgtorch.exporter.check.answers.click_mask import ClickMaskReference
from wgtorch.exporter.check.answers.diffusion import DiffusionReference
from wgtorch.exporter.check.answers.pictures import PictureReference
from wgtorch.exporter.check.answers.question import QuestionReference
from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.exporter.check.answers.text import TextReference
from wgtorch.exporter.check.answers.voice import VoiceReference
from wgtorch.exporter.check.answers.zero_shot import ZeroShotReference
from wgtorch.exporter.fx.patches import quietly
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel
from wgtorch.exporter.trace.tracing import TRACING
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, Whole
from wgtorch.reference.networks import in_torch
from wgtorch.tasks.rehearsal import session_on
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import KEY, Task

_REFERENCES: dict[str, type[Reference]] = {
    "text": TextReference,
    "image": PictureReference,
    "audio": AudioReference,
}
_BY_TASK: dict[str, type[Reference]] = {
    "click_mask": ClickMaskReference,
    "question": QuestionReference,
    "diffusion": DiffusionReference,
    "voice": VoiceReference,
    "zero_shot": ZeroShotReference,
}
"""For tasks that have samples of their own."""


@dataclass(frozen=True)
class Comparison:
    """`refused` is by wgtorch, and `unanswered` by the library. `message` is a whole clause."""

    verdict: Literal["right", "wrong", "refused", "unanswered"]
    message: str


class TorchEngine:
    """Stands in for a `Runner` of the model's program, and keeps the inputs of its last run."""

    def __init__(self, model: LoadedModel, program: Program) -> None:
        self._model, self._names = model, list(program.inputs)
        self.inputs: Sequence[NDArray[Any]] | None = None

    def run(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        self.inputs = inputs
        with refusing(lambda error: f"the module fails: {type(error).__name__}: {error}"):
            return list(self._model.run(dict(zip(self._names, inputs, strict=True))).values())


def _kind_of(checkpoint: Checkpoint) -> type[Reference]:
    answer = checkpoint.metadata.get(KEY, {}).get("answer")
    return _BY_TASK.get(answer) or _REFERENCES[checkpoint.reads]


def _in_torch(model: LoadedModel, whole: Program | Model) -> Session:
    if isinstance(whole, Program):
        return Session(whole, TorchEngine(model, whole))
    engines = {name: TorchEngine(model.networks[name], p) for name, p in whole.programs.items()}
    return session_on(whole, lambda name, inputs: engines[name].run(*inputs), in_torch)


def reference_for(model: LoadedModel, program: Program | Model) -> Reference:
    assert model.checkpoint is not None
    own = model.checkpoint.metadata.get("labels") or ()
    if own and len(own) == len(program.metadata.get("labels") or ()):  # The user may rename them.
        program = replace(program, metadata={**program.metadata, "labels": own})
    with quietly(), warnings.catch_warnings(action="ignore"):
        return _kind_of(model.checkpoint)(model, _in_torch(model, program))


def compare(reference: Reference, sample: Sample) -> Comparison:
    library = reference.checkpoint.library
    with TRACING, quietly(), warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            found = reference.found(sample)
        except WgtorchError as error:
            return Comparison("refused", f"{sample.name} is refused: {error}")
        try:
            with refusing(lambda error: f"{type(error).__name__}: {error}"):
                expected = reference.expected(sample)
        except WgtorchError as error:
            return Comparison("unanswered", f"{library} fails on {sample.name}: {error}")
    if problem := reference.difference(found, expected):
        return Comparison("wrong", f"its answer for {sample.name} is not {library}'s: {problem}")
    return Comparison("right", f"its answer for {sample.name} is {library}'s")


def objection(reference: Reference, samples: Iterable[Sample]) -> Comparison | None:
    """The first wrong answer. Or else, if no answer at all could be compared, the first cause."""
    results = []
    for sample in samples:
        results.append(compare(reference, sample))
        if results[-1].verdict == "wrong":
            return results[-1]
    return None if any(each.verdict == "right" for each in results) else next(iter(results), None)


def with_checked_task(program: Whole, model: LoadedModel, *, check: bool) -> Whole:
    """Without the checkpoint's task, and with a warning, unless it gives the library's answers.

    Settings that the user has changed are theirs to answer for, so those are not compared.
    """
    assert model.checkpoint is not None
    own, keys = model.checkpoint.metadata, _kind_of(model.checkpoint).keys
    changed = [k for k in keys if _as_stated(program.metadata.get(k)) != _as_stated(own.get(k))]
    try:
        if task := Task.recorded(program.metadata):
            task.check(program)
    except WgtorchError as error:
        if KEY in changed:
            raise
        return _without(program, [KEY], str(error))
    if changed or not check or not own.keys() & keys:
        return program
    reference = reference_for(model, program)
    found = objection(reference, reference.samples())
    if found:
        return _without(program, keys, found.message)
    if all(compare(reference, sample).verdict != "wrong" for sample in reference.padded()):
        return program
    warnings.warn(
        "padding changes this model's answer, so an input of a length that the program does not "
        "take is refused. Let the length vary, as with --input 1xlength --size length=400..480000. "
        "If the model was trained with padding, give its task padding=right",
        stacklevel=3,
    )
    task_entry = program.metadata[KEY] | {"padding": "none"}
    return replace(program, metadata={**program.metadata, KEY: task_entry})


def _as_stated(entry: Any) -> Any:
    """Without the padding, which export finds out by itself."""
    return {k: v for k, v in entry.items() if k != "padding"} if isinstance(entry, dict) else entry


def _without(program: Whole, keys: Sequence[str], cause: str) -> Whole:
    advice = "Give the program arrays that the model's own library has prepared"
    warnings.warn(f"no task is recorded, because {cause}. {advice}", stacklevel=4)
    kept = {key: value for key, value in program.metadata.items() if key not in keys}
    # With no settings, a picture would be prepared by the defaults.
    refusal = ImageSettings(refused=cause).as_metadata() if "image" in keys else {}
    return replace(program, metadata=kept | refusal)
