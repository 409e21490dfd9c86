"""`verify` on a Model: each program is checked on the tensors that the real run gives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from wgtorch.errors import require
from wgtorch.program.networks import Model
from wgtorch.program.vision import VISION, sees
from wgtorch.reference.flow import Array
from wgtorch.reference.networks import inputs_by_program, model_inputs
from wgtorch.reference.samples import MADE_UP
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.verification.picture_chat import modules_of, question_runs
from wgtorch.verification.recorded import References, load_references
from wgtorch.verification.report import Report
from wgtorch.verification.runs import modules_by_program


@dataclass(frozen=True, repr=False)
class ModelReport(Report):
    """That of the first program to fail, or else of the last. `programs` has each one's, by name.

    Programs after one that fails are not checked, since their inputs would be wrong.
    """

    programs: Mapping[str, Report] = field(default_factory=dict, hash=False)

    @staticmethod
    def of(reports: Mapping[str, Report]) -> ModelReport:
        *earlier, (_, last) = reports.items()
        shown = {each.name: getattr(last, each.name) for each in fields(Report)}
        shown["others"] += tuple(report for _, report in earlier)
        shown["notes"] += tuple(f"In '{name}': {note}" for name, r in earlier for note in r.notes)
        return ModelReport(**shown, programs=reports)

    @property
    def verdict(self) -> str:
        *_, (name, last) = self.programs.items()
        word, _, rest = last.verdict.partition(": ")
        others = " The programs before it match too." * (self.ok and len(self.programs) > 1)
        return f"{word}: in program '{name}', {rest}{others}"

    @property
    def elsewhere(self) -> list[str]:
        *earlier, (_, last) = self.programs.items()
        found = (f"In program '{name}', {r.verdict.partition(': ')[2]}" for name, r in earlier)
        return [*last.elsewhere, *found]

    def to_json(self) -> dict[str, Any]:
        programs = {name: report.to_json() for name, report in self.programs.items()}
        return super().to_json() | {"programs": programs}


class _Failed(Exception):
    """Ends the walk through the programs."""


def verify_model(
    model: Model, verify: Callable[..., Report], inputs: Any, **options: Any
) -> ModelReport:
    """`verify` checks one program, and `options` are its own."""
    kwargs, sizes, references = map(options.pop, ("kwargs", "sizes", "references"))
    require(options.pop("steps") is None, "a Model takes no steps: verify one of its programs")
    module = options.pop("module")
    modules = modules_by_program(model, modules_of(module) if sees(model) else module)
    reports: dict[str, Report] = {}

    def check(name: str, **given: Any) -> None:
        reports[name] = verify(model.programs[name], **given, **options)
        if not reports[name].ok:
            raise _Failed

    def check_with_module(name: str, **given: Any) -> None:
        check(name, module=modules.get(name), **given)

    def run(name: str, arrays: list[Array]) -> list[Array]:
        check_with_module(name, inputs=arrays)
        with Runner(model.programs[name], options["device"]) as runner:
            return runner.run(*arrays)

    made_up = inputs is None and not kwargs
    try:
        if references is None and sees(model):
            require(not (kwargs or sizes), "a chat about pictures takes a message, and no sizes")
            with Runner(model.programs[VISION], options["device"]) as encoder:
                for name, given in question_runs(model, inputs, lambda tile: encoder.run(*tile)):
                    check_with_module(name, **given)
        elif references is None:
            inputs_by_program(model, model_inputs(model, inputs, kwargs, sizes), run)
        else:
            alone = made_up and not modules
            require(alone, "saved references bring their own inputs and answers: give only them")
            if not isinstance(references, References):
                references = load_references(references, model)
            references.require_match(model)
            for name, each in (references.programs or {}).items():
                check(name, references=each)
    except _Failed:
        pass
    report = ModelReport.of(reports)
    return replace(report, notes=(*[MADE_UP] * (made_up and not references), *report.notes))
