"""A program on a device, and the tokens of each reply that it is asked for."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.sampling import NO_TOKEN, Ban, Choice
from wgtorch.program.capacity import extents
from wgtorch.program.generation import Generation, Settings, limit_of, with_sampler
from wgtorch.program.model import Program
from wgtorch.program.steps import LENGTH, LOGITS, is_packed
from wgtorch.runtime.compiler.memory import TooLargeError
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.stepper import Stepper
from wgtorch.tasks.generation import beams
from wgtorch.tasks.generation.cache import Memory
from wgtorch.tasks.generation.scheduler import Job, Scheduler, Source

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
        **options: Any,
    ) -> Generator[int, None, None]:
        """A reply's tokens. The outcome has its `stop` by the time that the last is yielded.

        It advances with the others from now on, until it ends or is closed. `options` go to `Job`.
        """
        if settings.num_beams > 1:
            require(not settings.temperature, "beam search does not sample: give num_beams=1")
            speech = self._facts.speech
            timed = speech and speech.no_timestamps not in (None, prompt[-1])
            require(not timed, "beam search does not follow timestamps' rules: give num_beams=1")
            require(not options.get("inputs"), "beam search takes no schema: give num_beams=1")
        if self.batch == 1:
            with self._lock:
                self._latest = outcome
                self._scheduler.end_all()
        steps = self._steps(outcome, prompt, source, settings, seed, options)
        next(steps)
        return steps

    def _steps(
        self,
        outcome: Outcome,
        prompt: list[int],
        source: Source | None,
        settings: Settings,
        seed: int,
        options: dict[str, Any],
    ) -> Generator[int, None, None]:
        """It first yields `NO_TOKEN`, once it has done all that needs no waiting."""
        facts, length, detects = self._facts, len(prompt), NO_TOKEN in prompt
        wanted = settings.most_new_tokens(length, self.context)
        count, searches = min(wanted, self.context - length), settings.num_beams > 1
        last = facts.forced_last if count == wanted else None
        if waits := (detects or searches or not wanted):
            yield NO_TOKEN
        if not wanted:
            outcome.stop = "length"
            return
        if detects:
            at = prompt.index(NO_TOKEN)
            job = Job(prompt[at - 1 : at], 1, Choice(banned=Ban.AS_A_LANGUAGE), source=source)
            with self._submitted(job):
                prompt[at] = self._token(outcome, job, 1)
            outcome.language = next(k for k, v in facts.languages.items() if v == prompt[at])
        if searches:
            logits = functools.partial(self._logits, outcome, source)
            found = beams.search(logits, prompt, count, settings, facts, last)
            job = Job(prompt + found, 0, Choice())
        else:
            forced = [facts.forced_first] if length == 1 and facts.forced_first is not None else []
            choice = _choice(settings, seed, length)._replace(first=length + len(forced))
            job = Job(
                prompt + forced, count - len(forced), choice, facts.end_tokens, source, **options
            )
        with self._submitted(job):
            if not waits:
                yield NO_TOKEN
            for made in range(1, count + 1):
                token = self._token(outcome, job, length + made - 1)
                outcome.reused = min(job.reused, length - 1)
                if made == count and last is not None:
                    token, outcome.stop = last, "length"
                elif token in facts.end_tokens:
                    outcome.stop = "end"
                elif made == count:
                    outcome.stop = "length" if made == wanted else "context"
                yield token
                if outcome.stop:
                    return

    @contextlib.contextmanager
    def _submitted(self, *jobs: Job) -> Iterator[None]:
        try:
            for job in jobs:
                self._scheduler.submit(job)
            yield
        finally:
            for job in jobs:
                job.close()

    def _token(self, outcome: Outcome, job: Job, position: int) -> int:
        """Wait for a job to have one there."""
        while True:
            current = self.batch > 1 or self._latest is outcome
            require(current, "this generation was ended by a later one")
            if position < len(job.tokens):
                return job.tokens[position]
            if job.error:
                raise job.error
            with self._lock:
                if position >= len(job.tokens) and not job.is_done:
                    self._scheduler.advance(job)

    def _logits(
        self, outcome: Outcome, source: Source | None, texts: list[list[int]]
    ) -> list[NDArray[Any]]:
        jobs = [Job(list(text), 1, Choice(), source=source, reads=[LOGITS]) for text in texts]
        for job in jobs:  # Beams part anywhere after the prompt.
            job.checkpoint = outcome.prompt_tokens - 1
        with self._submitted(*jobs):
            for job in jobs:
                self._token(outcome, job, job.length)
        return [job.results[0][LOGITS] for job in jobs]


def _choice(settings: Settings, seed: int, length: int) -> Choice:
    shared = {name: value for name, value in vars(settings).items() if name in Choice._fields}
    high, low = divmod(seed % _SEED_HALF**2, _SEED_HALF)
    return Choice(**shared, seed_low=low, seed_high=high, long_enough=settings.long_enough(length))
