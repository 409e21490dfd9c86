"""Five well-known models whose shapes vary, for the tests of every runtime.

    subject = build("minilm", "tiny")
    program = subject.export()
    for sizes in subject.points():
        inputs = subject.inputs(**sizes)  # A tuple of tensors, in the program's order.
        expected = subject.expected(inputs)

Only the "pretrained" form needs a download. "seeded" has the same architecture with random
weights, and "tiny" is narrow and shallow too, with shorter ranges.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import wgtorch

FORMS = ("pretrained", "seeded", "tiny")


@dataclass(frozen=True)
class Subject:
    """`module` takes its inputs by position and returns one tensor.

    `sizes` gives each size's min, example, max and a prime. `axes` names each input's sizes.
    """

    module: nn.Module
    sizes: dict[str, tuple[int, int, int, int]]
    axes: tuple[dict[int, str], ...]
    draw: Callable[..., tuple[torch.Tensor, ...]]

    @property
    def example(self):
        return self.inputs()

    @property
    def dynamic_shapes(self):
        dims = {name: Dim(name, min=size[0], max=size[2]) for name, size in self.sizes.items()}
        return tuple({axis: dims[name] for axis, name in axes.items()} for axes in self.axes)

    def inputs(self, **sizes):
        """Seeded by the sizes. One that is left out is the example's."""
        sizes = self._point(1) | sizes
        return self.draw(torch.Generator().manual_seed(sum(sizes.values())), **sizes)

    def expected(self, inputs):
        with torch.no_grad():
            return self.module(*inputs).numpy()

    def export(self, **options):
        example, dynamic_shapes = self.example, self.dynamic_shapes
        return wgtorch.export(self.module, example, dynamic_shapes=dynamic_shapes, **options)

    def points(self, *, joint=False):
        """The largest, the smallest and primes. Unless `joint`, one size is largest at a time."""
        least, most, primes = self._point(0), self._point(2), self._point(3)
        largest = [most] if joint else [least | {name: most[name]} for name in most]
        return [*largest, least, primes]

    def _point(self, column):
        return {name: size[column] for name, size in self.sizes.items()}


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class Speech(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_values):
        return self.model(input_values).logits


class Upscaler(nn.Module):
    """Twice the size: a bicubic enlargement, plus detail from two resolutions."""

    def __init__(self, width):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, width, 5, padding=2), nn.PReLU(width))
        self.down = nn.Sequential(nn.Conv2d(width, width, 3, 2, 1), nn.GroupNorm(2, width))
        self.up = nn.ConvTranspose2d(width, width, 4, 2, 1)
        self.tail = nn.Sequential(nn.Conv2d(2 * width, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, image):
        fine = self.head(image)
        coarse = self.up(F.silu(self.down(fine)))[..., : image.shape[2], : image.shape[3]]
        detail = self.tail(torch.cat([fine, coarse], 1))
        return F.interpolate(image, scale_factor=2, mode="bicubic") + detail


def build(name, form="seeded"):
    assert form in FORMS
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        subject = MODELS[name](form)
    subject.module.eval()
    return subject


def _transformer(architecture, checkpoint, form, settings, tiny):
    import transformers

    kind = getattr(transformers, architecture)
    if form == "pretrained":
        model = kind.from_pretrained(checkpoint, dtype=torch.float32)
    else:
        model = kind(kind.config_class(**settings | (tiny if form == "tiny" else {})))
        for parameter in model.parameters():  # New ones are so small that attention is uniform.
            parameter += torch.randn_like(parameter) * (0.1 if form == "tiny" else 0.02)
    model.config.use_cache = False
    return model


def _text(model, sizes):
    def draw(generator, batch, length):
        """Every row but the first is padded on the right."""
        ids = torch.randint(model.config.vocab_size, (batch, length), generator=generator)
        lengths = torch.randint(1, length + 1, (batch, 1), generator=generator)
        lengths[0] = length
        return ids, (torch.arange(length) < lengths).long()

    return Subject(Text(model), sizes, ({0: "batch", 1: "length"},) * 2, draw)


def _images(module, sizes):
    def draw(generator, height, width):
        return (torch.randn(1, 3, height, width, generator=generator),)

    return Subject(module, sizes, ({2: "height", 3: "width"},), draw)


_TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
_TINY_TEXT = {"batch": (1, 2, 4, 3), "length": (1, 8, 70, 37)}


def _minilm(form):
    settings = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    checkpoint, tiny = "sentence-transformers/all-MiniLM-L6-v2", _TINY | {"intermediate_size": 48}
    model = _transformer("BertModel", checkpoint, form, settings, tiny)
    sizes = {"batch": (1, 2, 32, 3), "length": (1, 32, 512, 131)}
    return _text(model, _TINY_TEXT if form == "tiny" else sizes)


def _distilgpt2(form):
    """At its largest, the logits fill most of a browser's 128 MiB binding."""
    tiny = _TINY | {"bos_token_id": 1, "eos_token_id": 1}
    model = _transformer("GPT2LMHeadModel", "distilbert/distilgpt2", form, {"n_layer": 6}, tiny)
    sizes = {"batch": (1, 1, 2, 2), "length": (1, 32, 320, 37)}
    return _text(model, _TINY_TEXT if form == "tiny" else sizes)


def _wav2vec2(form):
    tiny = _TINY | {"intermediate_size": 48, "conv_dim": (8,) * 7, "num_conv_pos_embeddings": 16}
    model = _transformer("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", form, {}, tiny)
    samples = (400, 2000, 8000, 3001) if form == "tiny" else (400, 16_000, 160_000, 8009)

    def draw(generator, batch, samples):
        return (torch.randn(batch, samples, generator=generator),)

    sizes = {"batch": (1, 1, 2, 2), "samples": samples}
    return Subject(Speech(model), sizes, ({0: "batch", 1: "samples"},), draw)


def _resnet18(form):
    import timm

    tiny = {"layers": (1, 1, 1, 1), "channels": (64, 8, 8, 16)} if form == "tiny" else {}
    module = timm.create_model("resnet18.a1_in1k", pretrained=form == "pretrained", **tiny)
    if form != "pretrained":  # New batch norms hide the branches behind weights of zero.
        for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
            norm.weight.uniform_(0.3, 0.9)
            norm.bias.normal_(0.3, 0.3)
            norm.momentum = 1.0
        module(torch.randn(2, 3, 96, 96))
    example, most = (64, 96) if form == "tiny" else (224, 1024)
    return _images(module, {"height": (32, example, most, 67), "width": (32, example, most, 89)})


def _upscaler(form):
    """It has no pretrained weights."""
    width, example, most = (4, 12, 40) if form == "tiny" else (32, 64, 512)
    sizes = {"height": (1, example, most, 23), "width": (1, example, most, 37)}
    return _images(Upscaler(width), sizes)


MODELS = {
    "minilm": _minilm,
    "distilgpt2": _distilgpt2,
    "wav2vec2": _wav2vec2,
    "resnet18": _resnet18,
    "upscaler": _upscaler,
}
