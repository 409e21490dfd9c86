"""`wgtorch run`: files in, files or a summary out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from rich.table import Table

from wgtorch.cli.array_files import check_destination, holds_arrays, write_arrays
from wgtorch.cli.commands.run_task import answer, as_report, print_answers, wants_answer
from wgtorch.cli.console import console, plain, print_json, remark, say
from wgtorch.cli.input_files import program_inputs
from wgtorch.cli.options.calls import (
    BoxOption,
    CandidatesOption,
    MultiLabelOption,
    NegativePointsOption,
    PointsOption,
    TemplateOption,
    clicks,
    labels_of,
)
from wgtorch.cli.options.images import (
    CropOption,
    InterpolationOption,
    MeanOption,
    StdOption,
    with_image_options,
)
from wgtorch.cli.options.making import (
    GuidanceOption,
    NegativePromptOption,
    SeedOption,
    SpeakerOption,
    SpeedOption,
    StepsOption,
)
from wgtorch.cli.options.running import DeviceOption, InputsOption, JsonOption, ProgramArgument
from wgtorch.cli.options.shapes import SizesOption, given_sizes
from wgtorch.cli.options.texts import (
    PairsOption,
    PromptNameOption,
    PromptOption,
    SimilaritiesOption,
    TextsOption,
    items_of,
)
from wgtorch.cli.progress import step
from wgtorch.errors import require
from wgtorch.ops.core.sizes import describe
from wgtorch.program.loading import load
from wgtorch.tasks.labels import Labels
from wgtorch.tasks.scores import chances
from wgtorch.tasks.task import Task
from wgtorch.tasks.transcript import Transcript

_LABELLED_ROWS = 16


def run(
    program: ProgramArgument,
    inputs: InputsOption = None,
    texts: TextsOption = None,
    pairs: PairsOption = None,
    prompt: PromptOption = None,
    prompt_name: PromptNameOption = None,
    similarities: SimilaritiesOption = False,
    candidates: CandidatesOption = None,
    template: TemplateOption = None,
    multi_label: MultiLabelOption = False,
    points: PointsOption = None,
    negative_points: NegativePointsOption = None,
    box: BoxOption = None,
    seed: SeedOption = None,
    steps: StepsOption = None,
    guidance: GuidanceOption = None,
    negative_prompt: NegativePromptOption = None,
    speaker: SpeakerOption = None,
    speed: SpeedOption = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .npy, .npz, .safetensors, picture or .wav.",
        ),
    ] = None,
    sizes: SizesOption = None,
    top: Annotated[
        int | None,
        typer.Option(min=0, help="How many labels or spans. Default: 5, or all that you give."),
    ] = None,
    threshold: Annotated[float, typer.Option(help="The score that a box must exceed.")] = 0.5,
    device: DeviceOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a program on texts, recordings, pictures or arrays."""
    from wgtorch.runtime.gpu.runner import Runner
    from wgtorch.runtime.inputs import sizes_of_inputs

    with step("Loading"):
        loaded = load(program)
    metadata = with_image_options(loaded.metadata, mean, std, crop, interpolation)
    task = Task.of(loaded)
    items = items_of(texts or (), task, bool(pairs) if candidates else pairs)
    require(
        not (isinstance(task, Transcript) and task.mel and (output or prompt))
        or any(map(holds_arrays, inputs or ())),
        "subtitles and a prompt are for `wgtorch generate`: give it -i, with -o or --prompt",
    )
    require(texts or (prompt, prompt_name) == (None, None), "a prompt needs --text")
    asked: dict[str, Any] = {"labels": labels_of(candidates), "template": template}
    asked |= {"multi_label": multi_label or None}
    asked |= clicks(points, negative_points, box)
    asked |= {"steps": steps, "guidance": guidance, "negative_prompt": negative_prompt}
    asked |= {"seed": seed, "speaker": speaker, "speed": speed}
    if (
        texts
        or any(each not in (None, []) for each in asked.values())
        or wants_answer(task, inputs or (), output)
    ):
        require(not sizes, "--size is for arrays: the task chooses its own sizes")
        if metadata != loaded.metadata:
            loaded = dataclasses.replace(loaded, metadata=metadata)
        options = {"top": top, "threshold": threshold, "prompt": prompt, "prompt_name": prompt_name}
        answers = answer(loaded, items, inputs or (), output, device, **options, **asked)
        if as_json:
            print_json(as_report(answers, similarities=similarities))
        else:
            print_answers(answers)
            remark(_closing(answers.facts))
        return
    if output is not None:
        check_destination(output, len(loaded.outputs))
    arrays = program_inputs(loaded, inputs, metadata, given_sizes(loaded, sizes))
    with step("Compiling and running"), Runner(loaded, device) as runner:
        results = dict(zip(loaded.output_names, runner.run(*arrays), strict=True))
        adapter = runner.device.name
    if output is not None:
        write_arrays(output, results)
    labels = (loaded.metadata.get("labels") or ()) if isinstance(task, Labels | None) else ()
    task = task if isinstance(task, Labels) else Labels()
    report = {
        "adapter": adapter,
        "file": None if output is None else str(output),
        "sizes": sizes_of_inputs(loaded, arrays),
        "outputs": [
            {"name": name, **_summary(array), "top": _top_labels(array, task, labels, top)}
            for name, array in results.items()
        ],
    }
    (print_json if as_json else _print_report)(report)


def _summary(array: NDArray[Any]) -> dict[str, Any]:
    finite = array[np.isfinite(array)]
    return {
        "shape": list(array.shape),
        "dtype": array.dtype.name,
        "min": float(finite.min()) if finite.size else None,
        "mean": float(finite.mean(dtype=np.float64)) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "nonFinite": array.size - finite.size,
    }


def _top_labels(
    array: NDArray[Any], task: Labels, labels: Sequence[str], count: int | None
) -> list[list[dict[str, Any]]]:
    """The best labels of each row of scores, or nothing if the array is not a classifier's."""
    count = 5 if count is None else count
    array = array.reshape(array.shape[:2]) if set(array.shape[2:]) == {1} else array
    scores = array.dtype.kind == "f" and array.ndim in (1, 2) and array.shape[-1] == len(labels)
    if not (scores and count and array.size and np.isfinite(array).all()):
        return []
    rows = []
    for row in array.reshape(-1, len(labels)).astype(np.float64):
        shares = chances(row, task.scores)
        best = np.argsort(-row, kind="stable")[:count].tolist()
        rows.append(
            [
                {"index": i, "label": labels[i], "score": row[i], "probability": shares[i]}
                for i in best
            ]
        )
    return rows


def _print_report(report: Mapping[str, Any]) -> None:
    for output in report["outputs"]:
        line = plain(output["name"], "bold")
        line.append(f"  {output['dtype']} {output['shape']}", "not bold")
        for figure in ("min", "mean", "max"):
            if output[figure] is not None:
                line.append(f"  {figure} {output[figure]:.4g}", "not bold")
        if output["nonFinite"]:
            line.append(f"  {output['nonFinite']:,} infinite or NaN", "red")
        console.print(line, soft_wrap=True)
        for position, row in enumerate(output["top"][:_LABELLED_ROWS]):
            table = Table.grid(padding=(0, 2), pad_edge=True)
            table.add_column(justify="right")
            if len(output["top"]) > 1:
                table.add_row("", plain(f"item {position}", "dim"))
            for entry in row:
                table.add_row(f"{entry['probability']:.1%}", plain(entry["label"]))
            console.print(table)
        if len(output["top"]) > _LABELLED_ROWS:
            console.print(f"  --json has the labels of all {len(output['top'])} items.")
    say(_closing(report), "dim")


def _closing(report: Mapping[str, Any]) -> str:
    written = f" Wrote {report['file']}." if report["file"] else ""
    at = f" at {describe(report['sizes'])}" if report.get("sizes") else ""
    return f"Ran{at} on {report['adapter']}.{written}"
