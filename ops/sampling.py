"""Choosing the next token on the GPU, so that generation reads nothing back but ids.

The rules, and their order, are those of transformers' `generate`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.timestamps import Timestamps

NEXT_TOKEN = "wgtorch.next_token.default"
NO_TOKEN = -1
"""The result when the best score is not a finite number."""
THREADS = 256
BLOCK = 4 * THREADS


class Ban(enum.IntFlag):
    """When a token may not be chosen. Each token has a set of these."""

    ALWAYS = 1
    AT_FIRST = 2
    UNTIL_LONG_ENOUGH = 4
    AS_A_LANGUAGE = 8


class Choice(NamedTuple):
    """The settings, in the order in which a float tensor holds them.

    `first` and `long_enough` are lengths of the history. The `banned` apply at every length.
    Each half of the seed has 24 bits.
    """

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    seed_low: int = 0
    seed_high: int = 0
    first: int = 0
    long_enough: int = 0
    banned: int = Ban.ALWAYS


def _in_torch(
    torch: Any,
    logits: Any,
    history: Any,
    bans: Any,
    settings: Any,
    timestamps: Sequence[int] = (),
    ends: Any = None,
) -> Any:
    if ends is None:
        return _one_row(torch, logits, history, bans, settings.flatten(), timestamps)
    texts = (history.flatten()[slot * room :][: at + 1] for slot, at, _, room in ends.tolist())
    rows = zip(logits, texts, settings, strict=True)
    return torch.cat([_one_row(torch, a, text, bans, own, timestamps) for a, text, own in rows])


def _one_row(
    torch: Any, logits: Any, history: Any, bans: Any, settings: Any, timestamps: Sequence[int]
) -> Any:
    choice, tokens = Choice(*settings.tolist()), history.long().flatten().tolist()
    scores, size, penalty = logits.flatten().clone(), len(tokens), choice.repetition_penalty
    seen = scores[tokens]
    scores[tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if (n := int(choice.no_repeat_ngram_size)) > 0:
        ends = (i for i in range(n - 1, size) if tokens[i - n + 1 : i] == tokens[size - n + 1 :])
        scores[[tokens[i] for i in ends]] = -math.inf
    active = int(choice.banned) | Ban.AT_FIRST * (size == choice.first)
    scores[bans & (active | Ban.UNTIL_LONG_ENOUGH * (size < choice.long_enough)) != 0] = -math.inf
    if timestamps:
        Timestamps(*timestamps).in_torch(scores, tokens, int(choice.first))
    if not scores.max().isfinite():
        return torch.tensor([[NO_TOKEN]])
    if choice.temperature > 0:
        scores = (scores.double() - scores.max()) / choice.temperature
        if 0 < choice.top_k < len(scores):
            scores[scores < scores.topk(int(choice.top_k)).values[-1]] = -math.inf
        if choice.top_p < 1:
            ranked = scores.sort(descending=True).values
            last = (ranked.softmax(0).cumsum(0) < choice.top_p).sum().clamp(max=len(scores) - 1)
            scores[scores < ranked[last]] = -math.inf
        scores[scores.exp() < choice.min_p] = -math.inf
        stream = _mixed(_mixed(_mixed(int(choice.seed_high)) ^ int(choice.seed_low)) ^ size)
        uniform = (_mixed(_mixed(torch.arange(len(scores))) ^ stream).double() + 0.5) / 2**32
        scores -= (-(-uniform).log1p()).log()
    return scores.argmax().reshape(1, 1)


def _mixed(x: Any) -> Any:
    """As in kernels/choose_token.wgsl."""
    x = (x + 0x9E3779B9) % 2**32
    x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
    x = (x ^ x >> 15) * 0x735A2D97 % 2**32
    return x ^ x >> 15


@operator(
    NEXT_TOKEN,
    "Tensor logits, Tensor history, Tensor bans, Tensor settings, int[] timestamps=[], "
    "Tensor? ends=None",
    reference=_in_torch,
)
def next_token(
    graph: Graph,
    logits: Value,
    history: Value,
    bans: Value,
    settings: Value,
    timestamps: Sequence[int],
    ends: Value | None,
) -> Value:
    """A token for each row of the logits and of the settings, as [rows, 1].

    `ends` has the place of each row's last token (see ops/cache.py), and `history` the tokens of
    every slot. Without `ends` there is one row, and the history is all its own.
    """
    require(not ends or (ends.shape[1:] == (4,) and not ends.is_float), "ends must be places")
    rows, length, count = ends.shape[0] if ends else 1, history.size, bans.size
    sound = logits.is_float and count and not varies(count) and logits.size == rows * count
    require(sound, "there must be a logit for each token")
    require(not history.is_float and length, "the history must hold at least one token")
    require(not bans.is_float and bans.shape == (count,), f"bans must be {count} integers")
    fields = len(Choice._fields)
    sound = settings.is_float and settings.size == rows * fields
    require(sound, f"settings must be {fields} floats for each row")
    blocks, scans = ceil_div(count, BLOCK), 8 * ceil_div(length, THREADS)
    constants: dict[str, Any] = {"TOKENS": count, "BLOCK": BLOCK, "BLOCKS": blocks}
    constants |= {name.upper(): place for place, name in enumerate(Choice._fields)}
    constants |= {name: int(ban) for name, ban in Ban.__members__.items()}
    constants |= {"NO_TOKEN": NO_TOKEN, "whole": None if ends else length}

    known = {"history": history.reshape([length]), "settings": settings.reshape([rows, fields])}
    known |= {"ends": ends} if ends else {}
    inputs = {"logits": logits.reshape([rows, count]), "bans": bans, **known}
    kernel = Kernel("blocks", "score_tokens.wgsl", rows * blocks, THREADS, constants, scans)
    inputs = {"scores": graph.launch("scores", [kernel], inputs, [rows, count]), **known}
    if timestamps:
        require(len(timestamps) == len(Timestamps._fields), "timestamps must be three tokens")
        inputs = inputs | {"scores": Timestamps(*timestamps).applied(graph, inputs, constants)}
    kernel = Kernel("radix", "choose_token.wgsl", rows, THREADS, constants, 55 * blocks + 2500)
    return graph.launch("choose", [kernel], inputs, (rows, 1), "int64")
