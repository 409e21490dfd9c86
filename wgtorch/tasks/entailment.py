"""Zero-shot labels for a text: an NLI model says how far it entails a sentence about each."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.tasks.inputs.lengths import lengths_of
from wgtorch.tasks.scores import chances
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import each_named
from wgtorch.tasks.text_task import Row, TextTask

TEMPLATE = "This example is {}."


def entailment_class(names: Sequence[str]) -> int | None:
    return next((at for at, name in enumerate(names) if name.lower().startswith("entail")), None)


def entailed(
    task: TextTask,
    session: Session,
    items: Sequence[Any],
    hypotheses: Sequence[str],
    *,
    apart: bool,
    cut_at: int | None,
) -> NDArray[Any]:
    """Items x hypotheses. Those `apart` are each weighed against their own contradiction."""
    entails = entailment_class(session.labels)
    require(
        task.tokenizer and entails is not None and len(session.labels) > 1,
        "this model takes no labels: for those, a classifier of texts needs an entailment class",
    )
    tokenizer, lengths = task.tokenizer_in(session), lengths_of(session.input.shape)[1]
    limit = min(lengths[-1], task.max_tokens or lengths[-1], cut_at or lengths[-1])
    cut = 0

    def rows_of(item: Any) -> list[Row]:
        nonlocal cut
        require(isinstance(item, str), f"labels are for one text, not {type(item).__name__}")
        require(item.strip(), "the text is empty")
        task.texts_of(session, (item, hypotheses[0]))
        premise, rows, shortened = tokenizer.enough(item, limit), [], False
        for hypothesis in hypotheses:
            encoding = tokenizer.pair(premise, tokenizer.enough(hypothesis, limit))
            own = [at for at, text in enumerate(encoding.sequence_ids) if text == 0]
            excess = max(len(encoding) - limit, 0)
            # To cut a text shorter than its library would is to give another answer.
            require(
                not excess or (limit == cut_at and excess < len(own)),
                f"the text and a label have more than this model's {limit:,} tokens: shorten them",
            )
            task.require_paddable(lengths, len(encoding) - excess)
            whole = np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int8)
            ids, types = (np.delete(each, own[len(own) - excess :]) for each in whole)
            rows.append(Row(ids, types))  # type: ignore[arg-type]
            shortened |= excess > 0
        cut += shortened
        return rows

    rows = [row for each in each_named(items, rows_of) for row in each]
    if cut:
        session.truncated += cut
        which = "1 text was" if cut == 1 else f"{cut:,} texts were"
        warnings.warn(f"{which} cut to the model's {limit:,} tokens", stacklevel=2)
    logits = np.empty((len(items), len(hypotheses), len(session.labels)))
    for at, (output,) in task.outputs(session, rows):
        logits[divmod(at, len(hypotheses))] = output.ravel()
    if apart or len(hypotheses) == 1:
        return chances(logits[..., entails] - logits[..., 0 if entails else -1], "sigmoid")
    return chances(logits[..., entails], "softmax")
