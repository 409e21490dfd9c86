"""Beam search, by the rules of transformers' `generate`.

Each beam is a prompt, whose logits are read back. A slot that holds its parent reads one token for
it, and any other reads from where they part, so no cache is ever copied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.generation import Generation, Settings
from wgtorch.tasks.generation.scheduler import NO_CHOICE

Scores = NDArray[Any]


def search(
    logits_after: Callable[[list[list[int]]], Sequence[Scores]],
    prompt: list[int],
    count: int,
    settings: Settings,
    facts: Generation,
    forced_last: int | None,
) -> list[int]:
    """The best text of up to `count` tokens after the prompt."""
    width, penalty, stopping = settings.num_beams, settings.length_penalty, settings.early_stopping
    beams, finished = [(0.0, prompt)], list[tuple[float, list[int]]]()
    for made in range(1, count + 1):
        forced = facts.forced_first if len(prompt) + made == 2 else None
        forced = forced_last if made == count and forced_last is not None else forced
        texts = [text for _, text in beams]
        if forced is None:
            pairs = zip(logits_after(texts), ([*map(int, text)] for text in texts), strict=True)
            rows = [_log_chances(*pair, len(prompt), settings, facts) for pair in pairs]
            totals = np.stack(rows) + np.array([[score] for score, _ in beams], np.float32)
            best = _best(totals, max(2, 1 + len(facts.end_tokens)) * width)
        else:
            best = [(score, number, forced) for number, (score, _) in enumerate(beams)]
        beams = []
        for rank, (score, number, token) in enumerate(best):
            if token not in facts.end_tokens and made < count:
                beams.append((score, [*texts[number], token]))
            elif rank < width:
                finished.append((score / made**penalty, [*texts[number], token]))
        beams, finished = beams[:width], sorted(finished, key=lambda each: -each[0])[:width]
        if not beams:
            break
        longest = count if stopping == "never" and penalty > 0 else made
        if finished[width - 1 :] and (
            stopping is True or beams[0][0] / longest**penalty <= finished[-1][0]
        ):
            break
    require(finished, NO_CHOICE)
    return finished[0][1][len(prompt) :]


def _log_chances(
    logits: Scores, text: list[int], prompt: int, settings: Settings, facts: Generation
) -> Scores:
    """The sampler's rules, which here apply after the softmax."""
    scores, length = _normalised(logits), len(text)
    scores[text] *= settings.repetition_penalty
    if n := settings.no_repeat_ngram_size:
        ends = (i for i in range(n - 1, length) if text[i - n + 1 : i] == text[length - n + 1 :])
        scores[[text[i] for i in ends]] = -math.inf
    banned = [*facts.suppressed, *facts.end_tokens * (length < settings.long_enough(prompt))]
    first = prompt + (prompt == 1 and facts.forced_first is not None)
    banned += facts.suppressed_first * (length == first)
    scores[[token for token in banned if token < len(scores)]] = -math.inf
    return _normalised(scores) if facts.renormalises else scores


def _normalised(scores: Scores) -> Scores:
    with np.errstate(invalid="ignore"):
        shifted: Scores = scores - scores.max()
        shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _best(totals: Scores, count: int) -> list[tuple[float, int, int]]:
    """Scores with their beam and token, highest first."""
    flat = totals.ravel()
    places = np.argpartition(-flat, min(count, flat.size) - 1)[:count].tolist()
    places = sorted((at for at in places if flat[at] > -math.inf), key=lambda at: (-flat[at], at))
    tokens = totals.shape[1]
    return [(float(flat[at]), at // tokens, at % tokens) for at in places]
