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
TOP_LOGPROBS = "wgtorch.top_logprobs.default"
MOST_LOGPROBS, MOST_BIASES = 20, 1024
NO_TOKEN = -1
"""The result when the best score is not a finite number."""
THREADS = 256
BLOCK = 4 * THREADS
_FEW_BLOCKS = 8
"""One workgroup reads so many sooner than another dispatch could find their peaks."""


class Ban(enum.IntFlag):
    """When a token may not be chosen. Each token has a set of these."""

    ALWAYS = 1
    AT_FIRST = 2
    UNTIL_LONG_ENOUGH = 4
    AS_A_LANGUAGE = 8


class Choice(NamedTuple):
    """The settings, in the order in which a float tensor holds them.

    `first` and `long_enough` are lengths of the history. The `banned` apply at every length.
    Each half of the seed has 24 bits. The presence and frequency penalties count from `first`.
    `biases` and `logprobs` say how many there are, and `masked` whether the row's mask applies.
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
    presence_penalty: float = 0
    frequency_penalty: float = 0
    biases: int = 0
    masked: int = 0
    logprobs: int = 0


def _in_torch(
    torch: Any,
    logits: Any,
    history: Any,
    bans: Any,
    settings: Any,
    timestamps: Sequence[int] = (),
    ends: Any = None,
    biases: Any = None,
    mask: Any = None,
) -> Any:
    texts, chosen = [history], []
    if ends is not None:
        texts = [history.flatten()[slot * room :][: at + 1] for slot, at, _, room in ends.tolist()]
    logits, settings = logits.reshape(len(texts), -1).clone(), settings.reshape(len(texts), -1)
    for row, (scores, text) in enumerate(zip(logits, texts, strict=True)):
        choice, everyone = Choice(*settings[row].tolist()), torch.arange(len(scores))
        if biases is not None:
            tokens, amounts = biases[row].reshape(-1, 2)[: int(choice.biases)].T
            scores[tokens.long()] += amounts
        if mask is not None and choice.masked:
            scores[mask[row].long()[everyone // 32] >> everyone % 32 & 1 == 0] = -math.inf
        chosen.append(_one_row(torch, scores, text, bans, settings[row], timestamps))
    return torch.cat(chosen)


def _one_row(
    torch: Any, logits: Any, history: Any, bans: Any, settings: Any, timestamps: Sequence[int]
) -> Any:
    choice, tokens = Choice(*settings.tolist()), history.long().flatten().tolist()
    scores, size, penalty = logits.flatten().clone(), len(tokens), choice.repetition_penalty
    seen = scores[tokens]
    scores[tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
    counts = torch.bincount(history.long().flatten()[int(choice.first) :], minlength=len(scores))
    scores -= choice.presence_penalty * (counts > 0) + choice.frequency_penalty * counts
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
    "Tensor? ends=None, Tensor? biases=None, Tensor? mask=None",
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
    biases: Value | None,
    mask: Value | None,
) -> Value:
    """A token for each row of the logits and of the settings, as [rows, 1].

    `ends` has the place of each row's last token (see ops/cache.py), and `history` the tokens of
    every slot. Without `ends` there is one row, and the history is all its own. A row of
    `biases` has pairs of a token and what to add to its logit, and a row of `mask` has a bit for
    each token, set if it is allowed.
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
    constants |= {"PAIRS": biases.shape[-1] // 2 if biases else 0, "has_mask": bool(mask)}
    if biases:
        require(biases.is_float and biases.shape[:-1] == (rows,), "biases must be rows of floats")
        inputs["biases"] = biases
    if mask:
        sound = not mask.is_float and mask.shape == (rows, ceil_div(count, 32))
        require(sound, "the mask must have a bit for each token")
        inputs["mask"] = mask
    kernel = Kernel("blocks", "score_tokens.wgsl", rows * blocks, THREADS, constants, scans)
    inputs = {"scores": graph.launch("scores", [kernel], inputs, [rows, count]), **known}
    if timestamps:
        require(len(timestamps) == len(Timestamps._fields), "timestamps must be three tokens")
        inputs = inputs | {"scores": Timestamps(*timestamps).applied(graph, inputs, constants)}
    constants = constants | {"has_peaks": blocks > _FEW_BLOCKS}
    if constants["has_peaks"]:
        kernel = Kernel("blocks", "block_peaks.wgsl", rows * blocks, THREADS, constants, 40)
        scores = {"scores": inputs["scores"]}
        peaks = graph.launch("peaks", [kernel], scores, (rows, blocks), "int32")
        inputs = inputs | {"peaks": peaks}
    kernel = Kernel("radix", "choose_token.wgsl", rows, THREADS, constants, 55 * blocks + 2500)
    return graph.launch("choose", [kernel], inputs, (rows, 1), "int64")


def _logprobs_in_torch(torch: Any, logits: Any, chosen: Any, settings: Any) -> Any:
    result = logits.new_zeros(len(logits), MOST_LOGPROBS + 1, 2)
    for row, scores in enumerate(logits.log_softmax(-1)):
        best = logits[row].argsort(descending=True, stable=True)[:MOST_LOGPROBS]
        tokens = torch.cat([chosen[row].long().clamp(0, len(scores) - 1), best])
        tokens = tokens[: max(int(Choice(*settings[row].tolist()).logprobs), 0)]
        result[row, : len(tokens)] = torch.stack([tokens.to(scores), scores[tokens]], 1)
    return result


@operator(
    TOP_LOGPROBS, "Tensor logits, Tensor chosen, Tensor settings", reference=_logprobs_in_torch
)
def top_logprobs(graph: Graph, logits: Value, chosen: Value, settings: Value) -> Value:
    """For each row, as many pairs of a token and its log-probability as its settings ask for.

    The chosen token is the first, and the likeliest follow. The rest of the result is zeros.
    """
    sound = logits.is_float and len(logits.shape) == 2 and not varies(logits.shape[1])
    require(sound and logits.shape[1], "there must be a row of logits for each choice")
    rows, count = logits.shape
    require(not chosen.is_float and chosen.shape == (rows, 1), "each row must have one token")
    require(settings.shape == (rows, len(Choice._fields)), "each row must have its settings")
    places = MOST_LOGPROBS + 1
    constants = {"TOKENS": count, "PLACES": places, "LOGPROBS": Choice._fields.index("logprobs")}
    inputs = {"logits": logits, "chosen": chosen.reshape([rows]), "settings": settings}
    work = (places + 1) * (ceil_div(count, THREADS) + 16)
    kernel = Kernel("passes", "top_logprobs.wgsl", rows, THREADS, constants, work)
    return graph.launch("logprobs", [kernel], inputs, (rows, places, 2), "float32")
