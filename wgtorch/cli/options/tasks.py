"""The flags of `wgtorch export` that record a task for a model of one's own."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from wgtorch.cli.options.panels import Panel
from wgtorch.cli.text_files import read_text
from wgtorch.errors import require
from wgtorch.program.generation import Tokenizing
from wgtorch.program.messages import located
from wgtorch.tasks.task import KEY, Task, kinds

_QUOTED = re.compile(r'"([^"]|"")+"')
_option = Panel("The task")

TaskOption = Annotated[
    list[str] | None,
    _option(
        f"{', '.join(kinds())} or none, then any settings. Default: the model's own.",
        "ANSWER [KEY=VALUE...]",
        "--task",
    ),
]
TokenizerOption = Annotated[
    str | None, _option("For a model that reads text.", "tokenizer.json|hf:NAME", "--tokenizer")
]
LabelsOption = Annotated[Path | None, _option("Class names, one a line.", "FILE", "--labels")]


def with_task_options(
    metadata: Mapping[str, Any], words: Sequence[str], tokenizer: str | None, labels: Path | None
) -> dict[str, Any]:
    """The metadata, with what the flags give in place of the model's own."""
    merged: dict[str, Any] = dict(metadata) | ({"labels": read_labels(labels)} if labels else {})
    if not words and tokenizer is None:
        return merged
    own = merged.pop(KEY, {})
    named = [word for word in words if "=" not in word] or [own.get("answer")]
    require(len(named) == 1, f"--task takes one answer, not {' and '.join(named * bool(words))}")
    require(named[0], f"say what the model is for with --task: {', '.join(kinds())}")
    if list(words) == ["none"] and tokenizer is None:
        return merged
    kept = kinds().get(named[0], Task).settings()
    document = {name: value for name, value in own.items() if name in kept}
    document |= _text_settings(tokenizer) if tokenizer is not None else {}
    document |= dict(word.split("=", 1) for word in words if "=" in word)
    return merged | Task.parse({**document, "answer": named[0]}).as_metadata()


def read_labels(path: Path) -> list[str]:
    # A blank line keeps the later labels at their indices, and a space is a letter of an alphabet.
    require(text := read_text(path, "labels").rstrip(), f"{path} is empty: it has no labels")
    labels = []
    for number, line in enumerate(text.split("\n"), 1):
        label = line.strip() or line
        # A spreadsheet quotes a cell that holds a comma, in a text file too.
        if path.suffix.lower() == ".csv" or _QUOTED.fullmatch(label):
            cell, *others = next(csv.reader([label])) or [""]
            problem = "has several columns: keep only the labels, or name the file .txt"
            require(not "".join(others).strip(), f"{path}: line {number} {problem}")
            label = cell.strip() or cell
        labels.append(label)
    return labels


def _text_settings(source: str) -> dict[str, Any]:
    from wgtorch.exporter.sources.hugging_face.text import text_settings
    from wgtorch.tasks.text import Tokenizer

    if source.startswith("hf:"):
        settings = text_settings(source.removeprefix("hf:"))
        require(settings, f"{source} has no tokenizer that is built on the tokenizers library")
        return settings
    definition = read_text(Path(source), "tokenizer")
    with located(source):
        return {"tokenizer": definition, "pad_token": Tokenizer(Tokenizing(definition)).pad_token}
