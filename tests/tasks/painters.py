"""Tiny seeded diffusers pipelines, for `several.folder_of` and `several.exported`."""

import diffusers
import tokenizers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from tests.tasks.several import TOWER

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def _clip(kind=transformers.CLIPTextModelWithProjection, **special):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=32, **special)
    ids = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    return kind(transformers.CLIPTextConfig(**TOWER, **ids, projection_dim=8)), tokenizer


def _vae(groups=4, **more):
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=groups, **more)


def _unet(**more):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"sample_size": 8, "block_out_channels": (32,), "layers_per_block": 1}
    return diffusers.UNet2DConditionModel(**blocks, **sizes, norm_num_groups=4, **more)


def stable_diffusion(folder):
    """With the published one's scheduler, and a safety checker that withholds nothing."""
    torch.manual_seed(0)
    vision = TOWER | {"image_size": 6, "patch_size": 3}
    config = transformers.CLIPConfig(vision_config=vision, projection_dim=8)
    diffusers.StableDiffusionPipeline(
        _vae(),
        *_clip(transformers.CLIPTextModel),
        _unet(cross_attention_dim=32),
        diffusers.PNDMScheduler(**BETAS, skip_prk_steps=True, steps_offset=1),
        StableDiffusionSafetyChecker(config),
        transformers.CLIPImageProcessor(size={"shortest_edge": 6}, crop_size=6),
    ).save_pretrained(folder)


def oblong(folder):
    """Its picture is 80 x 104. The decoder's largest tensor has 520 KiB, or 256 in tiles of 64."""
    stable_diffusion(folder)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "block_out_channels": (16, 4, 4, 4)}
    ups = {"up_block_types": ["UpDecoderBlock2D"] * 4, "norm_num_groups": 2}
    diffusers.AutoencoderKL(**blocks, **ups).save_pretrained(folder / "vae")
    unet = _unet(cross_attention_dim=32)
    unet.register_to_config(sample_size=(10, 13))
    unet.save_pretrained(folder / "unet")


ROOM_FOR_TILES = 400 * 2**10
"""A binding limit under which `oblong` is decoded in tiles of 64 pixels."""


def xl_turbo(folder):
    """Its scheduler draws noise at each step, and its second tokenizer pads with "!"."""
    torch.manual_seed(0)
    (first, one), (second, two) = _clip(transformers.CLIPTextModel), _clip(pad_token="!")
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    unet = _unet(cross_attention_dim=64, projection_class_embeddings_input_dim=32, **added)
    scheduler = diffusers.EulerAncestralDiscreteScheduler(**BETAS, timestep_spacing="trailing")
    parts = _vae(), first, second, one, two, unet, scheduler
    diffusers.StableDiffusionXLPipeline(*parts).save_pretrained(folder)


def latent_consistency(folder):
    torch.manual_seed(0)
    unet = _unet(cross_attention_dim=32, time_cond_proj_dim=8)
    parts = _vae(), *_clip(transformers.CLIPTextModel), unet, diffusers.LCMScheduler(), None, None
    pipeline = diffusers.LatentConsistencyModelPipeline(*parts, requires_safety_checker=False)
    pipeline.save_pretrained(folder)


def halved(folder):
    """Only the fp16 variant of its weights, in shards. Its decoder's groups have one channel."""
    torch.manual_seed(0)
    unet = _unet(cross_attention_dim=32, use_linear_projection=True)
    scheduler = diffusers.DPMSolverMultistepScheduler(**BETAS, prediction_type="v_prediction")
    parts = _vae(groups=8), *_clip(transformers.CLIPTextModel), unet, scheduler, None, None
    pipeline = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)
    pipeline.to(torch.float16).save_pretrained(folder, variant="fp16", max_shard_size="50KB")


def sd3(folder):
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        **{"sample_size": 8, "in_channels": 4, "out_channels": 4, "num_layers": 2},
        **{"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 72},
        **{"caption_projection_dim": 16, "pooled_projection_dim": 16},
    )
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.T5Tokenizer([(each, -1.0) for each in pieces], extra_ids=0)
    config = transformers.T5Config(vocab_size=30, d_model=72, d_kv=8, d_ff=16, num_layers=1)
    diffusers.StableDiffusion3Pipeline(
        transformer,
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, base_shift=0.9),
        _vae(shift_factor=0.06, scaling_factor=1.5),
        *_clip(),
        *_clip(pad_token="!"),
        transformers.T5EncoderModel(config),
        tokenizer,
    ).save_pretrained(folder)
