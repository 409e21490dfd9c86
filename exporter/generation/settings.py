"""Each field of a generation config is followed, is known to have no effect, or is an error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wgtorch.errors import require
from wgtorch.exporter.generation.speech import SPEECH
from wgtorch.program.generation import Settings

_FOLLOWED = {
    *vars(Settings()),
    *("do_sample", "eos_token_id", "bos_token_id", "decoder_start_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    "renormalize_logits",
}
_NO_EFFECT = {
    # Where the config came from, and what generate() returns beside the tokens.
    *("_from_model_config", "_commit_hash", "transformers_version", "trust_remote_code"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "return_legacy_cache", "pad_token_id"),
    # How transformers computes the same tokens.
    *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "attn_implementation"),
    # Speculative decoding.
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    # It changes no choice among finite logits, and any others are an error.
    "remove_invalid_values",
}
_ONLY_IN_SAMPLING = {"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"}
_IDLE: dict[str, Any] = {
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("num_return_sequences", "num_beam_groups"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing", "is_assistant"), 0),
}
"""The value at which each does nothing."""
_USUAL_TOP_K, _USUAL_MAX_LENGTH = 50, 20


def require_followed(stated: Mapping[str, Any]) -> None:
    """`stated` has the fields that are set. One that is unknown here may change the tokens."""
    refused = [name for name, value in stated.items() if not _is_accounted_for(name, value, stated)]
    require(
        not refused,
        f"the model's generation config sets {' and '.join(refused)}, which a generator does not "
        "follow, so its text could differ. To export without, set each to None in "
        "model.generation_config, or remove it from generation_config.json.",
    )


def settings_of(stated: Mapping[str, Any]) -> Settings:
    own = {name: stated.get(name) for name in vars(Settings())} | {"temperature": 0.0}
    if stated.get("do_sample"):
        own |= {"temperature": stated.get("temperature", 1.0)}
        own |= {"top_k": stated.get("top_k", _USUAL_TOP_K)}
    if own["max_length"] == _USUAL_MAX_LENGTH:  # Older versions saved their default.
        own["max_length"] = None
    return Settings().changed(own)


def _is_accounted_for(name: str, value: Any, stated: Mapping[str, Any]) -> bool:
    if name == "bad_words_ids":  # Single tokens are suppressed.
        return all(len(word) == 1 for word in value)
    if name == "cache_implementation":
        return "quantized" not in value
    if name in _ONLY_IN_SAMPLING and not stated.get("do_sample"):
        return True
    return name in _FOLLOWED | SPEECH | _NO_EFFECT or value in (_IDLE.get(name), [], {})
