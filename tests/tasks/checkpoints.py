"""Tiny seeded checkpoints of text models, saved as their libraries save them."""

import torch
import transformers

from scripts.sweeps.text_heads import word_pieces

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "max_position_embeddings": 40, "initializer_range": 0.5}
LONG = "the cat sat on a mat , a dog ran far , the dogs sat on the cats ."


def saved(folder, kind, tokenizer=None, **settings):
    """The model of this class of transformers, and its tokenizer."""
    torch.manual_seed(0)
    tokenizer, kind = tokenizer or word_pieces(), getattr(transformers, kind)
    model = kind(kind.config_class(vocab_size=len(tokenizer), **SIZES | settings)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
