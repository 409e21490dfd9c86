"""`wgtorch verify`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from numpy.typing import NDArray

from wgtorch.cli.commands.verify_report import print_report
from wgtorch.cli.console import messages, print_json, remark
from wgtorch.cli.input_files import is_media, one_prompt, program_inputs
from wgtorch.cli.options.calls import (
    BoxOption,
    NegativePointsOption,
    PointsOption,
    TemplateOption,
    clicks,
)
from wgtorch.cli.options.images import (
    CropOption,
    InterpolationOption,
    MeanOption,
    StdOption,
    with_image_options,
)
from wgtorch.cli.options.panels import Panel
from wgtorch.cli.options.running import DeviceOption, InputsOption, ProgramArgument
from wgtorch.cli.options.shapes import SizesOption, given_sizes
from wgtorch.cli.options.texts import PairsOption, TextsOption, items_of
from wgtorch.cli.progress import step
from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.loading import load
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.steps import SOURCE
from wgtorch.program.vision import sees
from wgtorch.runtime.inputs import input_ports
from wgtorch.tasks.listening import AudioTask
from wgtorch.tasks.task import Task, is_driven
from wgtorch.writing import write_file

if TYPE_CHECKING:
    from wgtorch.exporter.sources.loaded_model import LoadedModel


_file = Panel("Files")
_limit = Panel("Tolerances")


def verify(
    program: ProgramArgument,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Compare with this module too.")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .safetensors file for the module.")
    ] = None,
    inputs: InputsOption = None,
    texts: TextsOption = None,
    pairs: PairsOption = None,
    template: TemplateOption = None,
    points: PointsOption = None,
    negative_points: NegativePointsOption = None,
    box: BoxOption = None,
    sizes: SizesOption = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text that a generator reads.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Runs in a row, of a program with state. [default: 3]")
    ] = None,
    device: DeviceOption = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of the plan, to expose races.")] = 2,
    everything: Annotated[bool, typer.Option("--all", help="Print every call's row.")] = False,
    json_file: Annotated[
        Path | None, _file("Write all of it as JSON. - prints.", "FILE", "--json")
    ] = None,
    html_file: Annotated[Path | None, _file("Write it as one web page.", "FILE", "--html")] = None,
    save_failure: Annotated[
        Path | None, _file("Write the first failing call as a program.", "DIR", "--save-failure")
    ] = None,
    save_references: Annotated[
        Path | None,
        _file("Write torch's activations, for --references.", "FILE", "--save-references"),
    ] = None,
    references: Annotated[
        Path | None,
        _file("Verify against saved activations, without torch.", "FILE", "--references"),
    ] = None,
    factor: Annotated[float, _limit("Multiplies every derived limit.", "NUMBER")] = 1.0,
    rtol: Annotated[
        float | None, _limit("A fixed relative limit for each element.", "NUMBER")
    ] = None,
    atol: Annotated[
        float | None, _limit("A fixed absolute limit for each element.", "NUMBER")
    ] = None,
    output_limit: Annotated[
        float | None, _limit("The outputs' relative L2 limit.", "NUMBER")
    ] = None,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
) -> None:
    """Check every call against eager torch, and name the first that is wrong."""
    from wgtorch.cli.commands.verify_answers import (
        call_inputs,
        prompt_inputs,
        text_inputs,
        with_answers,
    )
    from wgtorch.cli.commands.verify_speech import with_transcript
    from wgtorch.reference.samples import MADE_UP
    from wgtorch.tasks.pipeline import task_of
    from wgtorch.verification.checks.verify import verify as verify_program
    from wgtorch.verification.recorded import record_references
    from wgtorch.verification.tolerance import Tolerance

    require(model or not weights, "--weights needs --model")
    require(
        not references or not (model or inputs or texts or save_references or prompt or steps),
        "--references brings its own inputs and answers: leave out -i, --model, --save-references, "
        "--text, --prompt and --steps",
    )
    tolerance = Tolerance(factor, rtol, atol, output_limit)
    with step("Loading"):
        original = None
        if model:  # First, since its file may register operators that the program calls.
            from wgtorch.exporter.sources.loading import load_model

            original = load_model(model, weights)
        loaded = load(program)
        metadata = with_image_options(loaded.metadata, mean, std, crop, interpolation)
        point = given_sizes(loaded, sizes)
        given: dict[str, Any]
        items: list[Any] = []
        heard = None
        asked: dict[str, Any] = {"labels": texts, "template": template}
        asked |= clicks(points, negative_points, box)
        original = original.alone() if original and isinstance(loaded, Program) else original
        driven = is_driven(loaded) and all(is_media(path) for path in inputs or ())
        labelled = driven and texts and task_of(loaded).answer == "zero_shot"
        require(labelled or template is None, "--template is for CLIP's labels, given as --text")
        clicked = points or negative_points or box
        require(
            not clicked or (driven and not references), "points and boxes are for SAM's picture"
        )
        require(
            not (texts and (sizes or (inputs and not driven))),
            "--text makes its own inputs: leave out -i and --size",
        )
        if generation.generates(loaded):
            require(not texts, "a generator reads --prompt, not --text")
            module = original.module if original else None
            heard = _recording(loaded, inputs, device) if prompt is None else None
            source = heard[1] if heard else one_prompt(prompt, inputs)
            given, made_up = {"inputs": source, "module": module}, False
        elif sees(loaded):
            require(not texts, "a generator reads --prompt, not --text")
            given = {"inputs": _question(prompt, inputs), "module": original and original.module}
            made_up = False
        elif driven and isinstance(loaded, Model) and texts and task_of(loaded).reads == "text":
            require(prompt is None and not (inputs or clicked), "this model takes only --text")
            given = {"inputs": prompt_inputs(loaded, texts)}
            given["module"], made_up = original and _modules(original), False
            items, asked = [*texts], {}
        elif driven and isinstance(loaded, Model) and (inputs or any(asked.values())):
            require(prompt is None and not sizes, "a picture needs neither --prompt nor --size")
            driving = replace(loaded, metadata=metadata)
            given = {"inputs": call_inputs(driving, inputs or (), asked)}
            given["module"], made_up = original and _modules(original), False
            items = [*(inputs or ())] if metadata == loaded.metadata else []
        else:
            require(prompt is None, "--prompt is for a program that generates: give -i")
            arrays = program_inputs(loaded, inputs, metadata, point) if inputs else None
            own = Task.recorded(original.metadata) if original else None
            items = items_of(texts or (), own or Task.of(loaded), pairs)
            arrays = text_inputs(loaded, items) if items else arrays
            if metadata == loaded.metadata and not sizes:  # Otherwise the user has prepared them.
                items += [path for path in inputs or () if path.is_file() and is_media(path)]
            original = original and original.for_task(loaded.metadata)
            given, made_up = (
                _module_call(original, loaded, arrays) if original else ({"inputs": arrays}, False)
            )
        given = {**given, "steps": steps}
    if save_references:
        with step("Recording references"):
            record_references(loaded, **given, sizes=point).save(save_references)
        _wrote(save_references)
    with step("Verifying") as progress:
        report = verify_program(
            loaded,
            **given,
            sizes=point,
            references=references,
            device=device,
            tolerance=tolerance,
            repeats=repeats,
            progress=progress,
        )
    if made_up:
        report = replace(report, notes=(MADE_UP, *report.notes))
    if items and original and original.checkpoint and (driven or isinstance(loaded, Program)):
        with step("Comparing answers"):
            report = with_answers(report, original, loaded, items, asked if driven else {})
    if heard and original and original.checkpoint and isinstance(loaded, Program) and report.ok:
        with step("Comparing transcripts"):
            report = with_transcript(report, original.module, loaded, heard[0], device)

    if json_file == Path("-"):
        print_json(report.to_json())
    else:
        print_report(report, everything)
        if json_file:
            _write(json_file, json.dumps(report.to_json(), indent=2, allow_nan=False))
    if html_file:
        _write(html_file, report.to_html(f"Verification of {program.resolve().name}"))
    if save_failure and report.reproduction:
        _wrote(report.save_failure(save_failure))
    elif save_failure and report.failed:
        messages.print("No one call shows this failure, so none was saved.")
    if not report.ok:
        raise typer.Exit(1)


def _question(text: str | None, files: Sequence[Path] | None) -> Any:
    from wgtorch.tasks.generation.rehearsal import QUESTION, asking

    return asking(files or (), text or QUESTION) if text or files else None


def _recording(
    program: Program, files: Sequence[Path] | None, device: str | None
) -> tuple[Path, Any] | None:
    """The file and its first window, if a generator that listens is given a recording."""
    task = Task.of(program)
    if not (isinstance(task, AudioTask) and files and len(files) == 1 and is_media(files[0])):
        return None
    return files[0], task.first_window(files[0], program.input_shapes[SOURCE], device)


def _modules(model: LoadedModel) -> Any:
    return {name: each.module for name, each in model.networks.items()} or model.module


def _module_call(
    model: LoadedModel, program: Program | Model, arrays: Sequence[NDArray[Any]] | None
) -> tuple[dict[str, Any], bool]:
    """The inputs, in the places of the model's own examples, and whether they were made up."""
    import torch

    from wgtorch.exporter.fx.pytrees import name_inputs, substitute
    from wgtorch.exporter.trace.flat_call import function_of
    from wgtorch.reference.flow import Flow
    from wgtorch.reference.samples import flatten_inputs, synthetic_inputs
    from wgtorch.verification.calling import method_of

    if isinstance(program, Model):
        return {"module": _modules(model), "inputs": arrays}, False
    if arrays is None and (program.sizes or program.state):  # `verify` makes up several runs.
        return {"module": model.module}, False
    args, kwargs = model.args or (), dict(model.kwargs or {})
    examples = {}
    if args or kwargs:
        function = function_of(model.module, method_of(program, model.module))
        examples = name_inputs(getattr(function, "forward", function), args, kwargs)
    ports = input_ports(program)
    made_up = arrays is None
    if arrays is None:
        shapes = [(name, tuple(tensor.shape)) for name, tensor in examples.items()]
        if shapes == [(p.name, p.shape) for p in ports] and model.real_examples is not None:
            return {"module": model.module, "inputs": args, "kwargs": kwargs}, False
        arrays = synthetic_inputs(program)
    arrays = flatten_inputs(Flow(program), list(arrays))
    if list(examples) != [port.name for port in ports]:
        return {"module": model.module, "inputs": arrays}, made_up
    pairs = zip(arrays, examples.values(), strict=True)
    filling = (torch.tensor(array).to(example.dtype) for array, example in pairs)
    args, kwargs = substitute(args, filling), substitute(kwargs, filling)
    return {"module": model.module, "inputs": args, "kwargs": kwargs}, made_up


def _write(path: Path, text: str) -> None:
    write_file(path, text.encode(errors="backslashreplace"))
    _wrote(path)


def _wrote(path: Path) -> None:
    remark(f"Wrote {path}")
