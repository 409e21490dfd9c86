"""Every classifier of texts and of tokens in transformers, against its own pipeline.

python -m scripts.sweeps.text_heads [CLASS...]
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

from scripts.sweeps import answers, family_models
from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.tasks.labels import Labels

WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "far", "##s", "query", ":", ".", ","]
_TAGS = ("O", "B-PER", "I-PER", "S-LOC")
_TEXTS = ["a dog", "The cats sat, on a mat.", "far dogs ran far : on the mat", "É a 🙂 cat", "mat"]

_NOT_BUILT = [
    *(f"{name}ForSequenceClassification" for name in ("CohereCompassText", "Zamba", "Zamba2")),
    "BrosForTokenClassification",
    *(
        f"{name}For{task}Classification"
        for name in ("Esm", "GPTNeo", "LayoutLMv2", "T5Gemma", "Xmod")
        for task in ("Sequence", "Token")
    ),
]
"""These need other inputs, libraries or sizes than the sweep gives."""
EXPECTED = dict.fromkeys(_NOT_BUILT, "not built") | {
    "PerceiverForSequenceClassification": "refused"
}


def word_pieces(**options: Any) -> Any:
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer(vocab={t: n for n, t in enumerate(tokens)}, **options)


def byte_pairs(**options: Any) -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("a", "t"), ("c", "at"), ("Ġ", "cat"), ("Ġ", "a"), ("Ġ", "d"), ("h", "e")]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet, *map("".join, merges)]
    vocabulary = {token: n for n, token in enumerate(tokens)}
    return transformers.RobertaTokenizer(vocab=vocabulary, merges=merges, **options)


def saved(kind: Any, family: str, folder: Path) -> str:
    """With BERT's kind of tokenizer if the model has token types, and else with RoBERTa's."""
    if family in ("t5gemma", "zamba2"):
        raise ValueError("it stays too large or slow when it is shrunk")
    for config in family_models.tiny_configs(family):
        text = config.get_text_config()
        tokenizer = word_pieces() if getattr(text, "type_vocab_size", 0) > 1 else byte_pairs()
        config.id2label, config.use_cache = dict(enumerate(_TAGS)), False
        for each in (config, text):
            each.pad_token_id, each.eos_token_id = tokenizer.pad_token_id, tokenizer.sep_token_id
        if family == "xlnet":
            config.d_head = config.d_model // config.n_head
        if getattr(config, "is_encoder_decoder", False):
            config.decoder_start_token_id = tokenizer.pad_token_id
        if getattr(text, "max_position_embeddings", 0) > 128:  # For a quick over-long sample.
            text.max_position_embeddings = 128
        for name, kinds in list(vars(text).items()):
            if name.endswith("_types") and isinstance(kinds, list) and name != "attention_types":
                setattr(text, name, kinds[: text.num_hidden_layers])
        try:
            model = family_models.instance(kind, config).eval()
            with torch.no_grad():
                model(**tokenizer(_TEXTS[1], return_tensors="pt"))
        except Exception as error:
            failure = error
            continue
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return f"hf:{folder}"
    raise failure


def unseen(reference: Reference) -> Iterator[Sample]:
    """A list is padded into batches here, and runs one at a time in the library."""
    yield from (Sample(repr(text), text) for text in _TEXTS[1::2])
    yield Sample("a list of texts", _TEXTS)
    if isinstance(reference.task, Labels):
        yield Sample("a list of pairs", list(itertools.pairwise(_TEXTS)))


def cases() -> dict[str, answers.Case]:
    found: dict[str, answers.Case] = {}
    for task in ("Sequence", "Token"):
        kind = getattr(transformers, f"AutoModelFor{task}Classification")
        table = getattr(modeling_auto, f"MODEL_FOR_{task.upper()}_CLASSIFICATION_MAPPING_NAMES")
        found |= {name: partial(saved, kind, family) for family, name in table.items()}
    return found


if __name__ == "__main__":
    sys.exit(answers.main(cases(), unseen, EXPECTED))
