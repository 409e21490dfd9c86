"""`wgtorch run` on texts, recordings and photographs: the task's answer, printed or written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table

from wgtorch.cli.common import console, plain, step
from wgtorch.cli.files import check_destination, holds_arrays, is_image, write_arrays
from wgtorch.errors import WgtorchError, require
from wgtorch.program.model import Program
from wgtorch.program.task import Task
from wgtorch.writing import replacing

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".tiff": "TIFF"}
_GIVE = {"text": "--text", "audio": "-i with a recording", "image": "-i with a picture"}


def wants_answer(task: Task | None, files: Sequence[Path], output: Path | None) -> bool:
    """Arrays in, or a picture in and arrays out, ask for the program's own numbers."""
    if task is None or any(map(holds_arrays, files)):
        return False
    drawn = task.answer in ("picture", "boxes") and (output is None or is_image(output))
    return drawn or task.reads != "image"


def answer(
    program: Program,
    texts: Sequence[str],
    files: Sequence[Path],
    output: Path | None,
    device: str | None,
    **options: Any,
) -> dict[str, Any]:
    from wgtorch.runtime.gpu.device import open_device
    from wgtorch.tasks.answers import unit
    from wgtorch.tasks.boxes import draw_boxes
    from wgtorch.tasks.pipeline import Pipeline, task_of

    task = task_of(program)
    given: list[Any] = [*texts] if task.reads == "text" else [*files]
    require(given and not (texts and files), f"this program takes {_GIVE[task.reads]}")
    _check_output(task, output, len(given))
    with step("Compiling and running") as progress, Pipeline(program, device) as pipeline:
        found = pipeline(given, progress=progress, **options)
    report: dict[str, Any] = {
        "adapter": open_device(device).name,
        "file": None if output is None else str(output),
        "task": task.answer,
        "answers": [
            {"input": str(each), task.answer: _as_json(task, result)}
            for each, result in zip(given, found, strict=True)
        ],
    }
    if task.answer == "embedding":
        report["similarities"] = (unit(found) @ unit(found).T).tolist()
        if output is not None:
            write_arrays(output, {"embeddings": found})
    elif output is not None:
        image = draw_boxes(given[0], found[0]) if task.answer == "boxes" else found[0]
        kind = _FORMATS[output.suffix.lower()]
        lost = kind == "JPEG" and image.has_transparency_data
        require(not lost, f"{output}: a JPEG cannot keep the picture's transparency: use .png")
        try:
            with replacing(output) as draft:
                image.save(draft, kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
        except ValueError as error:  # Each format has a largest size.
            raise WgtorchError(f"{output}: {error}") from None
    return report


def _check_output(task: Task, output: Path | None, count: int) -> None:
    require(output or task.answer != "picture", "this program makes a picture: give -o out.png")
    if output is None:
        return
    if task.answer == "embedding":
        check_destination(output, 1)
        return
    require(task.reads == "image", f"the {task.answer} task writes no file: use --json")
    require(count == 1, f"-o takes the picture of one input, not of {count}")
    problem = f"{output}: pictures are written as {', '.join(_FORMATS)}"
    require(output.suffix.lower() in _FORMATS, problem)


def _as_json(task: Task, result: Any) -> Any:
    match task.answer:
        case "embedding":
            return result.tolist()
        case "picture":
            return {"width": result.width, "height": result.height}
        case "transcript":
            return result
    return [asdict(each) for each in result]


def print_answers(report: Mapping[str, Any], task: Task) -> None:
    kind, answers = report["task"], report["answers"]
    if kind == "embedding":
        _print_embeddings(answers, report["similarities"])
    for each in answers if kind != "embedding" else ():
        if len(answers) > 1:
            console.print(plain(each["input"], "bold"), soft_wrap=True)
        if kind == "transcript":
            console.print(plain(each[kind]), soft_wrap=True)
        elif kind == "picture":
            console.print(plain("{width} x {height} pixels".format(**each[kind])))
        else:
            _print_findings(each[kind], kind, ".4g" if task.scores == "none" else ".1%")


def _print_findings(findings: Sequence[Mapping[str, Any]], kind: str, form: str) -> None:
    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(justify="right")
    for found in findings:
        cells = [plain(format(found["score"], form)), plain(found["label"])]
        if kind == "spans":
            cells += plain(found["text"], "bold"), plain("{start}..{end}".format(**found), "dim")
        elif kind == "boxes":
            place = "({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f})"
            cells.append(plain(place.format(**found), "dim"))
        table.add_row(*cells)
    console.print(table if findings else f"  No {kind}.")


def _print_embeddings(answers: Sequence[Mapping[str, Any]], similarities: Any) -> None:
    if len(answers) == 1:
        vector = answers[0]["embedding"]
        start = " ".join(f"{number:.4f}" for number in vector[:6])
        console.print(plain(f"{len(vector)} numbers: {start} ... (--json or -o gives them all)"))
        return
    console.print(plain(f"Similarity to: {answers[0]['input']}", "bold"), soft_wrap=True)
    others = zip(similarities[0][1:], answers[1:], strict=True)
    ranked = [{"score": score, "label": each["input"]} for score, each in others]
    _print_findings(sorted(ranked, key=lambda each: -each["score"]), "texts", ".3f")
