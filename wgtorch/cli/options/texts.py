"""The flags that give texts to a program's task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from wgtorch.errors import require
from wgtorch.tasks.question import Question
from wgtorch.tasks.task import Task


def _option(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Texts as inputs")


TextsOption = Annotated[list[str] | None, _option("--text", "For a model of text.", "TEXT...")]
PairsOption = Annotated[
    bool | None,
    _option("--pairs/--no-pairs", "Pair the first text with each other one, as for a reranker."),
]
PromptOption = Annotated[str | None, _option("--prompt", "Put before each text to embed.", "TEXT")]
PromptNameOption = Annotated[
    str | None, _option("--prompt-name", "Use the embedder's own prompt of this name.", "NAME")
]
SimilaritiesOption = Annotated[
    bool, _option("--similarities", "With --json, give them however many embeddings there are.")
]


def items_of(texts: Sequence[str], task: Task | None, pairs: bool | None) -> list[Any]:
    """The texts, or the first of them paired with each other one."""
    require(not pairs or texts[1:], "--pairs needs --text with a query and at least one passage")
    usual = isinstance(task, Question) or getattr(task, "reranker", False)
    if texts[1:] and (usual if pairs is None else pairs):
        return [(texts[0], passage) for passage in texts[1:]]
    return list(texts)
