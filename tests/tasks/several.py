"""Tiny seeded checkpoints for the tasks that drive several networks, or one several times.

Each is saved and exported once in a process, since Python's tests and the browser's share them.
"""

import functools
import io
import tempfile
from pathlib import Path

import skimage.data
import tokenizers
import torch
import transformers
from PIL import Image

import wgtorch
from scripts.sweeps.text_heads import byte_pairs, word_pieces
from tests.tasks.checkpoints import saved
from wgtorch.exporter.check.answers.comparison import compare, reference_for
from wgtorch.exporter.sources.loading import load_model

CAT = Image.fromarray(skimage.data.chelsea()[::4, ::4])
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 1}
_VISION = TOWER | {"image_size": 16, "patch_size": 8}
_BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
_ROOT = tempfile.TemporaryDirectory()


def _save(folder, kind, config, *parts):
    torch.manual_seed(0)
    model = kind(config).eval()
    if hasattr(model, "logit_bias"):
        model.logit_scale.data.fill_(2)
        model.logit_bias.data.fill_(-0.5)
    for each in (model, *parts):
        each.save_pretrained(folder)


def clip(folder):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={t: n for n, t in enumerate(tokens)}, merges=[])
    text = TOWER | {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=16)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    _save(folder, transformers.CLIPModel, config, tokenizer, processor)


def siglip(folder):
    """With the published one's kind of tokenizer, which gives no mask."""
    import sentencepiece

    lines = ["this is a photo of a cat", "two dogs on the beach", "zoë left οδος quickly"] * 9
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(file := io.BytesIO()),
        **{"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1},
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    (pieces := folder.with_suffix(".model")).write_bytes(file.getvalue())
    tokenizer = transformers.SiglipTokenizer(str(pieces), model_input_names=["input_ids"])
    text = TOWER | {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.SiglipConfig(text_config=text, vision_config=_VISION)
    processor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    _save(folder, transformers.SiglipModel, config, tokenizer, processor)


def nli(folder):
    names = ["contradiction", "neutral", "ENTAILMENT"]
    labels = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
    saved(folder, "BertForSequenceClassification", word_pieces(model_max_length=24), **labels)


def bart_nli(folder):
    names, tokenizer = ["entailment", "neutral", "contradiction"], byte_pairs(model_max_length=40)
    config = transformers.BartConfig(
        **{
            f"{half}_{name}": size
            for half in ("encoder", "decoder")
            for name, size in _BART.items()
        },
        **{"vocab_size": len(tokenizer), "d_model": 16, "max_position_embeddings": 40},
        id2label=dict(enumerate(names)),
        label2id={name: at for at, name in enumerate(names)},
        init_std=0.5,
    )
    _save(folder, transformers.BartForSequenceClassification, config, tokenizer)


def reader(folder):
    saved(folder, "BertForQuestionAnswering")


def byte_reader(folder):
    saved(folder, "RobertaForQuestionAnswering", byte_pairs(), type_vocab_size=1)


_MASKS = {"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 32}
_MASKS |= {"num_hidden_layers": 1}


def sam(folder):
    prompt = {"hidden_size": 32, "image_size": 64, "patch_size": 8}
    vision = prompt | {"output_channels": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"window_size": 3, "global_attn_indexes": [1], "mlp_dim": 32, "num_pos_feats": 16}
    config = transformers.SamConfig(
        vision_config=vision | {"initializer_range": 0.2},
        prompt_encoder_config=prompt,
        mask_decoder_config=_MASKS,
        initializer_range=0.2,
    )
    sides = {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}
    processor = transformers.SamProcessor(transformers.SamImageProcessor(**sides))
    _save(folder, transformers.SamModel, config, processor)


def sam2(folder):
    """With the class of a tracker of videos, as it is published."""
    stages = {"blocks_per_stage": [1, 1, 2, 1], "embed_dim_per_stage": [8, 16, 32, 64]}
    stages |= {"num_attention_heads_per_stage": [1, 1, 2, 2], "window_size_per_stage": [8, 4, 3, 2]}
    backbone = stages | {"hidden_size": 8, "image_size": [64, 64], "global_attention_blocks": [3]}
    vision = {"backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32}
    vision |= {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]], "initializer_range": 0.2}
    vision["backbone_config"] = transformers.Sam2HieraDetConfig(**backbone, initializer_range=0.2)
    config = transformers.Sam2VideoConfig(
        vision_config=transformers.Sam2VisionConfig(**vision),
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config=_MASKS,
        **{"image_size": 64, "memory_attention_num_layers": 1, "initializer_range": 0.2},
    )
    processor = transformers.Sam2ImageProcessor(size={"height": 64, "width": 64})
    _save(folder, transformers.Sam2VideoModel, config, transformers.Sam2Processor(processor))


@functools.cache
def folder_of(make):
    make(folder := Path(_ROOT.name) / make.__name__)
    return folder


@functools.cache
def exported(make):
    return wgtorch.export(f"hf:{folder_of(make)}")


def verdicts(make):
    """Of export's own samples. One that is refused or unanswered would check nothing."""
    reference = reference_for(load_model(f"hf:{folder_of(make)}"), exported(make))
    return [compare(reference, sample).verdict for sample in reference.samples()]
