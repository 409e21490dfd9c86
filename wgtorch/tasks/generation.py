"""Generating tokens and text from a program that `export_generator` made."""

from __future__ import annotations

import collections
import functools
import secrets
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.sizes import shape_at
from wgtorch.ops.sampling import NO_TOKEN, Ban, Choice
from wgtorch.program import generation
from wgtorch.program.generation import SETTINGS, SOURCE, START, TOKENS, Generation, Settings
from wgtorch.program.model import Program
from wgtorch.program.sizing import Sizing
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.stepper import Stepper
from wgtorch.runtime.inputs import as_array, as_numbers
from wgtorch.tasks.text import Tokenizer

_SEED_HALF = 2**24


@dataclass
class Outcome:
    """How a generation went, or is going.

    `stop` is `end` for an end token, `length` for `max_new_tokens`, `context` for a full context,
    and None until then. Of the prompt's tokens, `reused` were still in the cache.
    """

    prompt_tokens: int = 0
    reused: int = 0
    new_tokens: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    stop: str | None = None

    @property
    def tokens_per_second(self) -> float:
        """After the first."""
        taken = self.seconds - self.first_token_seconds
        return (self.new_tokens - 1) / taken if taken > 0 else 0.0


class Generator:
    """A language model loaded on a device. It needs neither torch nor transformers.

    It makes one text at a time: starting another ends the last. Each method takes `seed`, and
    the fields of `Settings` in place of the model's own. Tokens are chosen greedily unless
    `temperature` is given. `settings.temperature` is the one that the model's authors suggest.
    """

    def __init__(self, program: Program, device: DeviceChoice = None) -> None:
        self.program, self._facts = program, Generation.of(program)
        self.context, self.settings = self._facts.context, self._facts.settings
        self.outcome = Outcome()
        self._stepper = Stepper(generation.with_sampler(program), device)
        self._lock = threading.RLock()
        self._cached: list[int] = []
        self._held: dict[str, int] = {}
        """The sizes of the encoder's input."""

    def generate(
        self, prompt: Any, *, seed: int | None = None, language: str | None = None, **settings: Any
    ) -> Iterator[int]:
        """The ids that follow, up to and including an end token.

        The prompt is token ids or a text. A model with an encoder takes its input, which may also
        be an array of features. One that knows several languages detects `language` by default.
        """
        chosen = replace(self.settings, temperature=0.0).changed(settings)
        seed = secrets.randbits(48) if seed is None else seed
        require(isinstance(seed, Integral), f"the seed must be a whole number, not {seed!r}")
        prompt = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        opening = self._opening(language)
        source = self._source(prompt) if SOURCE in self.program.input_shapes else None
        tokens = opening if source else self._ids(prompt, generation.vocabulary_of(self.program))
        require(
            len(tokens) < self.context,
            f"the prompt has {len(tokens):,} tokens, which leaves no room in a context of "
            f"{self.context:,}. Shorten it, or export the model with a larger context.",
        )
        with self._lock:
            outcome = self.outcome = Outcome(len(tokens))
        return self._in_turn(outcome, self._steps(outcome, tokens, source, chosen, int(seed)))

    def complete(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """As `generate`, in pieces of text."""
        tokenizer = self._tokenizer
        prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        tokens = self._without_end(self.generate(prompt, **settings))
        continued = [] if SOURCE in self.program.input_shapes else np.ravel(prompt).tolist()
        return tokenizer.stream(tokens, continued)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """The reply to a whole conversation, of which only what is new is read again.

        `variables` go to the chat template, such as `tools`.
        """
        tokenizer = self._tokenizer
        prompt = tokenizer.encode(tokenizer.render(messages, variables or {}), special=False)
        return tokenizer.stream(self._without_end(self.generate(prompt, **settings)))

    def close(self) -> None:
        """Free the GPU memory. Closing twice is harmless."""
        self._stepper.close()

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        facts = self._facts.tokenizer
        require(facts, "this program has no tokenizer: give token ids, or export with tokenizer=")
        assert facts is not None
        return Tokenizer(facts)

    def _without_end(self, tokens: Iterator[int]) -> Iterator[int]:
        return (token for token in tokens if token not in self._facts.end_tokens)

    def _opening(self, language: str | None) -> list[int]:
        known = self._facts.languages
        choices = f"one of {', '.join(known)}" if known else "left out for this model"
        require(language is None or language in known, f"language must be {choices}")
        chosen = NO_TOKEN if language is None else known[language]
        return [chosen if token is None else token for token in self._facts.opening]

    def _ids(self, prompt: Any, vocabulary: int | None = None) -> list[int]:
        ids = as_numbers(prompt, "the prompt")
        require(ids.size, "the prompt is empty")
        one = ids.dtype.kind in "iu" and ids.shape in ((ids.size,), (1, ids.size))
        require(one, f"the prompt must be one row of token ids, not {ids.dtype} {list(ids.shape)}")
        for token in (ids.min(), ids.max()) if vocabulary else ():
            require(0 <= token < vocabulary, f"there is no token {token}: there are {vocabulary:,}")
        return list(ids.ravel().tolist())

    def _source(self, prompt: Any) -> tuple[NDArray[Any], dict[str, int]]:
        """The encoder's input as it is stored, and its sizes."""
        port = next(port for port in self._stepper.plan.inputs if port.name == SOURCE)
        array = as_numbers(self._ids(prompt) if "int" in port.dtype else prompt, "the prompt")
        array = array[None] if array.ndim + 1 == len(port.shape) else array
        point = Sizing({"prompt": port.shape}).solve([array.shape])
        return as_array(replace(port, shape=shape_at(port.shape, point)), array), point

    def _in_turn(self, outcome: Outcome, steps: Iterator[int]) -> Iterator[int]:
        start = time.perf_counter()
        while outcome.stop is None:
            with self._lock:
                require(self.outcome is outcome, "this generation was ended by a later one")
                token = next(steps, None)
            if token is not None:
                outcome.new_tokens += 1
                outcome.seconds = time.perf_counter() - start
                outcome.first_token_seconds = outcome.first_token_seconds or outcome.seconds
                yield token
        if outcome.stop == "context":
            full = f"the text is cut off, because the context of {self.context:,} tokens is full"
            warnings.warn(full, stacklevel=2)

    def _steps(
        self,
        outcome: Outcome,
        prompt: list[int],
        source: tuple[NDArray[Any], dict[str, int]] | None,
        settings: Settings,
        seed: int,
    ) -> Iterator[int]:
        """The outcome has its `stop` by the time that the last token is yielded."""
        facts, stepper, length = self._facts, self._stepper, len(prompt)
        wanted = self.context if settings.max_new_tokens is None else settings.max_new_tokens
        if wanted == 0:
            outcome.stop = "length"
            return
        stepper.abandon()
        if source:
            self._cached, self._held = [], source[1]
            stepper.write({SOURCE: source[0]})
            stepper.hold(self._point(0, 1))
        if NO_TOKEN in prompt:
            at = prompt.index(NO_TOKEN)
            (prompt[at],) = self._chosen(prompt[:at], Choice(banned=Ban.AS_A_LANGUAGE), 1)

        shared = {name: value for name, value in vars(settings).items() if name in Choice._fields}
        high, low = divmod(seed % _SEED_HALF**2, _SEED_HALF)
        long_enough = max(length + settings.min_new_tokens, settings.min_length)
        forced = [facts.forced_first] if length == 1 and facts.forced_first is not None else []
        choice = Choice(**shared, seed_low=low, seed_high=high, long_enough=long_enough)
        choice = choice._replace(first=length + len(forced))
        count = min(wanted, self.context - length)
        outcome.reused = self._reusable(prompt)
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
        stepper, chunk = self._stepper, self.program.sizes["length"].max
        past = self._reusable(prompt)
        # A token counts as cached only once its run is known to have ended well.
        cached = self._cached = prompt[:past]
        stepper.write({SETTINGS: np.array(choice, np.float32)})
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

    def _reusable(self, prompt: list[int]) -> int:
        """The last token is always run, since its logits are not kept."""
        pairs = enumerate(zip(self._cached, prompt[:-1], strict=False))
        return next((n for n, (a, b) in pairs if a != b), min(len(self._cached), len(prompt) - 1))

    def _point(self, past: int, length: int) -> dict[str, int]:
        return {**self._held, START: past + 1, "length": length}
