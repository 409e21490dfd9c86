"""A program on a device, and the tokens of each reply that it is asked for."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.sampling import MOST_BIASES, NO_TOKEN, Ban, Choice
from wgtorch.program.capacity import extents
from wgtorch.program.generation import (
    BIASES,
    LOGPROBS,
    MASK,
    Generation,
    Settings,
    limit_of,
    with_sampler,
)
from wgtorch.program.model import Program
from wgtorch.program.steps import ALIGNMENT, LENGTH, LOGITS, is_packed
from wgtorch.runtime.compiler.memory import TooLargeError
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.stepper import Stepper
from wgtorch.tasks.generation import beams
from wgtorch.tasks.generation.cache import Memory
from wgtorch.tasks.generation.scheduler import Arrays, Job, Scheduler, Source

_SEED_HALF = 2**24
_HUGE = 1e30
"""In place of an infinite bias, with which a shader may compute anything."""


@dataclass
class Outcome:
    """How a generation went, or is going.

    `stop` is `end` for an end token, `length` for `max_new_tokens`, `context` for a full context,
    `stop` for a stop string, and None until then. Of the prompt's tokens, `reused` were still in
    the cache. `language` is the one that a model of speech detected. Beam search gives its tokens
    together at the end, and its `first_token_seconds` is the time to its first step.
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


@dataclass
class Steering:
    """What a request adds to its `Settings`.

    `masks` gives the first token's, and the next for each token that it is sent. `scores` gains,
    for each token, pairs of an id and its log-probability: its own, then the `logprobs` likeliest.
    """

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    masks: Generator[NDArray[np.uint32], Any, None] | None = None
    forced_first: int | None = None
    checkpoint: int | None = None
    on_alignment: Callable[[NDArray[Any]], object] | None = None
    scores: list[list[list[float]]] = field(default_factory=list)
    jobs: Sequence[Job] = ()
    """Those that are working on it."""
    cancelled: bool = False
    _inputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    _masked: int = 0

    def cancel(self) -> None:
        self.cancelled = True
        for job in self.jobs:
            job.close()

    def choice(self) -> dict[str, Any]:
        """The fields of a `Choice`."""
        wanted = 0 if self.logprobs is None else self.logprobs + 1
        counts = {"biases": len(self.biases), "masked": bool(self.masks), "logprobs": wanted}
        return counts | {k: getattr(self, k) for k in ("presence_penalty", "frequency_penalty")}

    def inputs(self, job: Job) -> Arrays:
        """The sampler's, for a job's next token."""
        if self.biases and not self._inputs:
            pairs = np.zeros((MOST_BIASES, 2), np.float32)
            pairs[: len(self.biases)] = np.clip(list(self.biases.items()), -_HUGE, _HUGE)
            self._inputs[BIASES] = pairs.ravel()
        try:
            while self.masks and self._masked <= job.made and not job.is_done:
                last = job.tokens[job.length + self._masked - 1] if self._masked else None
                self._inputs[MASK], self._masked = self.masks.send(last), self._masked + 1
        except WgtorchError as error:  # It is no fault of the other jobs in the step.
            job.error = error
        except StopIteration:
            job.error = WgtorchError("this reply's grammar was interrupted")
        return self._inputs

    def score(self, token: int, results: Sequence[Arrays]) -> None:
        """With no result, the token was forced, and so certain."""
        if self.on_alignment and results:
            self.on_alignment(results[0][ALIGNMENT])
        if self.logprobs is not None:
            pairs = results[0][LOGPROBS].tolist() if results else [[token, 0.0]] * 2
            self.scores.append(pairs[: self.logprobs + 1])


class Decoder:
    """Threads may share one. In a batch of 1 a new reply ends the last. With more, it waits."""

    def __init__(
        self, program: Program, device: DeviceChoice, context: int | None = None, batch: int = 1
    ) -> None:
        self._facts = facts = Generation.of(program)
        context, limit = facts.context if context is None else context, limit_of(program)
        for name, number, least in (("context", context, 2), ("batch", batch, 1)):
            sound = isinstance(number, Integral) and number >= least
            require(sound, f"{name} must be a whole number from {least} up, not {number!r}")
        further = "" if is_packed(program) else ". If the model has more, give context= at export"
        require(
            context <= limit,
            f"the program has positions for a context of {limit:,}, not {context:,}{further}",
        )
        self.context, self.batch = int(context), int(batch)
        slots = max(self.batch, facts.settings.num_beams) if is_packed(program) else 1
        try:
            self.stepper = Stepper(with_sampler(program, self.context, slots), device)
        except TooLargeError as error:
            raise WgtorchError(f"{error}: choose a smaller context or batch") from error
        memory = Memory.of(extents(program).values(), program.sizes[LENGTH].max, facts.rope_switch)
        self.is_recurrent = memory.recurrent
        self._scheduler = Scheduler(self.stepper, memory, self.context, slots)
        self._lock = threading.RLock()
        self._latest: Outcome | None = None

    def steps(
        self,
        outcome: Outcome,
        prompt: list[int],
        source: Source | None,
        settings: Settings,
        seed: int,
        steering: Steering,
    ) -> Generator[int, None, None]:
        """A reply's tokens. The outcome has its `stop` by the time that the last is yielded.

        It advances with the others from now on, until it ends or is closed.
        """
        if settings.num_beams > 1:
            require(not settings.temperature, "beam search does not sample: give num_beams=1")
            speech = self._facts.speech
            timed = speech and speech.no_timestamps not in (None, prompt[-1])
            require(not timed, "beam search does not follow timestamps' rules: give num_beams=1")
            steered = "schema, regex, logit_bias, logprobs, or presence or frequency penalty"
            free = not any(steering.choice().values())
            require(free, f"beam search takes no {steered}: give num_beams=1")
        if self.batch == 1:
            with self._lock:
                self._latest = outcome
                self._scheduler.end_all()
        steps = self._steps(outcome, prompt, source, settings, seed, steering)
        next(steps)
        return steps

    def _steps(
        self,
        outcome: Outcome,
        prompt: list[int],
        source: Source | None,
        settings: Settings,
        seed: int,
        steering: Steering,
    ) -> Generator[int, None, None]:
        """It first yields `NO_TOKEN`, once it has done all that needs no waiting."""
        facts, length, detects = self._facts, len(prompt), NO_TOKEN in prompt
        if steering.forced_first is not None:
            facts = replace(facts, forced_first=steering.forced_first)
        wanted = settings.most_new_tokens(length, self.context)
        count, searches = min(wanted, self.context - length), settings.num_beams > 1
        fills = (settings.max_new_tokens, settings.max_length) == (None, self.context)
        last = facts.forced_last if count == wanted or fills else None
        if waits := (detects or searches or not wanted):
            yield NO_TOKEN
        if not wanted:
            outcome.stop = "length"
            return
        began = time.perf_counter()
        if detects:
            at = prompt.index(NO_TOKEN)
            job = Job(prompt[at - 1 : at], 1, Choice(banned=Ban.AS_A_LANGUAGE), source=source)
            with self._submitted(steering, job):
                prompt[at] = self._token(outcome, steering, job, 1)
            outcome.language = next(k for k, v in facts.languages.items() if v == prompt[at])
        if searches:
            logits = functools.partial(self._logits, outcome, steering, source, began)
            found = beams.search(logits, prompt, count, settings, facts, last)
            job = Job(prompt + found, 0, Choice())
        else:
            forced = [facts.forced_first] if length == 1 and facts.forced_first is not None else []
            choice = _choice(settings, seed, length)._replace(first=length + len(forced))
            choice = choice._replace(**steering.choice())
            job = Job(
                prompt + forced,
                count - len(forced),
                choice,
                facts.end_tokens,
                source,
                steering.checkpoint,
                reads=[LOGPROBS] * bool(choice.logprobs)
                + [ALIGNMENT] * bool(steering.on_alignment),
                inputs=steering.inputs if choice.biases or choice.masked else None,
            )
        with self._submitted(steering, job):
            if not waits:
                yield NO_TOKEN
            for made in range(1, count + 1):
                token = self._token(outcome, steering, job, length + made - 1)
                if not searches:
                    outcome.reused = min(job.reused, length - 1)
                if made == count and last is not None:
                    token, outcome.stop = last, "length"
                elif token in facts.end_tokens:
                    outcome.stop = "end"
                elif made == count:
                    outcome.stop = "length" if made == wanted else "context"
                at = length + made - 1 - job.length
                chosen = at >= 0 and token == job.tokens[job.length + at]
                steering.score(token, job.results[at : at + 1] if chosen else [])
                yield token
                if outcome.stop:
                    return

    @contextlib.contextmanager
    def _submitted(self, steering: Steering, *jobs: Job) -> Iterator[None]:
        steering.jobs = jobs
        try:
            for job in jobs:
                self._scheduler.submit(job)
            yield
        finally:
            for job in jobs:
                job.close()

    def _token(self, outcome: Outcome, steering: Steering, job: Job, position: int) -> int:
        """Wait for a job to have one there."""
        while True:
            current = self.batch > 1 or self._latest is outcome
            require(current, "this generation was ended by a later one")
            require(not steering.cancelled, "this reply was cancelled")
            if position < len(job.tokens):
                return job.tokens[position]
            if job.error:
                raise job.error
            with self._lock:
                if position >= len(job.tokens) and not job.is_done:
                    self._scheduler.advance(job)

    def _logits(
        self,
        outcome: Outcome,
        steering: Steering,
        source: Source | None,
        began: float,
        texts: list[list[int]],
    ) -> list[NDArray[Any]]:
        jobs = [Job(list(text), 1, Choice(), source=source, reads=[LOGITS]) for text in texts]
        for job in jobs:  # Beams part anywhere after the prompt.
            job.checkpoint = outcome.prompt_tokens - 1
        with self._submitted(steering, *jobs):
            for job in jobs:
                self._token(outcome, steering, job, job.length)
        if not outcome.first_token_seconds:
            outcome.seconds = outcome.first_token_seconds = time.perf_counter() - began
            outcome.reused = min(jobs[0].reused, outcome.prompt_tokens - 1)
        return [job.results[0][LOGITS] for job in jobs]


def _choice(settings: Settings, seed: int, length: int) -> Choice:
    shared = {name: value for name, value in vars(settings).items() if name in Choice._fields}
    high, low = divmod(seed % _SEED_HALF**2, _SEED_HALF)
    return Choice(**shared, seed_low=low, seed_high=high, long_enough=settings.long_enough(length))
