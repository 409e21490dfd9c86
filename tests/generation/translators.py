"""Tokenizers whose vocabulary is not their SentencePiece model's."""

import io
import json

import sentencepiece
import torch
import transformers

_ENGLISH = ["the cat sat on the mat", "a dog and the cats eat", "that is the end, isn't it?"]
_OTHER = ["le chat est sur 世界 le tapis", "un chien et les chats 世界 mangent"]
TEXTS = [*_ENGLISH, *_OTHER, ">>fra<< the ﬁne  cat ", "界世 界 Z", "a</s>b", ""]


def _trained(path, lines, kind):
    options = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type=kind, **options
    )
    path.write_bytes(model.getvalue())
    loaded = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [loaded.id_to_piece(id) for id in range(3, len(loaded))]


def _vocabulary(path, pieces):
    path.write_text(json.dumps({piece: id for id, piece in enumerate(dict.fromkeys(pieces))}))
    return str(path)


def marian(folder):
    source, target = folder / "source.spm", folder / "target.spm"
    pieces = _trained(target, _OTHER, "unigram") + _trained(source, _ENGLISH, "unigram")
    pieces = ["</s>", "<unk>", ">>fra<<", "世界", *pieces, "<pad>"]
    vocabulary = _vocabulary(folder / "vocab.json", pieces)
    return transformers.MarianTokenizer(str(source), str(target), vocabulary)


def m2m100(folder):
    pieces = _trained(folder / "bpe.model", _ENGLISH + _OTHER, "bpe")
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *reversed(pieces[1:])]
    vocabulary = _vocabulary(folder / "vocab.json", pieces)
    return transformers.M2M100Tokenizer(vocabulary, str(folder / "bpe.model"))


def nllb(folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁acehst"]
    return transformers.NllbTokenizer({piece: id for id, piece in enumerate(pieces)}, [])


def translator(tokenizer):
    """A tiny model of the tokenizer's family. As the published ones do, it asks for beams."""
    family = "marian" if isinstance(tokenizer, transformers.MarianTokenizer) else "m2m_100"
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()},
        vocab_size=max(len(tokenizer), *getattr(tokenizer, "id_to_lang_token", [0])) + 1,
        d_model=16,
        max_position_embeddings=64,
        init_std=0.7,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=getattr(
            tokenizer, f"{'pad' if family == 'marian' else 'eos'}_token_id"
        ),
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.generation_config.num_beams = 3
    return model
