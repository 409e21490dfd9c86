"""`wgtorch run` on texts, recordings and photographs: the task's answer, printed or written."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table

from wgtorch.cli.array_files import check_destination, holds_arrays, write_arrays
from wgtorch.cli.console import console, plain, say
from wgtorch.cli.input_files import is_media
from wgtorch.cli.options.calls import labels_of
from wgtorch.cli.progress import step
from wgtorch.errors import require
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.drawing import format_of, write_picture
from wgtorch.tasks.embedding import Embedding, unit
from wgtorch.tasks.mask import Mask
from wgtorch.tasks.task import Task
from wgtorch.tasks.voice import Voice

_DRAWN = ("picture", "boxes", "mask", "depth", "click_mask", "diffusion")
_GIVE = {"text": "--text", "audio": "-i with a recording", "image": "-i with a picture"}
_SIMILARITIES = 256
"""The most embeddings whose matrix of similarities is given unasked: it grows as the square."""


class Answers(NamedTuple):
    task: Task
    given: list[Any]
    found: Any
    facts: dict[str, Any]
    classes: int | None
    naming: dict[str, Any]
    """What a task needs to report an answer that has only the numbers of its classes."""


def wants_answer(task: Task | None, files: Sequence[Path], output: Path | None) -> bool:
    """Arrays in, or a picture in and arrays out, ask for the program's own numbers."""
    if task is None or any(map(holds_arrays, files)):
        return False
    if task.programs or task.answer == "caption":
        return True
    if output is None:
        return task.reads != "image" or task.answer in ("picture", "boxes")
    return task.reads != "image" or (task.answer in _DRAWN and is_media(output))


def answer(
    program: Program | Model,
    texts: Sequence[Any],
    files: Sequence[Path],
    output: Path | None,
    device: str | None,
    **options: Any,
) -> Answers:
    from wgtorch.runtime.gpu.device import open_device
    from wgtorch.tasks.pipeline import Pipeline, task_of

    task = task_of(program)
    given: list[Any] = [*texts] if task.reads == "text" else [*files]
    if task.answer == "zero_shot":
        require(files or not options["labels"], "labels are for a picture: give -i")
        require(not (texts and options["labels"]), "give the labels as --text or as --labels")
        if files and (texts or options["labels"]):
            options["labels"], texts = options["labels"] or labels_of(texts), ()
        else:
            task, given = Embedding(), given or [*texts]
            options["embed"] = "picture" if files else "text"
    require(given and not (texts and files), f"this program takes {_GIVE[task.reads]}")
    if task.answer == "click_mask":
        require(options["points"] or options["box"], "say what to mask: give --point X,Y or --box")
    _check_output(task, output, len(given))
    with step("Compiling and running") as progress, Pipeline(program, device) as pipeline:
        found = pipeline(given, progress=progress, **options)
    if output is not None and task.answer == "embedding":
        write_arrays(output, {"embeddings": found})
    elif output is not None and isinstance(task, Voice):
        task.write(found[0], output)
    elif output is not None:
        write_picture(task.draw(given[0], found[0]), output)
    facts: dict[str, Any] = {"adapter": open_device(device).name, "task": task.answer}
    facts["file"] = None if output is None else str(output)
    facts |= {"truncated": pipeline.truncated} if texts else {}
    naming = {"labels": program.metadata.get("labels") or ()} if isinstance(task, Mask) else {}
    return Answers(task, given, found, facts, task.classes(program), naming)


def as_report(answers: Answers, *, similarities: bool) -> dict[str, Any]:
    task, given, found, facts, _, naming = answers
    report = dict(facts)
    report["answers"] = [
        {
            "input": each if isinstance(each, tuple) else str(each),
            task.answer: task.as_json(result, **naming),
        }
        for each, result in zip(given, found, strict=True)
    ]
    if task.answer == "embedding" and (similarities or len(given) <= _SIMILARITIES):
        report["similarities"] = (unit(found) @ unit(found).T).tolist()
    return report


def _check_output(task: Task, output: Path | None, count: int) -> None:
    paints = task.answer in ("picture", "diffusion")
    require(output or not paints, "this program makes a picture: give -o out.png")
    if task.answer == "voice":
        require(output and output.suffix.lower() == ".wav", "this program speaks: give -o out.wav")
        require(count == 1, f"-o takes the speech of one text, not of {count}: put it in quotes")
        return
    if output is None:
        return
    if task.answer == "embedding":
        check_destination(output, 1)
        return
    require(task.answer in _DRAWN, f"the {task.answer} task writes no file: use --json")
    require(count == 1, f"-o takes the picture of one input, not of {count}")
    format_of(output)


def print_answers(answers: Answers) -> None:
    task, given, found, _, classes, naming = answers
    if task.answer == "embedding" and len(given) > 1:
        scores = (unit(found[1:]) @ unit(found[0])).tolist()
        _print_ranking(f"Similarity to: {given[0]}", scores, given[1:])
    elif isinstance(given[0], tuple) and classes == 1 and all(found):
        scores = [best.score for (best,) in found]
        _print_ranking(f"Relevance to: {given[0][0]}", scores, [passage for _, passage in given])
    else:
        for item, each in zip(given, found, strict=True):
            if len(given) > 1:
                name = item[1] if isinstance(item, tuple) else str(item)
                say(name, "bold")
            _print_rows(task.rows(each, **naming) or [(f"  No {task.answer}.",)])


def _print_ranking(title: str, scores: Sequence[float], texts: Sequence[str]) -> None:
    """As plain lines, since a table of thousands of rows is slow to lay out."""
    say(title, "bold")
    ranked = sorted(zip(scores, texts, strict=True), key=lambda each: -each[0])
    _print_rows([(f"{score:8.3f}  {text}",) for score, text in ranked])


def _print_rows(rows: Sequence[tuple[str, ...]]) -> None:
    if len(rows[0]) == 1:
        say("\n".join(line for (line,) in rows))
        return
    table = Table.grid(padding=(0, 2), pad_edge=True)
    for at in range(len(rows[0])):  # Otherwise a long word, or a Chinese sentence, is cut off.
        table.add_column(justify="left" if at else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console.print(table)
