"""Prefill and decode: the steps that follow a prompt, and what the KV cache holds after them."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.sampling import NO_TOKEN, Ban, Choice
from wgtorch.program.generation import (
    SETTINGS,
    SOURCE,
    START,
    TOKENS,
    TOTAL,
    Generation,
    Settings,
    with_sampler,
)
from wgtorch.program.model import Program
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.stepper import Stepper
from wgtorch.tasks.generation.cache import Cached

_SEED_HALF = 2**24


@dataclass
class Outcome:
    """How a generation went, or is going.

    `stop` is `end` for an end token, `length` for `max_new_tokens`, `context` for a full context,
    and None until then. Of the prompt's tokens, `reused` were still in the cache.
    `language` is the one that a model of speech detected.
    """

    prompt_tokens: int = 0
    reused: int = 0
    new_tokens: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    stop: str | None = None
    language: str | None = None

    @property
    def tokens_per_second(self) -> float:
        """After the first."""
        taken = self.seconds - self.first_token_seconds
        return (self.new_tokens - 1) / taken if taken > 0 else 0.0


class Decoder:
    def __init__(self, program: Program, device: DeviceChoice) -> None:
        self._facts, self._chunk = Generation.of(program), program.sizes["length"].max
        self.stepper = Stepper(with_sampler(program), device)
        self._cached = Cached(self._facts.rope_switch)
        self._held: dict[str, int] = {}
        """The sizes of the encoder's input."""

    def steps(
        self,
        outcome: Outcome,
        prompt: list[int],
        source: tuple[NDArray[Any], dict[str, int]] | None,
        settings: Settings,
        seed: int,
    ) -> Iterator[int]:
        """The outcome has its `stop` by the time that the last token is yielded."""
        facts, stepper, length = self._facts, self.stepper, len(prompt)
        wanted = settings.most_new_tokens(length, facts.context)
        if wanted == 0:
            outcome.stop = "length"
            return
        stepper.abandon()
        if source:
            self._cached.tokens, self._held = [], source[1]
            stepper.write({SOURCE: source[0]})
            stepper.hold(self._point(0, 1))
        if NO_TOKEN in prompt:
            at = prompt.index(NO_TOKEN)
            (prompt[at],) = self._chosen(prompt[at - 1 : at], Choice(banned=Ban.AS_A_LANGUAGE), 1)
            outcome.language = next(k for k, v in facts.languages.items() if v == prompt[at])

        shared = {name: value for name, value in vars(settings).items() if name in Choice._fields}
        high, low = divmod(seed % _SEED_HALF**2, _SEED_HALF)
        least = settings.min_new_tokens
        long_enough = length + least if least else settings.min_length
        forced = [facts.forced_first] if length == 1 and facts.forced_first is not None else []
        choice = Choice(**shared, seed_low=low, seed_high=high, long_enough=long_enough)
        choice = choice._replace(first=length + len(forced))
        count = min(wanted, facts.context - length)
        outcome.reused = self._cached.reusable(prompt)
        chosen = self._chosen(prompt + forced, choice, count - len(forced))
        for made in range(1, count + 1):
            token = forced.pop() if forced else next(chosen)
            if made == wanted and facts.forced_last is not None:
                token, outcome.stop = facts.forced_last, "length"
            elif token in facts.end_tokens:
                outcome.stop = "end"
            elif made == count:
                outcome.stop = "length" if made == wanted else "context"
            yield token

    def _chosen(self, prompt: list[int], choice: Choice, count: int) -> Iterator[int]:
        """The `count` tokens that follow a prompt."""
        known = list(prompt)
        for stretch in self._cached.stretches(len(prompt), count):
            for token in self._stretch(known.copy(), choice, stretch):
                known.append(token)
                yield token

    def _stretch(self, prompt: list[int], choice: Choice, count: int) -> Iterator[int]:
        stepper, chunk = self.stepper, self._chunk
        past = self._cached.begin(prompt)
        # A token counts as cached only once its run is known to have ended well.
        cached = self._cached.tokens
        stepper.write({SETTINGS: np.array(choice, np.float32)})
        if self._facts.rope_switch:
            stepper.write({TOTAL: np.array([len(prompt)], np.int32)})
        known, end = list(prompt), len(prompt) + count - 1
        pending: collections.deque[int] = collections.deque()
        while pending or past < end:
            # Running ahead waits for the first token, which it would delay.
            ahead = past < len(prompt) or len(known) > len(prompt)
            if stepper.has_room and past < end and ahead:
                piece = prompt[past : past + chunk]
                if piece:
                    stepper.write({TOKENS: np.array(piece, np.int32)})
                stepper.start(self._point(past, len(piece) or 1))
                pending.append(past := past + (len(piece) or 1))
                continue
            token = stepper.finish()
            cached += known[len(cached) : pending.popleft()]
            if len(cached) >= len(prompt):
                require(
                    token != NO_TOKEN,
                    "no token can follow: the logits are NaN or infinite, or every token is "
                    "banned. If this is an fp16 program, `wgtorch verify` finds the overflow.",
                )
                known.append(token)
                yield token

    def _point(self, past: int, length: int) -> dict[str, int]:
        return {**self._held, START: past + 1, "length": length}
