"""What checkpoints for text, pictures and audio have in common: a head, labels and files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from wgtorch.tasks.task import Task, kinds


def head_of(module: Any) -> dict[str, Any] | None:
    """The task that the model's class is for, with what its configuration says of the scores."""
    config = module.config
    answer = next((a for a, k in kinds().items() if type(module).__name__.endswith(k.heads)), None)
    if answer != "labels":
        return {"answer": answer} if answer else None
    several = config.problem_type == "multi_label_classification" or config.num_labels == 1
    scores = "sigmoid" if several else "softmax"
    return {"answer": answer, "scores": "none" if config.problem_type == "regression" else scores}


def described(module: Any, task: Mapping[str, Any] | None) -> dict[str, Any]:
    """The metadata of a model with this task, or with none."""
    names = module.config.id2label or {}
    labels, answer = (
        [names[index] for index in sorted(names)],
        (head_of(module) or {}).get("answer"),
    )
    named = labels and (labels[0] != "LABEL_0" or answer in ("labels", "spans", "boxes"))
    return ({"labels": labels} if named else {}) | (Task.parse(task).as_metadata() if task else {})


def stored(kind: Any, name: str) -> Any:
    try:
        return kind.from_pretrained(name)
    except (OSError, TypeError, ValueError):  # Each is what some class raises for a missing file.
        return None


def stored_json(name: str, file: str) -> Any:
    """One of a checkpoint's JSON files. One that it lacks is empty."""
    try:
        return json.loads(Path(cached_file(name, file) or "").read_bytes())
    except OSError:
        return {}
