"""The modules that become a diffusion model's programs. wgtorch/tasks/diffusion.py drives them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from wgtorch.errors import require
from wgtorch.exporter.custom_ops.seeded import randn
from wgtorch.exporter.sources.hugging_face.diffusion.schedules import (
    CLEAN,
    FIRST_SIGMA,
    NOISE,
    SCALE,
    TIMESTEP,
    WEIGHTS,
)

T5_TOKENS = 256
_FILTERS = {2: "bilinear", 3: "bicubic"}
"""By PIL's numbers."""
_ROUNDED = 0.0005
"""The safety checker rounds a score to three places before it asks whether it is positive."""


class TextEncoder(nn.Module):
    """Row 0 is the negative prompt, and row 1 the prompt. A row that is not `kept` is zeros."""

    def __init__(self, pipeline: Any, encoders: list[Any]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)
        self.pooled = hasattr(pipeline, "text_encoder_2")
        self.joint_width = 0
        if hasattr(pipeline, "transformer"):
            self.joint_width = pipeline.transformer.config.joint_attention_dim

    def forward(self, kept: Tensor, **ids: Tensor) -> dict[str, Tensor]:
        pairs = list(zip(self.encoders, ids.values(), strict=True))
        if not self.pooled:
            return {"embeddings": pairs[0][0](pairs[0][1])[0] * kept[:, None, None]}
        clips = [encoder(tokens, output_hidden_states=True) for encoder, tokens in pairs[:2]]
        embeddings = torch.cat([each.hidden_states[-2] for each in clips], -1)
        pooled = [each[0] for each in clips if each[0].ndim == 2]
        if self.joint_width:
            zeros = embeddings.new_zeros(2, T5_TOKENS, self.joint_width)
            t5 = pairs[2][0](pairs[2][1])[0] if pairs[2:] else zeros
            widened = functional.pad(embeddings, (0, t5.shape[-1] - embeddings.shape[-1]))
            embeddings, pooled = torch.cat([widened, t5], 1), [torch.cat(pooled, -1)]
        return {"embeddings": embeddings * kept[:, None, None], "pooled": pooled[0] * kept[:, None]}


class Start(nn.Module):
    """The loop's first tensors. `noise` is used in place of the seed's if it is `given`."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table[:, :CLEAN].clone())
        self.remembered = table.shape[1] - WEIGHTS - 2

    def forward(self, seed: Tensor, row: Tensor, noise: Tensor, given: Tensor) -> dict[str, Tensor]:
        facts = self.table.index_select(0, row)
        latents = torch.where(given != 0, noise, randn(seed, noise.shape)) * facts[:, FIRST_SIGMA]
        return {
            "latents": latents,
            "history": latents.new_zeros(self.remembered, *noise.shape[1:]),
            "sample": latents * facts[:, SCALE],
            "timestep": facts[:, TIMESTEP],
            "prediction": torch.zeros_like(latents),
        }


class _GuidanceEmbedding(nn.Module):
    def __init__(self, pipeline: Any, width: int) -> None:
        super().__init__()
        self.embed, self.width = type(pipeline).get_guidance_scale_embedding, width

    def forward(self, guidance: Tensor) -> Any:
        return self.embed(None, guidance - 1, embedding_dim=self.width)


class Denoiser(nn.Module):
    """Reads one `prompt`'s row. Guidance is a second run, which goes on from the `earlier` one.

    A network that was distilled from a guided one is told the guidance, and runs once.
    """

    def __init__(self, pipeline: Any, model: Any, sides: tuple[int, int]) -> None:
        super().__init__()
        self.model, self.is_transformer = model, hasattr(pipeline, "transformer")
        width = model.config.get("time_cond_proj_dim")
        self.guidance = _GuidanceEmbedding(pipeline, width) if width else None
        # SDXL is told the size of the original, the corner of its crop, and the size to make.
        self.framing = nn.Buffer(torch.tensor([[*sides, 0.0, 0.0, *sides]]))

    def forward(
        self,
        prompt: Tensor,
        guidance: Tensor,
        sample: Tensor,
        timestep: Tensor,
        earlier: Tensor,
        embeddings: Tensor,
        pooled: Tensor | None = None,
    ) -> dict[str, Tensor]:
        given: dict[str, Any] = {"encoder_hidden_states": embeddings.index_select(0, prompt)}
        if pooled is not None:
            pooled = pooled.index_select(0, prompt)
            added = {"added_cond_kwargs": {"text_embeds": pooled, "time_ids": self.framing}}
            given |= {"pooled_projections": pooled} if self.is_transformer else added
        if self.guidance is not None:
            given["timestep_cond"], guidance = self.guidance(guidance), torch.ones(1)
        (prediction,) = self.model(sample, timestep=timestep, return_dict=False, **given)
        return {"prediction": (1 - guidance) * earlier + guidance * prediction}


class Step(nn.Module):
    """One row of the scheduler's table. `colours` turn a latent and a 1 into a preview's pixel."""

    def __init__(self, table: Tensor, colours: Tensor) -> None:
        super().__init__()
        self.table, self.colours = nn.Buffer(table), nn.Buffer(colours)

    def forward(
        self, seed: Tensor, row: Tensor, latents: Tensor, history: Tensor, prediction: Tensor
    ) -> dict[str, Tensor]:
        facts, following = self.table.index_select(0, row)[0], self.table.index_select(0, row + 1)
        recent = torch.cat([latents, prediction, history])
        result = (facts[WEIGHTS:, None, None, None] * recent).sum(0, keepdim=True)
        result = result + facts[NOISE] * randn(seed, latents.shape)
        clean = facts[CLEAN] * facts[SCALE] * latents + facts[CLEAN + 1] * prediction
        return {
            "next_latents": result,
            "next_history": recent[:-2],
            "next_sample": result * following[:, SCALE],
            "next_timestep": following[:, TIMESTEP],
            "preview": clean[0].permute(1, 2, 0) @ self.colours[:-1] + self.colours[-1],
        }


class Decoder(nn.Module):
    """The picture is height x width x 3, from about 0 to 1."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self.vae, config = pipeline.vae, pipeline.vae.config
        spread, mean = 1.0, 0.0
        if hasattr(pipeline, "transformer"):
            mean = config.shift_factor
        elif hasattr(pipeline, "text_encoder_2") and all(
            config.get(name) for name in ("latents_mean", "latents_std")
        ):
            spread, mean = config.latents_std, config.latents_mean
        self.spread = nn.Buffer(torch.tensor(spread).view(-1, 1, 1) / config.scaling_factor)
        self.mean = nn.Buffer(torch.tensor(mean or 0.0).view(-1, 1, 1))

    def forward(self, latents: Tensor) -> dict[str, Tensor]:
        picture = self.vae.decode(latents * self.spread + self.mean).sample
        return {"picture": (picture[0] / 2 + 0.5).permute(1, 2, 0)}

    def colours(self, shape: tuple[int, ...]) -> Tensor:
        """The linear map that comes nearest to it, on latents of broad patches."""
        patches = torch.randn(*shape[:2], 8, 8, generator=torch.Generator().manual_seed(0))
        latents = functional.interpolate(patches, size=(min(shape[2], 32), min(shape[3], 32)))
        picture = self(latents)["picture"].permute(2, 0, 1).clamp(0, 1)
        pixels = functional.adaptive_avg_pool2d(picture, (latents.shape[2], latents.shape[3]))
        given = functional.pad(latents[0].flatten(1).T, (0, 1), value=1)
        colours: Tensor = torch.linalg.pinv(given) @ pixels.flatten(1).T
        return colours


class SafetyChecker(nn.Module):
    """The picture is withheld if its `excess` is positive."""

    def __init__(self, checker: Any, processor: Any, sides: tuple[int, int]) -> None:
        super().__init__()
        require(processor is not None, "its safety checker has no feature_extractor")
        self.checker, self.filter = checker, _FILTERS.get(int(processor.resample), "bicubic")
        size, crop = processor.size, processor.crop_size
        if shortest := size.get("shortest_edge"):
            self.resized = [int(shortest * side / min(sides)) for side in sides]
        else:
            self.resized = [size["height"], size["width"]]
        self.kept = [crop["height"], crop["width"]] if processor.do_center_crop else self.resized
        self.mean = nn.Buffer(torch.tensor(processor.image_mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(processor.image_std).view(-1, 1, 1))

    def prepared(self, picture: Tensor) -> Tensor:
        """As its processor would: bytes, resized across and then down."""
        pixels = (255 * picture).permute(2, 0, 1)[None].clamp(0, 255).round()
        for size in ((pixels.shape[2], self.resized[1]), self.resized):
            pixels = functional.interpolate(pixels, size, mode=self.filter, antialias=True)
            pixels = pixels.clamp(0, 255).round()
        for axis, length in zip((2, 3), self.kept, strict=True):
            pixels = pixels.narrow(axis, (pixels.shape[axis] - length) // 2, length)
        return (pixels / 255 - self.mean) / self.std

    def forward(self, picture: Tensor) -> dict[str, Tensor]:
        checker = self.checker
        seen = checker.visual_projection(checker.vision_model(self.prepared(picture))[1])

        def excess(concepts: Tensor, thresholds: Tensor) -> Tensor:
            cosines = (functional.normalize(seen) * functional.normalize(concepts)).sum(-1)
            return (cosines - thresholds).amax(0, keepdim=True) - _ROUNDED

        stricter = excess(checker.special_care_embeds, checker.special_care_embeds_weights) > 0
        plain = excess(checker.concept_embeds, checker.concept_embeds_weights)
        return {"excess": plain + 0.01 * stricter}
