"""Tiny seeded checkpoints that read pictures, each with its processor."""

import functools
import tempfile
from pathlib import Path

import skimage.data
import tokenizers
import torch
import transformers as T
from PIL import Image

import wgtorch

CAT = Image.fromarray(skimage.data.chelsea()[::4, ::4])
CUP = Image.fromarray(skimage.data.coffee()[::3, 200:400:5])
_ROOT = tempfile.TemporaryDirectory()
_SIZE = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_VISION = _SIZE | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
_VISION |= {"initializer_range": 0.2}
_TEXT = _SIZE | {"num_hidden_layers": 2, "num_key_value_heads": 1, "vocab_size": 288}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
_SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<boi>", "<eoi>", "<global-img>"]
_SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}\n{% for part in m.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}a:"
)


def _tokenizer(**extra):
    """Of bytes, and of two line breaks, which shows where a picture's text is joined."""
    letters = [*_SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    letters += [f"w{number}" for number in range(_TEXT["vocab_size"] - len(letters))]
    vocabulary = {token: number for number, token in enumerate(letters)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.add_special_tokens(_SPECIAL)
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return T.PreTrainedTokenizerFast(tokenizer_object=backend, **named, **extra)


def trocr():
    decoder = T.TrOCRConfig(
        vocab_size=288,
        **{"d_model": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 64},
        **{"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.3},
    )
    config = T.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        T.ViTConfig(**_VISION), decoder
    )
    config.decoder_start_token_id, config.pad_token_id, config.eos_token_id = 2, 1, 2
    images = T.ViTImageProcessor(size={"height": 32, "width": 32})
    model = T.VisionEncoderDecoderModel(config)
    model.encoder.pooler = None  # The published checkpoints have none.
    return model, T.TrOCRProcessor(images, _tokenizer())


def idefics3():
    text = _TEXT | {"model_type": "llama"}
    config = T.Idefics3Config(
        text_config=text, vision_config=_VISION, scale_factor=2, image_token_id=3, pad_token_id=0
    )
    images = T.Idefics3ImageProcessor(
        size={"longest_edge": 60}, max_image_size={"longest_edge": 32}
    )
    template = "<s>" + _TEMPLATE.replace("PICTURE", "<image>")
    processor = T.Idefics3Processor(images, _tokenizer(), image_seq_len=4, chat_template=template)
    return T.Idefics3ForConditionalGeneration(config), processor


def llava():
    vision = T.CLIPVisionConfig(**_VISION | {"num_hidden_layers": 2})
    config = T.LlavaConfig(
        text_config=T.LlamaConfig(**_TEXT), vision_config=vision, image_token_index=3
    )
    processor = T.LlavaProcessor(
        T.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        _tokenizer(),
        **{"patch_size": 8, "num_additional_image_tokens": 1},
        vision_feature_select_strategy="default",
        chat_template=_TEMPLATE.replace("PICTURE", "<image>"),
    )
    return T.LlavaForConditionalGeneration(config), processor


def llava_padded():
    model, processor = llava()
    sizes = {"size": {"shortest_edge": 32}, "crop_size": 32}
    processor.image_processor = T.LlavaImageProcessor(**sizes, do_pad=True)
    return model, processor


def idefics3_unscaled():
    model, processor = idefics3()
    processor.image_processor.do_resize = False
    return model, processor


def gemma3():
    layers = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    config = T.Gemma3Config(
        text_config=_TEXT | layers | {"head_dim": 16, "tie_word_embeddings": False},
        vision_config=_VISION,
        **{"mm_tokens_per_image": 4, "tie_word_embeddings": False},
        **{"image_token_index": 3, "boi_token_index": 4, "eoi_token_index": 5},
    )
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    processor = T.Gemma3Processor(
        T.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        _tokenizer(extra_special_tokens=named),
        chat_template="<s>" + _TEMPLATE.replace("PICTURE", "<boi>"),
        image_seq_length=4,
    )
    model = T.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.3)
    return model, processor


def _qwen(family, text, vision, kind=T.Qwen3VLProcessor):
    """Small squares, of 8 pixels, so that the pictures have several windows and few pixels."""
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3]}
    rope |= {"partial_rotary_factor": 1.0}
    tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    tower |= {"intermediate_size": 32, "out_hidden_size": 32, "initializer_range": 0.2}
    config = T.AutoConfig.for_model(
        family,
        text_config=_TEXT | {"rope_parameters": rope, "head_dim": 16} | text,
        vision_config=tower | vision,
        **{"image_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5},
        video_token_id=6,
    )
    named = {"image_token": "<image>", "video_token": "<global-img>"}
    processor = kind(
        T.Qwen2VLImageProcessor(patch_size=4, min_pixels=4 * 64, max_pixels=40 * 64),
        _tokenizer(extra_special_tokens=named),
        T.Qwen2VLVideoProcessor() if kind is not T.Qwen3VLProcessor else T.Qwen3VLVideoProcessor(),
        chat_template=_TEMPLATE.replace("PICTURE", "<boi><image><eoi>"),
    )
    return T.AutoModelForImageTextToText.from_config(config), processor


def qwen2_vl():
    return _qwen("qwen2_vl", {}, {"embed_dim": 32}, T.Qwen2VLProcessor)


def qwen2_5_vl():
    windows = {"window_size": 24, "fullatt_block_indexes": [1]}
    return _qwen("qwen2_5_vl", {}, windows, T.Qwen2_5_VLProcessor)


def qwen3_vl():
    deep = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    return _qwen("qwen3_vl", {"num_hidden_layers": 3}, deep)


def qwen3_5():
    linear = {"layer_types": ["linear_attention", "full_attention"]}
    linear |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    linear |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return _qwen("qwen3_5", linear, {"num_position_embeddings": 25})


QWENS = [qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_5]


@functools.cache
def checkpoint(make):
    torch.manual_seed(0)
    model, processor = make()
    model.generation_config.max_length = 12 if make is trocr else None
    for part in (model.eval(), processor):
        part.save_pretrained(folder := Path(_ROOT.name) / make.__name__)
    return model, processor, folder


@functools.cache
def exported(make, **options):
    model, processor, _ = checkpoint(make)
    return wgtorch.export_generator(model, processor=processor, **options)
