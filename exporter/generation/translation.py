"""Translation models' languages, and their SentencePiece tokenizers in the tokenizers library."""

from __future__ import annotations

import re
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from wgtorch.errors import require

_SENTENCEPIECE = {"MarianTokenizer": "spm_source", "M2M100Tokenizer": "sp_model"}
"""The attribute that splits a source text."""
_NLLB_CODE, _MARIAN_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}"), re.compile(r">>.+<<")
_UNIGRAM, _NORMAL, _UNKNOWN, _USER_DEFINED = 1, 1, 2, 4
"""Kinds of model and of piece, in SentencePiece's file format."""


def languages_of(tokenizer: Any) -> dict[str, int]:
    """Those whose token marks a source text, and begins a translation."""
    if _kind(tokenizer, "M2M100Tokenizer", "MBart50Tokenizer"):
        return dict(tokenizer.lang_code_to_id)
    if _kind(tokenizer, "NllbTokenizer"):
        return {k: v for k, v in tokenizer.get_added_vocab().items() if _NLLB_CODE.fullmatch(k)}
    return {}


def is_sentencepiece(tokenizer: Any) -> bool:
    return bool(_kind(tokenizer, *_SENTENCEPIECE))


def converted(tokenizer: Any) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
    """The vocabulary, and what splits a text into pieces to look up in it. The two files differ."""
    require(
        not getattr(tokenizer, "separate_vocabs", False),
        "this tokenizer has separate vocabularies for source and target, which a generator does "
        "not follow: export without a tokenizer, and pass token ids",
    )
    languages = getattr(tokenizer, "lang_token_to_id", {})
    pieces = {id: piece for piece, id in (tokenizer.get_vocab() | languages).items()}
    listed = [(pieces.get(id, f"<unused {id}>"), 0.0) for id in range(max(pieces) + 1)]
    vocabulary = tokenizers.Tokenizer(models.Unigram(listed, tokenizer.unk_token_id, False))
    vocabulary.decoder = decoders.Metaspace()
    vocabulary.add_special_tokens(list(tokenizer.all_special_tokens))

    segmenter = _segmenter(getattr(tokenizer, _SENTENCEPIECE[_kind(tokenizer, *_SENTENCEPIECE)]))
    codes = [piece for piece in pieces.values() if _MARIAN_CODE.fullmatch(piece)]
    segmenter.add_special_tokens([*tokenizer.get_added_vocab(), *languages, *codes])
    round_it = [pieces.get(id, "$A") for id in tokenizer.build_inputs_with_special_tokens([-1])]
    named = [(piece, segmenter.token_to_id(piece)) for piece in round_it if piece != "$A"]
    segmenter.post_processor = processors.TemplateProcessing(round_it, special_tokens=named)
    return vocabulary, segmenter


def _segmenter(processor: Any) -> tokenizers.Tokenizer:
    from sentencepiece import sentencepiece_model_pb2
    from transformers.tokenization_utils_base import generate_merges

    stored = sentencepiece_model_pb2.ModelProto.FromString(processor.serialized_model_proto())
    kept = [each for each in stored.pieces if each.type in (_NORMAL, _UNKNOWN, _USER_DEFINED)]
    scores = {each.piece: each.score for each in kept}
    unknown = next(at for at, each in enumerate(kept) if each.type == _UNKNOWN)
    model: Any = models.Unigram(list(scores.items()), unknown, False)
    if stored.trainer_spec.model_type != _UNIGRAM:
        ids = {piece: id for id, piece in enumerate(scores)}
        merges = generate_merges(ids, scores)
        model = models.BPE(ids, merges, unk_token=kept[unknown].piece, fuse_unk=True)
    segmenter, table = tokenizers.Tokenizer(model), stored.normalizer_spec.precompiled_charsmap
    steps = [normalizers.Precompiled(table)] if table else []
    spaces = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    segmenter.normalizer = normalizers.Sequence([*steps, normalizers.Strip(), spaces])
    segmenter.pre_tokenizer = pre_tokenizers.Metaspace()
    return segmenter


def _kind(tokenizer: Any, *names: str) -> str:
    return next((kind.__name__ for kind in type(tokenizer).__mro__ if kind.__name__ in names), "")
