"""`Generator`: checks a request, and turns its prompt into ids and its tokens into text."""

from __future__ import annotations

import functools
import math
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.sizes import largest, shape_at
from wgtorch.ops.sampling import NO_TOKEN
from wgtorch.program import generation
from wgtorch.program.generation import Generation
from wgtorch.program.model import Program
from wgtorch.program.sizing import Sizing
from wgtorch.program.speech import Speech
from wgtorch.program.steps import SOURCE
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.inputs import as_array, as_numbers
from wgtorch.tasks.generation.codec import Codec
from wgtorch.tasks.generation.decoding import Decoder, Outcome


class Generator:
    """A language model loaded on a device. It needs neither torch nor transformers.

    Each method takes `seed`, and the fields of `Settings` in place of the model's own. Tokens are
    chosen greedily unless `temperature` is given. `settings.temperature` is the one that the
    model's authors suggest.

    Args:
        program: What `export_generator` made.
        device: As for a `Runner`.
        context: The most tokens of prompt and reply together, up to the model's own limit. By
            default, the one that was given at export.
        batch: How many replies advance together, each with a KV cache of its own. Any more wait
            their turn. With 1, starting a reply ends the last.
    """

    def __init__(
        self,
        program: Program,
        device: DeviceChoice = None,
        *,
        context: int | None = None,
        batch: int = 1,
    ) -> None:
        self.program, self._facts = program, Generation.of(program)
        self._decoder = Decoder(program, device, context, batch)
        self.context, self.batch = self._decoder.context, self._decoder.batch
        self.settings = self._facts.settings
        self.outcome = Outcome()
        source = program.input_shapes.get(SOURCE)
        self._longest_prompt = largest(source[-1]) if source else self.context

    def generate(
        self,
        prompt: Any,
        *,
        seed: int | None = None,
        language: str | None = None,
        task: str | None = None,
        opening: Sequence[int | None] | None = None,
        **settings: Any,
    ) -> Iterator[int]:
        """The ids that follow, up to and including an end token.

        The prompt is token ids or a text. A model with an encoder takes its input, which may also
        be an array of features. One that knows several languages detects `language` by default,
        and Whisper's `task` may be `"translate"`. `opening` replaces the ids that its decoder reads
        first, with None for a language to detect.
        """
        chosen = replace(self.settings, temperature=0.0).changed(settings)
        seed = secrets.randbits(48) if seed is None else seed
        require(isinstance(seed, Integral), f"the seed must be a whole number, not {seed!r}")
        prompt = self._encoded(prompt)
        first = self._opening(opening, language, task)
        source = self._source(prompt) if SOURCE in self.program.input_shapes else None
        tokens = first if source else self._ids(prompt, generation.vocabulary_of(self.program))
        require(
            len(tokens) < self.context,
            f"the prompt has {len(tokens):,} tokens, which leaves no room in a context of "
            f"{self.context:,}. Shorten it, or load the model with a larger context.",
        )
        chosen.most_new_tokens(len(tokens), self.context)  # A bad request ends no reply.
        outcome = Outcome(len(tokens))
        steps = self._decoder.steps(outcome, tokens, source, chosen, int(seed))
        self.outcome = outcome
        return self._in_turn(outcome, steps)

    def complete(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """As `generate`, in pieces of text."""
        codec, prompt = self._codec, self._encoded(prompt)
        tokens = self._without_end(self.generate(prompt, **settings))
        continued = [] if SOURCE in self.program.input_shapes else np.ravel(prompt).tolist()
        return codec.decode(tokens, continued)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """The reply to a whole conversation, of which only what is new is read again.

        `tools` are JSON schemas, or functions with type hints and docstrings. They and `variables`
        go to the chat template. A control token in a user's or a tool's message is only text.
        """
        variables = {**(variables or {}), **({} if tools is None else {"tools": tools})}
        prompt = self._codec.encode_chat(messages, variables)
        return self._codec.decode(self._without_end(self.generate(prompt, **settings)))

    def close(self) -> None:
        """Free the GPU memory. Closing twice is harmless."""
        self._decoder.stepper.close()

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _codec(self) -> Codec:
        facts = self._facts.tokenizer
        require(facts, "this program has no tokenizer: give token ids, or export with tokenizer=")
        assert facts is not None
        return Codec(facts, self._longest_prompt)

    def _encoded(self, prompt: Any) -> Any:
        if not isinstance(prompt, str):
            return prompt
        source = self.program.input_shapes.get(SOURCE, ())
        require(len(source) < 3, "this model takes a recording's features or an array, not a text")
        return self._codec.encode(prompt)

    def _without_end(self, tokens: Iterator[int]) -> Iterator[int]:
        """And without timestamps."""
        last = (self._facts.speech or Speech()).no_timestamps or math.inf
        return (token for token in tokens if token not in self._facts.end_tokens and token <= last)

    def _opening(self, given: Any, language: str | None, task: str | None) -> list[int]:
        facts = self._facts
        usual = (facts.speech or Speech()).opening(facts.opening, facts.languages, language, task)
        if given is not None:
            require(facts.opening, "this model has no encoder, so its prompt is its opening")
            require(language is None and task is None, "an opening has its own language and task")
            holes = [at for at, token in enumerate(given) if token is None]
            fits = not holes or (facts.languages and holes[0] and len(holes) == 1)
            require(fits, "an opening may have one None, for a language, after its first token")
            self._ids([token or 0 for token in given], generation.vocabulary_of(self.program))
        return [
            NO_TOKEN if token is None else token for token in (usual if given is None else given)
        ]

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
        port = next(port for port in self._decoder.stepper.plan.inputs if port.name == SOURCE)
        array = as_numbers(self._ids(prompt) if "int" in port.dtype else prompt, "the prompt")
        array = array[None] if array.ndim + 1 == len(port.shape) else array
        require(
            "int" not in port.dtype or array.size <= self._longest_prompt,
            f"the prompt has {array.size:,} tokens, and this model's encoder takes "
            f"{self._longest_prompt:,}: shorten or split it",
        )
        point = Sizing({"prompt": port.shape}).solve([array.shape])
        return as_array(replace(port, shape=shape_at(port.shape, point)), array), point

    def _in_turn(self, outcome: Outcome, steps: Iterator[int]) -> Iterator[int]:
        start = time.perf_counter()
        for token in steps:
            outcome.new_tokens += 1
            outcome.seconds = time.perf_counter() - start
            outcome.first_token_seconds = outcome.first_token_seconds or outcome.seconds
            yield token
        if outcome.stop == "context":
            full = f"the text is cut off, because the context of {self.context:,} tokens is full"
            warnings.warn(full, stacklevel=2)
