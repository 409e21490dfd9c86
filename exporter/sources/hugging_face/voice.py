"""VITS and MMS: an encoder that gives each token a duration, and a decoder for that many frames."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.vits import modeling_vits as vits

from wgtorch.errors import require
from wgtorch.exporter.custom_ops.seeded import Drawing, randn
from wgtorch.exporter.fx.patches import patched
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.sources.hugging_face.checkpoints import stored
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel
from wgtorch.tasks.voice import Voice

_TOKENS = Axis("length", 1, 512)
_FRAMES = Axis("frames", 1, 2048)


def _at(x: Tensor, places: Tensor) -> Tensor:
    """Each row's elements at its places, with zeros for those outside it."""
    inside = places.clamp(min=0).clamp(max=x.shape[-1] - 1)
    return x.gather(-1, inside.expand(x.shape[0], -1, -1)) * (inside == places)


def _by_position(attention: Any, x: Tensor) -> Tensor:
    tokens = torch.arange(x.shape[1])
    return _at(x, tokens - tokens[:, None] + attention.window_size)


def _by_distance(attention: Any, x: Tensor) -> Tensor:
    distances = torch.arange(-attention.window_size, attention.window_size + 1)
    return _at(x, torch.arange(x.shape[1])[:, None] + distances)


def _spline(inputs: Tensor, *knots: Tensor, reverse: bool, tail_bound: float) -> Any:
    widths, heights, slopes = knots
    least = 1e-3
    level = torch.tensor(1 - least).expm1().log().expand(*slopes.shape[:-1], 1)  # A slope of 1.
    slopes, inside = torch.cat([level, slopes, level], -1), inputs.clamp(-tail_bound, tail_bound)
    bent, _ = vits._rational_quadratic_spline(
        inside, widths, heights, slopes, reverse, tail_bound, least, least, least
    )
    return torch.where(inside == inputs, bent, inputs), None


@contextlib.contextmanager
def _traceable() -> Iterator[None]:
    """The model's own spline selects by a mask, and its attention branches on the length."""
    with (
        patched(vits, "_unconstrained_rational_quadratic_spline", _spline),
        patched(vits, "torch_compilable_check", lambda *_: None),
        patched(vits.VitsAttention, "_get_relative_embeddings", lambda _, table, length: table),
        patched(vits.VitsAttention, "_relative_position_to_absolute_position", _by_position),
        patched(vits.VitsAttention, "_absolute_position_to_relative_position", _by_distance),
    ):
        yield


class _Network(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def voice(self, speaker: Tensor) -> Any:
        several = self.model.config.num_speakers > 1
        return self.model.embed_speaker(speaker)[..., None] if several else None


class _Encoder(_Network):
    def forward(
        self, input_ids: Tensor, seed: Tensor, speaker: Tensor, speed: Tensor
    ) -> dict[str, Tensor]:
        model, mask = self.model, torch.ones(*input_ids.shape, 1)
        options = {"reverse": True, "noise_scale": model.noise_scale_duration}
        options = options if model.config.use_stochastic_duration_prediction else {}
        with _traceable():
            text = model.text_encoder(input_ids, mask)
            with Drawing(lambda shape: randn(seed, shape)):
                given = text.last_hidden_state.mT, mask.mT, self.voice(speaker)
                logarithms = model.duration_predictor(*given, **options)
        durations = (logarithms[0, 0].exp() * (1 / speed)).ceil()
        return {
            "means": text.prior_means[0],
            "spreads": text.prior_log_variances[0].exp() * model.noise_scale,
            "ends": durations.cumsum(0).clamp(max=2**24).int(),
            "voice": speaker + 0,
            "frames": durations.sum(0, keepdim=True).clamp(min=1),
        }


class _Decoder(_Network):
    """`places` counts the frames from 0."""

    def forward(
        self,
        places: Tensor,
        seed: Tensor,
        means: Tensor,
        spreads: Tensor,
        ends: Tensor,
        voice: Tensor,
    ) -> dict[str, Tensor]:
        tokens = (ends <= places[:, None]).sum(1).clamp(max=ends.shape[0] - 1)
        mean, spread = (each.index_select(0, tokens).T[None] for each in (means, spreads))
        prior, speaker = mean + randn(seed, mean.shape) * spread, self.voice(voice)
        latents = self.model.flow(prior, torch.ones(1, 1, 1), speaker, reverse=True)
        return {"waveform": self.model.decoder(latents, speaker)[0, 0]}


def suits(module: Any) -> bool:
    return isinstance(module, vits.VitsModel)


def describe(module: Any, name: str) -> LoadedModel:
    tokenizer, config = stored(transformers.VitsTokenizer, name), module.config
    require(tokenizer is not None, "it has no tokenizer")
    require(not tokenizer.phonemize, "its tokenizer needs espeak to turn text into phonemes")
    metadata = Voice(
        vocabulary={key: at for key, at in tokenizer.encoder.items() if len(key) == 1},
        whole_tokens=dict(tokenizer.added_tokens_encoder),
        unknown=None if tokenizer.normalize else tokenizer.unk_token_id,
        spellings={"ț": "ţ"} if tokenizer.language == "ron" else {},
        blanks=tokenizer.add_blank,
        romanised=tokenizer.is_uroman,
        rate=config.sampling_rate,
        speakers=max(config.num_speakers, 1),
        speed=config.speaking_rate,
    ).as_metadata()
    # Durations are rounded up, so the least error would shift all the sound after it.
    metadata["keep_float32"] = ["text_encoder"]

    seed, encoder = torch.tensor([1, 2, 3]), _Encoder(module).eval()
    text = {"input_ids": torch.arange(23)[None] % config.vocab_size, "seed": seed}
    text |= {"speaker": torch.tensor([0]), "speed": torch.ones(1)}
    with torch.no_grad():
        encoded = encoder(**text)
    del encoded["frames"]
    reading = Declared({("input_ids", 1): _TOKENS})
    speaking = Declared({(port, 0): _TOKENS for port in ("means", "spreads", "ends")})
    speaking["places", 0] = _FRAMES
    given = {"places": torch.arange(37), "seed": seed.clone(), **encoded}
    decoder = LoadedModel(_Decoder(module).eval(), kwargs=given, default_axes=lambda *_: speaking)
    return LoadedModel(
        module,
        metadata=metadata,
        checkpoint=Checkpoint("transformers", name, "text", metadata, tokenizer),
        networks={
            "text_encoder": LoadedModel(encoder, kwargs=text, default_axes=lambda *_: reading),
            "decoder": decoder,
        },
        connections={f"decoder.{port}": f"text_encoder.{port}" for port in encoded},
    )
