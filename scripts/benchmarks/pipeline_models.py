"""Models of several networks, in fp16, with seeded weights at the shapes of published ones.

A `tiny` one is narrow and shallow, for a rehearsal. All but Stable Diffusion keep the sizes of
their inputs and outputs, and so the host's work.
"""

from __future__ import annotations

import json
import math
import string
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

import wgtorch
from wgtorch.program.memory import plan_memory
from wgtorch.program.model import Program, Tensor

_TOWER = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_TINY = dict(zip(_TOWER, (32, 32, 1, 2), strict=True))
_BASE = dict(zip(_TOWER, (768, 3072, 12, 12), strict=True))
_LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_CHAT = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}Assistant:"
)


def smolvlm(scratch: Path, tiny: bool) -> Any:
    marks = ["<image>", "<global-img>", "<fake_token_around_image>", "<end_of_utterance>"]
    marks += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    vocabulary = {token: at for at, token in enumerate(["<|endoftext|>", *_LETTERS])}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [], pad_token="<|endoftext|>")
    tokenizer.add_tokens(marks, special_tokens=True)
    text = _TINY if tiny else dict(zip(_TOWER, (576, 1536, 30, 9), strict=True))
    text = text | {"num_key_value_heads": 1 if tiny else 3, "vocab_size": 512 if tiny else 49_280}
    config = transformers.Idefics3Config(
        text_config=text | {"model_type": "llama", "max_position_embeddings": 8192},
        vision_config=(_TINY if tiny else _BASE) | {"image_size": 512, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=4,
        pad_token_id=0,
    )
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
    )
    return wgtorch.export_generator(
        transformers.Idefics3ForConditionalGeneration(config).eval(),
        processor=transformers.Idefics3Processor(images, tokenizer, 64, chat_template=_CHAT),
        precision="fp16",
        check=False,
    )


def sd15(scratch: Path, tiny: bool) -> Any:
    """Without a safety checker. It is not saved and read again, which would take 4 GB."""
    import diffusers
    from diffusers.models.modeling_utils import no_init_weights

    from wgtorch.exporter.sources.hugging_face.diffusion.loading import _described

    widths = (32, 32) if tiny else (320, 640, 1280, 1280)
    colours = (32, 32) if tiny else (128, 256, 512, 512)
    with no_init_weights():
        unet = diffusers.UNet2DConditionModel(
            sample_size=8 if tiny else 64,
            block_out_channels=widths,
            down_block_types=["CrossAttnDownBlock2D"] * (len(widths) - 1) + ["DownBlock2D"],
            up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * (len(widths) - 1),
            layers_per_block=1 if tiny else 2,
            cross_attention_dim=32 if tiny else 768,
        )
        vae = diffusers.AutoencoderKL(
            block_out_channels=colours,
            down_block_types=["DownEncoderBlock2D"] * len(colours),
            up_block_types=["UpDecoderBlock2D"] * len(colours),
            layers_per_block=1 if tiny else 2,
        )
    _fill(unet, vae)
    tokens = [*_LETTERS, *(f"{each}</w>" for each in _LETTERS), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    text = transformers.CLIPTextConfig(**(_TINY if tiny else _BASE))
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    pipeline = diffusers.StableDiffusionPipeline(
        vae.eval(),
        transformers.CLIPTextModel(text).eval(),
        transformers.CLIPTokenizer(vocabulary, [], model_max_length=77),
        unet.eval(),
        diffusers.PNDMScheduler(**betas, skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    with torch.no_grad():
        described = _described(pipeline, str(scratch))
    return _halved(wgtorch.export(described, check=False), ("text_encoder", "unet", "vae_decoder"))


def sam(scratch: Path, tiny: bool) -> Any:
    narrow = {"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2}
    vision = {"output_channels": 32, "num_hidden_layers": 1, "num_pos_feats": 16}
    small = {
        "vision_config": narrow | vision | {"global_attn_indexes": []},
        "prompt_encoder_config": {"hidden_size": 32},
        "mask_decoder_config": narrow,
    }
    model = transformers.SamModel(transformers.SamConfig(**(small if tiny else {})))
    _fill(model)
    for part in (model, transformers.SamImageProcessor()):
        part.save_pretrained(scratch)
    return _halved(wgtorch.export(f"hf:{scratch}", check=False), ("encoder", "decoder"))


def mms(scratch: Path, tiny: bool) -> Any:
    small = {"hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16, "flow_size": 8}
    small |= {"upsample_initial_channel": 16, "prior_encoder_num_flows": 1}
    small |= {"duration_predictor_num_flows": 2, "duration_predictor_filter_channels": 16}
    transformers.VitsModel(transformers.VitsConfig(**(small if tiny else {}))).save_pretrained(
        scratch
    )
    letters = {letter: at for at, letter in enumerate(f"_ {string.ascii_lowercase}")}
    (file := scratch / "vocab.json").write_text(json.dumps(letters))
    transformers.VitsTokenizer(str(file), pad_token="_", phonemize=False).save_pretrained(scratch)
    return _halved(wgtorch.export(f"hf:{scratch}", check=False), ("decoder",))


def _fill(*modules: Any) -> None:
    """With slices of one draw: drawing a billion numbers would take longer than the export."""
    weights = [pair for module in modules for pair in module.named_parameters()]
    drawn = torch.randn(max(weight.numel() for _, weight in weights) + len(weights))
    for at, (name, weight) in enumerate(weights):
        own = drawn[at : at + weight.numel()].view(weight.shape)
        if weight.ndim > 1:
            weight.data = own / math.sqrt(2 * weight[0].numel())
        else:
            weight.data = own / 50 + name.endswith("weight")


def _halved(model: Any, names: Collection[str]) -> Any:
    """fp16 without calibration, which would run each of these networks five times on the CPU."""

    def halved(name: str, program: Program) -> Program:
        values, ports = list(program.values), {*program.input_ids, *program.output_ids}
        for index, entry in enumerate(values if name in names else ()):
            if isinstance(entry, Tensor) and entry.dtype == "float32" and index not in ports:
                data = entry.data
                if data is not None:
                    data = torch.tensor(np.asarray(data), dtype=torch.float16).numpy()
                    data.flags.writeable = False
                values[index] = Tensor(entry.shape, "float16", data)
        return plan_memory(replace(program, values=tuple(values)))

    return model.map(halved)
