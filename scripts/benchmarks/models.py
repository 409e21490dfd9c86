"""What the benchmark runs: models with seeded weights, and some single operators."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import wgtorch
from scripts.benchmarks import large_models
from scripts.benchmarks.large_models import Subject


class Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


class Bert(nn.Module):
    """Embeddings and encoder with no mask: the part that the peer's graph capture accepts."""

    def __init__(self, **sizes: Any) -> None:
        super().__init__()
        import transformers

        model = transformers.BertModel(transformers.BertConfig(**sizes))
        self.embeddings, self.encoder = model.embeddings, model.encoder

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.encoder(self.embeddings(input_ids=tokens))[0]


class First(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> Any:
        return self.module(x)[0]


def _timm(name: str, batch: int) -> Subject:
    import timm

    module = timm.create_model(name)
    # Fresh batch norms hide branches behind zero weights, and let the signal die away.
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.weight.data.fill_(1.0 if norm.weight.any() else 0.2)
        norm.momentum = 1.0
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.any():  # As a mixer's head starts.
            layer.reset_parameters()
    module(torch.randn(2, 3, 224, 224))
    return module, (torch.randn(batch, 3, 224, 224),)


def _minilm() -> Subject:
    module = Bert(num_hidden_layers=6, hidden_size=384, intermediate_size=1536)
    return module, (torch.randint(30_000, (1, 128)),)


def _whisper_encoder(**sizes: Any) -> Subject:
    import transformers

    encoder = transformers.WhisperModel(transformers.WhisperConfig(**sizes)).encoder
    return First(encoder), (torch.randn(1, 80, 3000),)


def _upscaler() -> Subject:
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 3, padding=1)]
    for _ in range(8):
        layers += [nn.Conv2d(64, 64, 3, padding=1), nn.PReLU(64)]
    layers += [nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2)]
    return nn.Sequential(*layers), (torch.rand(1, 3, 360, 640),)


def _vocoder() -> Subject:
    layers: list[nn.Module] = [nn.Conv1d(80, 256, 7, padding=3)]
    for width in (128, 64, 32):
        layers += [nn.ConvTranspose1d(2 * width, width, 16, 8, 4), nn.LeakyReLU(0.1)]
        layers += [nn.Conv1d(width, width, 7, padding=9, dilation=3), nn.LeakyReLU(0.1)]
    layers += [nn.Conv1d(32, 1, 7, padding=3), nn.Tanh()]
    return nn.Sequential(*layers), (torch.randn(1, 80, 200),)


def _lstm() -> Subject:
    module = nn.LSTM(80, 256, 2, batch_first=True, bidirectional=True)
    return First(module), (torch.randn(1, 50, 80),)


def _wav2vec2() -> Subject:
    import transformers

    module = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config())
    return First(module), (torch.randn(1, 48_000),)


def _segmenter() -> Subject:
    import transformers

    module = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig())
    return First(module), (torch.randn(1, 3, 512, 512),)


def _image(module: nn.Module) -> Subject:
    return module, (torch.randn(1, 64, 56, 56),)


def _product(*shape: int) -> Subject:
    return Function(torch.matmul), (torch.randn(shape), torch.randn(shape) / shape[-1] ** 0.5)


BUILDERS: dict[str, Callable[[], Subject]] = {
    **{
        f"{name}{suffix}": partial(_timm, name, batch)
        for name in ("mobilenetv2_100", "resnet50", "vit_base_patch16_224")
        for suffix, batch in (("", 1), (" batch 10", 10))
    },
    **{
        name: partial(_timm, name, 1)
        for name in (
            *("convnext_tiny", "swin_tiny_patch4_window7_224", "efficientnet_b0", "mobilevit_s"),
            *("densenet121", "mixer_s16_224", "resnet18", "convnext_atto", "vit_tiny_patch16_224"),
        )
    },
    "whisper-encoder": _whisper_encoder,
    "upscaler": _upscaler,
    "vocoder": _vocoder,
    "lstm": _lstm,
    "wav2vec2": _wav2vec2,
    "segformer-b0": _segmenter,
    "MiniLM-L6": _minilm,
    "vit_large_patch16_224 batch 4": partial(_timm, "vit_large_patch16_224", 4),
    # RoBERTa differs from BERT in its vocabulary, and in where its positions start.
    "roberta-base 32x256": lambda: (Bert(vocab_size=50_265), (torch.randint(50_000, (32, 256)),)),
    "whisper-base-encoder": partial(
        _whisper_encoder,
        d_model=512,
        encoder_layers=6,
        encoder_ffn_dim=2048,
        encoder_attention_heads=8,
        decoder_attention_heads=8,
    ),
    "sd15-unet": large_models.unet,
    "sd15-vae-decoder": large_models.vae_decoder,
    "real-esrgan": large_models.real_esrgan,
    **{f"mm {n}": partial(_product, n, n) for n in (256, 512, 1024, 2048, 4096)},
    "bmm 12x256": partial(_product, 12, 256, 256),
    "conv 3x3": lambda: _image(nn.Conv2d(64, 64, 3, padding=1)),
    "conv 1x1": lambda: _image(nn.Conv2d(64, 256, 1)),
    "conv depthwise": lambda: _image(nn.Conv2d(64, 64, 3, padding=1, groups=64)),
    "max pool": lambda: _image(nn.MaxPool2d(3, 2, 1)),
    "softmax 1024": lambda: (nn.Softmax(-1), (torch.randn(1024, 1024),)),
    "transpose 2048": lambda: (Function(lambda x: x.t().contiguous()), (torch.randn(2048, 2048),)),
}


def build(name: str, samples: Path) -> Subject:
    torch.manual_seed(0)
    with torch.no_grad():
        if name in BUILDERS:
            module, inputs = BUILDERS[name]()
        else:
            module = _reference(samples)["ProgramModule"](name)
            inputs = (module.example,)
    # Both precisions see the same inputs, so that the errors are the runtimes' own.
    return module.eval(), tuple(x.half().float() if x.is_floating_point() else x for x in inputs)


def prepare(name: str, precision: str, folder: Path, samples: Path, peer: bool) -> None:
    """Write the inputs, eager's fp32 answer, a program and, for the peer, an ONNX file."""
    folder.mkdir(parents=True, exist_ok=True)
    module, inputs = build(name, samples)
    with torch.no_grad():
        expected = module(*inputs).numpy()
    if name in BUILDERS:
        wgtorch.export(module, inputs, precision=precision).save(folder / "program")
    else:  # A foreign program runs as its own exporter wrote it.
        _reference(samples)["write"](name, folder / "program")
        (
            folder / "program" / ("program.json" if precision == "fp16" else "program-fp16.json")
        ).unlink()
    if precision == "fp16":
        module, inputs = halved(module, inputs)
    np.savez(folder / "inputs.npz", *(x.numpy() for x in inputs))
    np.save(folder / "expected.npy", expected)
    if peer:
        torch.onnx.export(module, inputs, folder / "model.onnx", dynamo=True, verbose=False)


def halved(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Subject:
    return module.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)


def _reference(samples: Path) -> dict[str, Any]:
    return runpy.run_path(str(samples / "programs" / "reference.py"))
