"""The models of the sweep, at full size and in small versions that need no download.

`MODELS[name].build()` gives a module with two sets of keyword inputs.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
import torchvision.models as vision
import transformers
from torch import nn

Inputs = dict[str, torch.Tensor]

TEXTS = (
    "A shader reads its inputs from storage buffers and writes one result. Thousands of copies "
    "run at once, and each finds its own share of the work from its position in the grid. ",
    "The ferry left at dawn, long before the bakers had opened their shutters, and by noon the "
    "island was only a grey line behind the gulls. Nobody on deck spoke of going back. ",
)


@dataclass(frozen=True)
class Subject:
    """`inputs` are for export and calibration. `unseen` are others of the same shapes."""

    module: nn.Module
    inputs: Inputs
    unseen: Inputs


@dataclass(frozen=True)
class Entry:
    """`checkpoint` names the full-size model's pretrained weights. Without one they are random."""

    make: Callable[[str | None, bool], Subject]
    checkpoint: str | None = None

    def build(self, *, small: bool = False) -> Subject:
        checkpoint = None if small else self.checkpoint
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            subject = self.make(checkpoint, small)
            if checkpoint is None:
                _awaken(subject)
        subject.module.eval()
        return subject


def _awaken(subject: Subject) -> None:
    """Make every layer of a new model count. Initialisation hides some behind zeros and ones."""
    for module in subject.module.modules():
        # Standardised activations, cut at zero layer after layer, would magnify all rounding.
        centre, spread = (0.3, 0.3) if isinstance(module, nn.BatchNorm2d) else (0, 0.05)
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad:
                continue
            if "bias" in name or "token" in name:
                parameter.normal_(centre, spread)
            elif parameter.squeeze().dim() > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.uniform_(0.3, 0.9)
    # Statistics from real activations keep the signal alive through any depth.
    subject.module.eval()
    norms = [module for module in subject.module.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        pairs = zip(subject.inputs.items(), subject.unseen.values(), strict=True)
        subject.module(**{name: torch.cat([first, second]) for (name, first), second in pairs})


def _with_photographs(module: nn.Module, side: int, name: str = "x") -> Subject:
    def prepared(pixels: Any) -> Inputs:
        image = torch.from_numpy(np.array(pixels)).permute(2, 0, 1)[None] / 255
        image = F.interpolate(image, (side, side), mode="bilinear", antialias=True)
        return {name: ((image - 0.45) / 0.225).contiguous()}

    data: Any = skimage.data
    return Subject(module, prepared(data.chelsea()), prepared(data.astronaut()))


def _with_text(module: Any, checkpoint: str | None, length: int) -> Subject:
    def tokens(text: str) -> torch.Tensor:
        if checkpoint is None:
            return torch.randint(3, module.config.vocab_size, (1, length))
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint)
        return torch.tensor([tokenizer(text * 8, truncation=True, max_length=length).input_ids])

    everything = torch.ones(1, length, dtype=torch.int64)
    padded = (torch.arange(length) < length * 3 // 4).long()[None]
    inputs = {"input_ids": tokens(TEXTS[0]), "attention_mask": everything}
    return Subject(module, inputs, {"input_ids": tokens(TEXTS[1]), "attention_mask": padded})


def _transformer(architecture: str, checkpoint: str | None, **small: Any) -> Any:
    kind = getattr(transformers, architecture)
    if checkpoint is None:
        module = kind(kind.config_class(**small))
    else:
        module = kind.from_pretrained(checkpoint, dtype=torch.float32)
    for part in module.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False
    return module


_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SEQ2SEQ = {
    "d_model": 32,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
}
_SPECIAL_TOKENS = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def _resnet18(checkpoint: str | None, small: bool) -> Subject:
    import timm

    sizes: dict[str, Any] = {"layers": (1, 1, 1, 1), "channels": (64, 8, 8, 16)} if small else {}
    module = timm.create_model("resnet18.a1_in1k", pretrained=checkpoint is not None, **sizes)
    return _with_photographs(module, 64 if small else 224)


def _vit_tiny(_: str | None, small: bool) -> Subject:
    import timm

    sizes: dict[str, Any] = {"depth": 1, "img_size": 48, "embed_dim": 24} if small else {}
    module = timm.create_model("vit_tiny_patch16_224", **sizes)
    return _with_photographs(module, 48 if small else 224)


def _torchvision(name: str, keep: int, _: str | None, small: bool) -> Subject:
    """A small version is the first `keep` stages, pooled: every kind of block, at less depth."""
    module = vision.get_model(name)
    if small:
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return _with_photographs(nn.Sequential(*module.features[:keep], *head), 40, "input")
    return _with_photographs(module, 224)


def _convnext(_: str | None, small: bool) -> Subject:
    stages = [vision.convnext.CNBlockConfig(8, 16, 1), vision.convnext.CNBlockConfig(16, None, 1)]
    module = vision.ConvNeXt(stages, num_classes=10) if small else vision.convnext_tiny()
    return _with_photographs(module, 32 if small else 224)


def _swin(_: str | None, small: bool) -> Subject:
    sizes = [4, 4], 8, [2, 1], [2, 2], [3, 3]
    module = vision.SwinTransformer(*sizes, num_classes=10) if small else vision.swin_t()
    return _with_photographs(module, 32 if small else 224)


def _lraspp(_: str | None, small: bool) -> Subject:
    if not small:
        return _with_photographs(
            vision.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), 256, "input"
        )
    features = vision.mobilenet_v3_small().features[:3]
    backbone = vision._utils.IntermediateLayerGetter(features, {"1": "low", "2": "high"})
    return _with_photographs(vision.segmentation.LRASPP(backbone, 16, 24, 3, 8), 40, "input")


class UNet(nn.Module):
    """Group norm and SiLU, as in diffusion models."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        steps = list(zip([3, *widths], widths, strict=False))
        self.down = nn.ModuleList(self._block(*step) for step in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in steps[:0:-1])
        self.merge = nn.ModuleList(self._block(2 * a, a) for a, _ in steps[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs: int, width: int) -> nn.Module:
        layers = (
            (nn.Conv2d(n, width, 3, 1, 1), nn.GroupNorm(4, width), nn.SiLU())
            for n in (inputs, width)
        )
        return nn.Sequential(*(layer for group in layers for layer in group))

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


def _unet(_: str | None, small: bool) -> Subject:
    return _with_photographs(UNet([8, 12] if small else [16, 32, 64]), 16 if small else 64)


def _yolo26n(_: str | None, small: bool) -> Subject:
    """Ultralytics' own module, which is AGPL and so not a dependency: pip install ultralytics."""
    os.environ.setdefault("YOLO_OFFLINE", "true")
    os.environ.setdefault("YOLO_AUTOINSTALL", "false")
    from ultralytics.nn.tasks import DetectionModel  # type: ignore[import-not-found]

    module = DetectionModel("yolo26n.yaml", verbose=False)
    return _with_photographs(module, 128 if small else 640)


def _dinov2(checkpoint: str | None, small: bool) -> Subject:
    module = _transformer("Dinov2Model", checkpoint, **_ENCODER, image_size=70)
    return _with_photographs(module, 42 if small else 224, "pixel_values")


def _detr(checkpoint: str | None, small: bool) -> Subject:
    sizes: dict[str, Any] = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    backbone = transformers.ResNetConfig(**sizes, out_features=["stage1"])
    module = _transformer(
        "DetrForObjectDetection", checkpoint, **_SEQ2SEQ, backbone_config=backbone, num_queries=5
    )
    return _with_photographs(module, 24 if small else 416, "pixel_values")


def _text(
    architecture: str, length: int, sizes: Any, checkpoint: str | None, small: bool
) -> Subject:
    module = _transformer(architecture, checkpoint, **sizes, **_SPECIAL_TOKENS)
    return _with_text(module, checkpoint, 8 if small else length)


def _whisper(part: str, checkpoint: str | None, small: bool) -> Subject:
    sizes = {**_SEQ2SEQ, **_SPECIAL_TOKENS, "max_source_positions": 10, "decoder_start_token_id": 1}
    whisper = _transformer("WhisperModel", checkpoint, **sizes).eval()
    frames = 2 * whisper.config.max_source_positions
    extractor: Any = transformers.WhisperFeatureExtractor
    samples = []
    for pitch in (140, 220):  # A gliding, pulsing tone with overtones, in place of a voice.
        time = np.arange(30 * 16_000) / 16_000
        phase = 2 * np.pi * pitch * (time + 0.02 * np.sin(5 * time))
        wave = sum(np.sin(n * phase) / n for n in range(1, 12)) * np.sin(pitch / 20 * time) ** 2
        features = extractor()(0.1 * wave, sampling_rate=16_000, return_tensors="pt").input_features
        samples.append({"input_features": features[..., :frames].contiguous()})
    if part == "encoder":
        return Subject(whisper.encoder, *samples)
    text = _with_text(whisper.decoder, checkpoint, 8 if small else 32)
    for inputs, sample in zip((text.inputs, text.unseen), samples, strict=True):
        inputs["encoder_hidden_states"] = whisper.encoder(**sample).last_hidden_state
    return text


_BERT = {**_ENCODER, "intermediate_size": 48}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}

MODELS = {
    "resnet18": Entry(_resnet18, "timm/resnet18.a1_in1k"),
    "mobilenet_v2": Entry(partial(_torchvision, "mobilenet_v2", 4)),
    "mobilenet_v3_small": Entry(partial(_torchvision, "mobilenet_v3_small", 5)),
    "efficientnet_b0": Entry(partial(_torchvision, "efficientnet_b0", 3)),
    "convnext_tiny": Entry(_convnext),
    "lraspp": Entry(_lraspp),
    "unet": Entry(_unet),
    "yolo26n": Entry(_yolo26n),
    "vit_tiny": Entry(_vit_tiny),
    "swin_t": Entry(_swin),
    "dinov2": Entry(_dinov2, "facebook/dinov2-small"),
    "detr": Entry(_detr, "facebook/detr-resnet-50"),
    "minilm": Entry(
        partial(_text, "BertModel", 128, _BERT), "sentence-transformers/all-MiniLM-L6-v2"
    ),
    "distilgpt2": Entry(partial(_text, "GPT2LMHeadModel", 32, _ENCODER), "distilbert/distilgpt2"),
    "t5_encoder": Entry(partial(_text, "T5EncoderModel", 64, _T5), "google-t5/t5-small"),
    "smollm2": Entry(
        partial(_text, "LlamaForCausalLM", 32, {**_BERT, "num_key_value_heads": 1}),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    "whisper_encoder": Entry(partial(_whisper, "encoder"), "openai/whisper-tiny"),
    "whisper_decoder": Entry(partial(_whisper, "decoder"), "openai/whisper-tiny"),
}
