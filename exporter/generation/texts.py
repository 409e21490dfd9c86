"""A model's tokenizer and chat templates in a program's terms, checked against the original."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.generation.translation import converted, is_sentencepiece, languages_of
from wgtorch.program.generation import Tokenizing
from wgtorch.tasks.generation.codec import Codec

_TRAINING_TAG = re.compile(r"({%-?)\s*(end)?generation\s*(-?%})")
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_TEXTS = (
    "It's 3.5 km , isn't it ? We 're ' there ' .",
    "  Two spaces,\ta tab\r\nand line breaks\n\n",
    "Ünï ﬁne ΣΟΦΌΣ: 世界, สวัสดีครับ, مرحبا 👩‍🚀 <b>&amp;</b> end",
)
_LIMIT = 2**20


def tokenizing(tokenizer: Any, stop_strings: Any = ()) -> Tokenizing:
    backend, segmenter = getattr(tokenizer, "backend_tokenizer", tokenizer), None
    if is_sentencepiece(tokenizer):
        backend, segmenter = converted(tokenizer)
    require(
        hasattr(backend, "to_str"),
        f"{type(tokenizer).__name__} is not built on the tokenizers library, which a generator "
        "uses. Give one that is, or export without a tokenizer and pass token ids.",
    )
    stated = getattr(tokenizer, "chat_template", None) or {}
    stated = stated if isinstance(stated, dict) else {"default": stated}
    templates = {name: _TRAINING_TAG.sub(_as_condition, text) for name, text in stated.items()}
    named = getattr(tokenizer, "special_tokens_map", {})
    # transformers ignores the setting for BPE, unless it is told twice.
    heeded = type(backend.model).__name__ != "BPE" or getattr(tokenizer, _CLEANS_BPE, True)
    return Tokenizing(
        definition=backend.to_str(),
        chat_template=templates.pop("default", None),
        special_tokens={name: token for name, token in named.items() if isinstance(token, str)},
        named_templates=templates,
        control_tokens=tuple(getattr(tokenizer, "chat_control_tokens", None) or ()),
        clean_up_spaces=bool(heeded and getattr(tokenizer, "clean_up_tokenization_spaces", False)),
        segmenter=segmenter and segmenter.to_str(),
        stop_strings=(stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings),
        languages=languages_of(tokenizer),
    )


def _as_condition(tag: re.Match[str]) -> str:
    """transformers' own tag only marks text for training."""
    return f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}"


def require_same_text(facts: Tokenizing, tokenizer: Any) -> None:
    """Texts and conversations must give the tokenizer's own ids, and those ids its own text."""
    if hasattr(tokenizer, "to_str"):  # It is the very tokenizer that is kept.
        return
    for what, theirs, ours in _trials(Codec(facts, _LIMIT), tokenizer):
        try:
            expected = theirs()
        except Exception:  # A template refuses what its model was not trained on.
            continue
        try:
            actual = ours()
        except WgtorchError as error:
            actual = f"the error '{error}'"
        # A template may write the time, which can move on between the two.
        require(
            actual == expected or actual == theirs(),
            f"{type(tokenizer).__name__} does something that a generator does not follow: for "
            f"{what} it gives {expected!r:.300}, and a generator {actual!r:.300}. Export without "
            "a tokenizer, and pass token ids.",
        )


def _trials(
    codec: Codec, tokenizer: Any
) -> Iterator[tuple[str, Callable[[], Any], Callable[[], Any]]]:
    def trimmed(text: str) -> str:
        """These tokenizers strip a whole text, and a stream cannot."""
        return text.strip() if codec.facts.segmenter else text

    def their_text(text: str) -> str:
        return trimmed(tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True))

    def our_text(text: str) -> str:
        return trimmed("".join(codec.decode(codec.encode(text))))

    for text in (*_TEXTS, f"a{tokenizer.eos_token or ''} b"):
        yield repr(text), partial(tokenizer.encode, text), partial(codec.encode, text)
        yield f"the ids of {text!r}", partial(their_text, text), partial(our_text, text)
    apply = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    for what, messages, variables in _conversations():
        ours = partial(codec.encode_chat, messages, variables)
        yield what, partial(apply, messages, **variables), ours


def _conversations() -> Iterator[tuple[str, list[Any], dict[str, Any]]]:
    def forecast(city: str, metric: bool = True) -> str:
        """Tomorrow's weather.

        Args:
            city: Its name, such as "Zürich".
            metric: Whether to give °C.
        """
        raise NotImplementedError

    roles = ("user", "assistant", "user")
    turns = [{"role": role, "content": text} for role, text in zip(roles, _TEXTS, strict=True)]
    yield "one message", turns[:1], {}
    yield "three messages", turns, {}
    yield "a system message", [{"role": "system", "content": "Be brief."}, *turns], {}
    call = {"name": "forecast", "arguments": {"city": "Zürich", "metric": False}}
    calls = [{"id": "call12345", "type": "function", "function": call}]
    asked = {"role": "assistant", "content": "", "tool_calls": calls}
    answer = {"role": "tool", "tool_call_id": "call12345", "content": "Rain"}
    yield "a tool", turns[:1], {"tools": [forecast]}
    yield "a call of a tool", [turns[0], asked, answer], {"tools": [forecast]}
