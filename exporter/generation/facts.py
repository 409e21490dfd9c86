"""What a model's generation configuration and tokenizer say, in a program's own terms."""

from __future__ import annotations

import re
import warnings
from typing import Any

from wgtorch.errors import require
from wgtorch.program.generation import Generation, Settings, Tokenizing

_NOT_FOLLOWED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "stop_strings": None,
    "watermarking_config": None,
    "language": None,
}
"""Each with the value at which it does nothing."""
_TRAINING_TAG = re.compile(r"({%-?)\s*(end)?generation\s*(-?%})")


def facts_of(model: Any, context: int, tokenizer: Any) -> Generation:
    stated = {k: v for k, v in model.generation_config.to_dict().items() if v is not None}
    ignored = [name for name, idle in _NOT_FOLLOWED.items() if stated.get(name, idle) != idle]
    bad_words = stated.get("bad_words_ids", [])
    ignored += ["bad_words_ids"] * any(len(word) > 1 for word in bad_words)
    if ignored:
        listed = ", ".join(ignored)
        warnings.warn(f"a generator does not follow the model's setting of {listed}", stacklevel=4)

    own = {name: stated.get(name) for name in vars(Settings())}
    own["temperature"] = stated.get("temperature", 1.0) if stated.get("do_sample") else 0.0
    ends = _listed(stated.get("eos_token_id"))
    single = (word[0] for word in bad_words if len(word) == 1 and word[0] not in ends)
    languages = {name.strip("<|>"): token for name, token in stated.get("lang_to_id", {}).items()}
    return Generation(
        context=context,
        settings=Settings().changed(own),
        end_tokens=ends,
        suppressed=(*_listed(stated.get("suppress_tokens")), *single),
        suppressed_first=_listed(stated.get("begin_suppress_tokens")),
        opening=_opening(stated) if model.config.is_encoder_decoder else (),
        languages=languages,
        forced_first=stated.get("forced_bos_token_id"),
        forced_last=next(iter(_listed(stated.get("forced_eos_token_id"))), None),
        tokenizer=None if tokenizer is None else _tokenizing(tokenizer),
    )


def _listed(tokens: Any) -> tuple[int, ...]:
    return (tokens,) if isinstance(tokens, int) else tuple(tokens or ())


def _opening(stated: dict[str, Any]) -> tuple[int | None, ...]:
    """A model of speech is also told the language, the task, and to write no times."""
    first = stated.get("decoder_start_token_id", stated.get("bos_token_id"))
    require(isinstance(first, int), "the model's generation_config has no decoder_start_token_id")
    language = [None] if stated.get("lang_to_id") else []
    task = stated.get("task_to_id", {}).get(stated.get("task", "transcribe"))
    return (first, *language, *_listed(task), *_listed(stated.get("no_timestamps_token_id")))


def _tokenizing(tokenizer: Any) -> Tokenizing:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    require(
        hasattr(backend, "to_str"),
        f"{type(tokenizer).__name__} is not built on the tokenizers library, which a generator "
        "uses. Give one that is, or export without a tokenizer and pass token ids.",
    )
    template = getattr(tokenizer, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    if template:  # transformers' own tag only marks text for training.
        template = _TRAINING_TAG.sub(
            lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", template
        )
    named = getattr(tokenizer, "special_tokens_map", {})
    special = {name: token for name, token in named.items() if isinstance(token, str)}
    return Tokenizing(backend.to_str(), template, special)
