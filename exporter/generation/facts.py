"""What a model's generation configuration and tokenizer say, in a program's own terms."""

from __future__ import annotations

from typing import Any

from wgtorch.errors import require
from wgtorch.exporter.generation.settings import require_followed, settings_of
from wgtorch.exporter.generation.speech import is_whisper, with_speech
from wgtorch.exporter.generation.texts import tokenizing
from wgtorch.program.generation import Generation


def facts_of(model: Any, context: int, tokenizer: Any) -> Generation:
    stated = {k: v for k, v in model.generation_config.to_dict().items() if v is not None}
    stops = () if tokenizer is None else stated.pop("stop_strings", ())
    require_followed(stated)
    ends = _listed(stated.get("eos_token_id"))
    single = (word[0] for word in stated.get("bad_words_ids", ()) if word[0] not in ends)
    facts = Generation(
        context=context,
        settings=settings_of(stated),
        end_tokens=ends,
        suppressed=(*_listed(stated.get("suppress_tokens")), *single),
        suppressed_first=_listed(stated.get("begin_suppress_tokens")),
        opening=_opening(stated) if model.config.is_encoder_decoder else (),
        forced_first=stated.get("forced_bos_token_id"),
        forced_last=min(_listed(stated.get("forced_eos_token_id")), default=None),
        renormalises=bool(stated.get("renormalize_logits")),
        tokenizer=None if tokenizer is None else tokenizing(tokenizer, stops),
    )
    return with_speech(facts, model) if is_whisper(model) else facts


def _listed(tokens: Any) -> tuple[int, ...]:
    return (tokens,) if isinstance(tokens, int) else tuple(tokens or ())


def _opening(stated: dict[str, Any]) -> tuple[int | None, ...]:
    first = stated.get("decoder_start_token_id", stated.get("bos_token_id"))
    require(isinstance(first, int), "the model's generation_config has no decoder_start_token_id")
    return (first,)
