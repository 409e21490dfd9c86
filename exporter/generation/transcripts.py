"""Export's check of Whisper's answers, from a short and a long recording to the text.

The network's logits are checked apart. Here both sides get made-up ones, which depend on every
token before them. So the check costs the same for any model, and it meets timestamps and pauses,
which a trained model would not give for noise.
"""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from wgtorch.errors import WgtorchError
from wgtorch.exporter.check.answers.audio import awkward_sound
from wgtorch.exporter.check.answers.comparison import compare
from wgtorch.exporter.check.answers.reference import Reference, Sample, difference
from wgtorch.exporter.sources.hugging_face.audio import speech_metadata
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel
from wgtorch.ops.sampling import NEXT_TOKEN, Ban, Choice
from wgtorch.program.generation import Generation, bans_of, vocabulary_of
from wgtorch.program.model import Program
from wgtorch.program.steps import SOURCE
from wgtorch.reference.evaluation import evaluate
from wgtorch.reference.networks import in_torch
from wgtorch.tasks.generation.decoding import Outcome
from wgtorch.tasks.inputs.lengths import lengths_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.subtitles import Segment, trimmed
from wgtorch.tasks.task import KEY, Task

_NEW_TOKENS = 7
_TOLERANCE = 5e-3
"""transformers' spectrogram is computed in float32, and its faintest levels are noisy."""


def with_checked_transcript(program: Program, model: Any, tokenizer: Any) -> Program:
    """Without its task, and with a warning, if that would give another text than transformers."""
    own = speech_metadata(model) if KEY in program.metadata else {}
    if not own or program.metadata[KEY] != own[KEY]:
        return program
    try:
        Task.parse(own[KEY]).check(program)
        reference = _Whisper(program, model, tokenizer)
        results = (compare(reference, sample) for sample in reference.samples())
        cause = next((each.message for each in results if each.verdict == "wrong"), None)
    except WgtorchError as error:
        cause = str(error)
    if cause is None:
        return program
    advice = "Give a Generator the features that the model's own processor makes"
    warnings.warn(f"no task is recorded, because {cause}. {advice}", stacklevel=3)
    return replace(program, metadata={k: v for k, v in program.metadata.items() if k != KEY})


def library_transcript(samples: Any, model: Any, extractor: Any, tokenizer: Any) -> str:
    """As transformers' pipeline for speech recognition calls the extractor and the model."""
    long = len(samples) > extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if long else {}
    features = extractor(
        samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole
    )
    (tokens,) = model.generate(features["input_features"], return_timestamps=long or None)
    last = getattr(model.generation_config, "no_timestamps_token_id", None) or len(tokenizer)
    words = [token for token in tokens.tolist() if token <= last]
    return str(tokenizer.decode(words, skip_special_tokens=True)).strip()


def library_words(
    samples: Any, model: Any, extractor: Any, tokenizer: Any, **asked: Any
) -> list[Segment]:
    """From that pipeline itself."""
    parts = {"model": model, "feature_extractor": extractor, "tokenizer": tokenizer}
    listen = transformers.AutomaticSpeechRecognitionPipeline(**parts, device=model.device)
    found: Any = listen(
        samples, return_timestamps="word", generate_kwargs={"num_beams": 1, **asked}
    )
    return list(
        trimmed(
            Segment(each["timestamp"][0], each["timestamp"][1], each["text"])
            for each in found["chunks"]
        )
    )


def mistimed(ours: Sequence[Segment], theirs: Sequence[Segment], seconds: float) -> str | None:
    """The first word that differs. One of theirs may be several of ours.

    The pipeline can join the end of a segment to the start of the next, and it splits only at
    spaces unless its tokenizer names a language that has none.
    """
    rest = iter(ours)
    for word in theirs:
        wanted, text, parts = "".join(word.text.split()), "", list[Segment]()
        while len(text) < len(wanted) and (part := next(rest, None)):
            text, parts = text + "".join(part.text.split()), [*parts, part]
        if text != wanted:
            return f"has the word {text!r}, where transformers' has {word.text!r}"
        start, end = parts[0].start, parts[-1].end
        if round(max(abs(start - word.start), abs(end - word.end)), 3) > seconds:
            own, other = f"{start:.2f} to {end:.2f} s", f"{word.start:.2f} to {word.end:.2f} s"
            return f"has {word.text!r} from {own}, where transformers' has {other}"
    return next((f"has {word.text!r} after transformers' last word" for word in rest), None)


class _Scripted:
    """Stands in for a `Generator`, with the sampler's definition on made-up logits."""

    def __init__(self, program: Program, tokenizer: Any) -> None:
        self.program, self.outcome = program, Outcome()
        self.heard: list[Any] = []
        facts, count = Generation.of(program), vocabulary_of(program)
        assert facts.speech is not None
        self._facts, self._bans, self.context = facts, bans_of(facts, count), facts.context
        self._rules = facts.speech.rules(count, facts.end_tokens)
        self.zero = self._rules[1] + 1 if self._rules else count
        self.width = lengths_of(program.input_shapes[SOURCE])[2][-1]
        words = (n for n in range(self.zero) if tokenizer.decode([n]).strip().isalpha())
        times = [self.zero + int(share * self.width / 2) for share in (0, 0.55, 0.7, 0.9)]
        self._is_time, self._odds = np.isin(np.arange(count), times), np.full(count, -50.0)
        self._odds[list(facts.languages.values())] = -20
        self._odds[list(itertools.islice(words, 8))] = 0

    def logits(self, history: Sequence[int]) -> Any:
        """A word, or at every third place a timestamp that is far on in the window."""
        odds = np.where(self._is_time, -10 if len(history) % 3 else 10, self._odds)
        noise = np.random.default_rng([len(history), *history]).random(len(odds))
        return (odds + noise).astype(np.float32)[None]

    def generate(self, window: Any, opening: list[Any], **_: Any) -> Iterator[int]:
        self.heard.append(window)
        self.outcome, history = Outcome(), list(opening)
        if None in history:
            at = history.index(None)
            history[at] = self._next(history[at - 1 : at], Choice(banned=Ban.AS_A_LANGUAGE))
            languages = self._facts.languages.items()
            self.outcome.language = next(code for code, token in languages if token == history[at])
        while not self.outcome.stop:
            history.append(self._next(history, Choice(first=len(opening))))
            if history[-1] in self._facts.end_tokens or len(history) == len(opening) + _NEW_TOKENS:
                self.outcome.stop = "end"
            yield history[-1]

    def _next(self, history: list[int], choice: Choice) -> int:
        given = [self.logits(history), np.array([history]), self._bans, np.array(choice, "f4")]
        return int(evaluate(NEXT_TOKEN, [*given, self._rules])[0].item())


class _Whisper(Reference):
    def __init__(self, program: Program, model: Any, tokenizer: Any) -> None:
        self._tokenizer, self._script = tokenizer, _Scripted(program, tokenizer)
        checkpoint = Checkpoint("transformers", model.name_or_path, "audio", program.metadata)
        super().__init__(
            LoadedModel(model, checkpoint=checkpoint), Session(program, self._script, in_torch)
        )
        self._extractor = transformers.AutoFeatureExtractor.from_pretrained(model.name_or_path)

    def samples(self) -> Iterator[Sample]:
        rate, window = self._extractor.sampling_rate, self._extractor.n_samples
        for name, count in (("short", window // 7), ("long", window * 8 // 5 + 3)):
            yield Sample(f"a {name} recording", (awkward_sound(count), rate))

    def found(self, sample: Sample) -> Any:
        self._script.heard = []
        return {"text": super().found(sample), "windows": _distinct(self._script.heard)}

    def expected(self, sample: Sample) -> Any:
        heard: list[Any] = []
        library = self._library(heard), self._extractor, self._tokenizer
        return {"text": library_transcript(sample.given[0], *library), "windows": _distinct(heard)}

    def difference(self, found: Any, expected: Any) -> str | None:
        return difference(found, expected, _TOLERANCE)

    def _library(self, heard: list[Any]) -> Any:
        """transformers' own class and the model's own configs, round next to no network."""
        config = copy.deepcopy(self.module.config)
        config.d_model = 4
        for side, part in itertools.product(("en", "de"), ("layers", "attention_heads", "ffn_dim")):
            setattr(config, f"{side}coder_{part}", 1)
        with torch.random.fork_rng(devices=[]):
            model = transformers.WhisperForConditionalGeneration(config).eval()
        model.generation_config = settings = copy.deepcopy(self.module.generation_config)
        # Any generator's settings are left out: they are not this task's to follow.
        for name in ("min_length", "min_new_tokens", "no_repeat_ngram_size"):
            setattr(settings, name, 0)
        settings.num_beams, settings.repetition_penalty, settings.use_cache = 1, 1.0, False
        settings.forced_bos_token_id = settings.forced_eos_token_id = None
        settings.max_new_tokens, settings.cache_implementation = _NEW_TOKENS, None

        def hear(_: Any, args: Any, __: Any) -> None:
            heard.append(args[0][0].numpy())

        def speak(_: Any, __: Any, kwargs: Any, output: Any) -> None:
            history = kwargs["decoder_input_ids"][0].tolist()
            output.logits[:, -1] = torch.tensor(self._script.logits(history))

        model.get_encoder().conv1.register_forward_hook(hear)
        model.register_forward_hook(speak, with_kwargs=True)
        return model


def _distinct(windows: Sequence[Any]) -> list[Any]:
    """transformers hears the first window twice, when it detects the language."""
    pairs = itertools.pairwise([np.empty(0), *windows])
    return [window for before, window in pairs if not np.array_equal(before, window)]
