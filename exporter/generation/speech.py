"""Whisper's own fields of a generation config, as its `generate` reads them."""

from __future__ import annotations

import itertools
import warnings
from dataclasses import replace
from typing import Any

from wgtorch.errors import require
from wgtorch.program.generation import Generation
from wgtorch.program.speech import Speech

_FOLLOWED = {
    *("forced_decoder_ids", "language", "task", "lang_to_id", "task_to_id", "is_multilingual"),
    *("return_timestamps", "no_timestamps_token_id", "max_initial_timestamp_index"),
    *("condition_on_prev_tokens", "prev_sot_token_id", "alignment_heads"),
}
_WITHOUT_EFFECT = {
    # Each call says whether it wants the times of words.
    *("return_token_timestamps", "num_frames"),
    # They ask for another try at the next temperature, and a config cannot list temperatures.
    *("compression_ratio_threshold", "logprob_threshold"),
    # generate() overwrites it with its own argument.
    "prompt_condition_type",
}
_REFUSED = {
    "no_speech_threshold": None,
    "force_unique_generate_call": False,
    "_detect_timestamp_from_logprob": True,
}
"""Each with the value at which it does nothing."""
SPEECH = {*_FOLLOWED, *_WITHOUT_EFFECT, *_REFUSED}
"""They mean nothing to another model."""


def is_whisper(model: Any) -> bool:
    return hasattr(model, "detect_language")


def with_speech(facts: Generation, model: Any) -> Generation:
    """`facts` open with the decoder's first token alone."""
    stated = {k: v for k, v in vars(model.generation_config).items() if v is not None}
    for name, idle in _REFUSED.items():
        require(
            stated.get(name, idle) == idle,
            f"the model's generation_config sets {name}={stated.get(name)!r}, which a generator "
            f"cannot follow. To go without it, set it to {idle} there",
        )
    languages = {name.strip("<|>"): token for name, token in stated.get("lang_to_id", {}).items()}
    suppressed = stated.get("suppress_tokens", ())
    speech = Speech(
        no_timestamps=stated.get("no_timestamps_token_id"),
        previous=stated.get("prev_sot_token_id", suppressed[-2] if len(suppressed) > 1 else None),
        tasks=dict(stated.get("task_to_id", {})),
        language=_code(stated.get("language"), languages),
        task=stated.get("task"),
        latest_start=stated.get("max_initial_timestamp_index"),
        conditioned=bool(stated.get("condition_on_prev_tokens")),
        **_alignment(stated.get("alignment_heads", ()), model.config),
    )
    opening = speech.opening(facts.opening, languages, speech.language, speech.task)
    if speech.language is None and speech.task is None:
        forced = stated.get("forced_decoder_ids", getattr(model.config, "forced_decoder_ids", None))
        opening += _forced(forced or (), bool(languages))
    if speech.no_timestamps is not None:
        opening = opening[: -1 if opening[-1] == speech.no_timestamps else None]
        opening += [] if stated.get("return_timestamps") else [speech.no_timestamps]
    if not stated.get("is_multilingual", True) and None not in opening:
        languages, speech = {}, replace(speech, tasks={})
    # Its generate() sets do_sample aside, and does not count the opening towards max_length.
    longest = facts.settings.max_length and facts.settings.max_length + len(opening)
    settings = replace(facts.settings, temperature=0.0, max_length=longest, num_beams=1)
    if facts.settings.num_beams > 1:  # A search does not follow the rules for timestamps.
        warnings.warn("Whisper is decoded with one beam, unless you give num_beams", stacklevel=4)
    return replace(
        facts, opening=tuple(opening), languages=languages, settings=settings, speech=speech
    )


def _alignment(listed: Any, config: Any) -> dict[str, Any]:
    """A distilled model often keeps its teacher's heads, and still transcribes well."""
    own = set(
        itertools.product(range(config.decoder_layers), range(config.decoder_attention_heads))
    )
    heads, width = tuple(map(tuple, listed)), config.median_filter_width
    if not heads or (own.issuperset(heads) and width in range(1, 256, 2)):
        return {"alignment_heads": heads, "smoothing": width} if heads else {}
    cause = "alignment_heads are not all in its decoder"
    cause = f"median_filter_width is {width!r}" if own.issuperset(heads) else cause
    warnings.warn(f"words will have no timestamps, because the model's {cause}", stacklevel=5)
    return {}


def _code(language: Any, languages: dict[str, int]) -> str | None:
    """A config may say "fr", "<|fr|>" or "French"."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if language is None:
        return None
    name = str(language).lower().strip("<|>")
    code: str = TO_LANGUAGE_CODE.get(name, name)
    require(code in languages, f"the model's generation_config names no language: {language!r}")
    return code


def _forced(pairs: Any, detects: bool) -> list[int | None]:
    """The first is the language's place. transformers passes over a list that starts later."""
    pairs = pairs if pairs and pairs[0][0] == 1 else ()
    in_order = [place for place, _ in pairs] == list(range(1, len(pairs) + 1))
    require(in_order, f"the model's forced_decoder_ids leave a place open: {pairs}")
    language, *rest = [token for _, token in pairs] or [None]
    known = [token for token in rest if token is not None]
    return [language, *known] if detects or language is not None else known
