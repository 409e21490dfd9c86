"""The flags that give texts to a program's task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

from wgtorch.cli.options.panels import Panel
from wgtorch.errors import require
from wgtorch.tasks.question import Question
from wgtorch.tasks.task import Task

_option = Panel("Texts as inputs")

TextsOption = Annotated[list[str] | None, _option("For a model of text.", "TEXT...", "--text")]
PairsOption = Annotated[
    bool | None,
    _option(
        "Pair the first text with each other one, as for a reranker.", None, "--pairs/--no-pairs"
    ),
]
PromptOption = Annotated[str | None, _option("Put before each text to embed.", "TEXT", "--prompt")]
PromptNameOption = Annotated[
    str | None, _option("Use the embedder's own prompt of this name.", "NAME", "--prompt-name")
]
SimilaritiesOption = Annotated[
    bool,
    _option("With --json, give them however many embeddings there are.", None, "--similarities"),
]


def items_of(texts: Sequence[str], task: Task | None, pairs: bool | None) -> list[Any]:
    """The texts, or the first of them paired with each other one."""
    require(not pairs or texts[1:], "--pairs needs --text with a query and at least one passage")
    usual = isinstance(task, Question) or getattr(task, "reranker", False)
    if texts[1:] and (usual if pairs is None else pairs):
        return [(texts[0], passage) for passage in texts[1:]]
    return list(texts)
