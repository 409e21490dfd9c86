"""One model with random weights for each family of timm, torchvision and transformers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
import torchvision.models
import transformers
from transformers.models.auto import modeling_auto

Inputs = tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]
Built = tuple[torch.nn.Module, Callable[[], Inputs]]
"""A module, and a function that draws inputs for it."""

_MOST_PARAMETERS = 3e8
_SMALL_FIRST = (
    *("atto", "femto", "pico", "nano", "xxs", "xxt", "xs", "b0", "s0", "t0", "m0", "050"),
    *("tiny", "lite0", "18", "26", "small", "50", "base"),
)
_IMAGE, _CLIP, _SHORT_CLIP = (1, 3, 224, 224), (1, 3, 16, 224, 224), (1, 3, 8, 112, 112)
_WITH_BACKBONE = (
    *("ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"),
    *("retinanet_resnet50_fpn", "fcos_resnet50_fpn"),
    *("deeplabv3_mobilenet_v3_large", "fcn_resnet50"),
)
_CLASSIFIERS = ("alexnet", "googlenet", "maxvit_t", "shufflenet_v2_x0_5", "squeezenet1_1")
TORCHVISION = {
    **dict.fromkeys((*_WITH_BACKBONE, *_CLASSIFIERS, "swin_v2_t"), (_IMAGE,)),
    **dict.fromkeys(("s3d", "swin3d_t", "mvit_v2_s"), (_CLIP,)),
    **dict.fromkeys(("r3d_18", "r2plus1d_18"), (_SHORT_CLIP,)),
    "raft_small": (_IMAGE, _IMAGE),
}
"""The shapes of each model's inputs."""

_DEPTHS = ("encoder_layers", "decoder_layers", "num_layers", "num_decoder_layers")
_SMALL = {
    **dict.fromkeys(("num_hidden_layers", *_DEPTHS), 2),
    **dict.fromkeys(("hidden_size", "d_model"), 128),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 4),
    "head_dim": 32,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
}
VOCABULARY = 300
_TINY = {
    **_SMALL,
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("ffn_dim", "decoder_ffn_dim", "n_inner", "dff", "dim_ff"), 192),
    **dict.fromkeys(("ffn_hidden_size", "intermediate_size_mlp", "expert_ffn_hidden_size"), 64),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"), 2),
    **dict.fromkeys(("n_group", "topk_group"), 1),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads"), 4),
    **dict.fromkeys(("initializer_range", "init_std"), 0.08),
    "word_embed_proj_dim": 128,
    "n_shared_experts": 1,
    "rotary_dim": 16,
    "sliding_window": 9,
}
_TINY_ATTEMPTS = (
    {**_TINY, "num_key_value_heads": 2},
    _TINY,
    {name: size for name, size in _TINY.items() if name != "head_dim"},
    {name: size for name, size in _TINY.items() if "head" not in name and size != 128},
)
"""Families tie their sizes together in different ways. The first that runs is taken."""
_HYBRID = ["linear_attention", "full_attention"] * 2
_MAMBA2 = {"hidden_size": 128, "mamba_n_heads": 8, "mamba_d_state": 16}
_SHARED = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 4}
_SHARED |= {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_BUILT_WITH: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {**_MAMBA2, "attn_layer_indices": [1]},
    "granitemoehybrid": {**_MAMBA2, "layer_types": _HYBRID, "num_hidden_layers": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _HYBRID, "num_hidden_layers": 4, "linear_num_heads": 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "mamba2": {"hidden_size": 128, "num_heads": 8, "head_dim": 32, "n_groups": 2},
    "rwkv": {"hidden_size": 128},
    "zamba": _SHARED,
    "zamba2": _SHARED,
}
"""Hybrids work out sizes as they are made, and their first layers may all be of one kind."""
_LEFT_UNSET = (
    *("head_dim", "num_key_value_heads"),
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok"),
)
"""Some families cannot run with their own default for these, which is None."""


def timm_families() -> list[str]:
    """The model with the smallest-sounding name in each of timm's modules."""

    def rank(name: str) -> tuple[int, bool, int]:
        places = [n for n, word in enumerate(_SMALL_FIRST) if word in name]
        return min(places, default=len(_SMALL_FIRST)), "test" in name, len(name)

    families = (timm.list_models(module=module) for module in timm.list_modules())
    return [min(family, key=rank) for family in families if family]


def causal_families() -> list[str]:
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def transformers_families() -> list[str]:
    tasks = ("CAUSAL_LM", "MASKED_LM", "CTC", "SEQ_TO_SEQ_CAUSAL_LM")
    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)
    return sorted(set().union(*tables))


def timm_model(name: str) -> Built:
    model = timm.create_model(name)
    return model, lambda: ((torch.randn(1, *model.pretrained_cfg["input_size"]),), {})


def torchvision_model(name: str) -> Built:
    options = {"weights_backbone": None} if name in _WITH_BACKBONE else {}
    model = torchvision.models.get_model(name, weights=None, **options)
    return model, lambda: (tuple(map(torch.rand, TORCHVISION[name])), {})


def transformers_model(name: str) -> Built:
    config = transformers.AutoConfig.for_model(name)
    if any(hasattr(config, f"{part}_config") for part in ("vision", "text", "audio")):
        raise ValueError("it is made of several models")
    _shrink(config, _SMALL)
    config.use_cache = False
    model = instance(transformers.AutoModel, config)

    def draw() -> Inputs:
        if model.main_input_name == "input_values":
            return (), {"input_values": torch.randn(1, 8000)}
        mask = torch.arange(24)[None] < torch.randint(15, 23, ())
        inputs = {"input_ids": torch.randint(5, 25, (1, 24)), "attention_mask": mask.long()}
        if getattr(config, "is_encoder_decoder", False):
            inputs["decoder_input_ids"] = torch.randint(5, 25, (1, 6))
        return (), inputs

    return model, draw


def causal_model(name: str) -> Any:
    """With eager attention, since transformers' default leaves out soft caps."""
    for sizes in _TINY_ATTEMPTS:
        try:
            config = transformers.AutoConfig.for_model(name, **_BUILT_WITH.get(name, {}))
            _shrink(config, sizes)
            _as_decoder(config.get_text_config(), sizes)
            model = instance(transformers.AutoModelForCausalLM, config, attn_implementation="eager")
            model.generation_config = transformers.GenerationConfig(use_cache=True)
            model.eval().generate(torch.arange(5, 10)[None], max_new_tokens=2)
            return model
        except Exception:
            if sizes is _TINY_ATTEMPTS[-1]:
                raise


def tiny_configs(name: str) -> Iterator[Any]:
    """A family's configuration, shrunk in each of the ways to try."""
    for sizes in _TINY_ATTEMPTS:
        config = transformers.AutoConfig.for_model(name)
        _shrink(config, sizes)
        _complete(config.get_text_config(), sizes)
        yield config


def _shrink(config: Any, sizes: dict[str, Any]) -> None:
    if getattr(config, "layer_types", None):  # Four layers have both kinds, in most families.
        sizes = {**sizes, "num_hidden_layers": 4}
        with contextlib.suppress(AttributeError):
            config.layer_types = config.layer_types[:4]
    for name, size in sizes.items():
        with contextlib.suppress(Exception):  # Some are worked out from the others.
            if getattr(config, name, None) is not None:
                setattr(config, name, size)
    for part in config.sub_configs:
        if isinstance(getattr(config, part, None), transformers.PreTrainedConfig):
            _shrink(getattr(config, part), sizes)


def _as_decoder(config: Any, sizes: dict[str, Any]) -> None:
    _complete(config, sizes)
    if hasattr(config, "is_decoder"):
        config.is_decoder = True


def _complete(config: Any, sizes: dict[str, Any]) -> None:
    for name in sizes.keys() & _LEFT_UNSET:
        if vars(config).get(name, 0) is None:
            setattr(config, name, sizes[name])
    for name, token in list(vars(config).items()):
        if name.endswith("token_id") and isinstance(token, int) and token >= VOCABULARY:
            setattr(config, name, 0)


def instance(kind: Any, config: Any, **options: Any) -> Any:
    with torch.device("meta"):
        if kind.from_config(config, **options).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it is too large")
    return kind.from_config(config, **options).float()
