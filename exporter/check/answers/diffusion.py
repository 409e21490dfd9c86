"""The picture that diffusers makes of a text, from the same noise."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.exporter.custom_ops.seeded import Drawing
from wgtorch.ops.seeded import normal
from wgtorch.tasks.diffusion import Diffusion
from wgtorch.tasks.seeds import seed_of_draw


def with_our_noise(pipeline: Any, prompt: str, *, seed: int, **options: Any) -> Any:
    """A diffusers pipeline's picture, where it draws what our task would."""
    draw = [0]

    def count(*_: Any) -> None:
        draw[0] += 1

    # A step's draw comes after its last run of the denoiser, which has both prompts in a batch.
    denoiser = pipeline.transformer if hasattr(pipeline, "transformer") else pipeline.unet
    drawing = Drawing(lambda shape: torch.from_numpy(normal(seed_of_draw(seed, draw[0]), shape)))
    with denoiser.register_forward_hook(count), drawing:
        return pipeline(prompt, **options).images[0]


class DiffusionReference(Reference):
    """Its samples take few steps, since each is slow in torch."""

    task: Diffusion

    def samples(self) -> Iterator[Sample]:
        counts = [steps for steps, rows in enumerate(self.task.evaluations, 1) if rows]
        negative = {} if self.task.distilled else {"negative_prompt": "Blurry, DULL!"}
        first = {"steps": counts[:2][-1], "guidance": 3.0, "seed": 1}
        yield Sample("a prompt", "A red fox,  in Zoë's garden!", first)
        second = {"steps": counts[0], "guidance": 3.0, "seed": 2**40, **negative}
        yield Sample("a prompt that is too long", "Two owls. " * 100, second)

    def expected(self, sample: Sample) -> Any:
        options = {"guidance": self.task.guidance, **sample.options}
        names = {"steps": "num_inference_steps", "guidance": "guidance_scale"}
        theirs = {names.get(name, name): value for name, value in options.items()}
        return with_our_noise(self.module, sample.given, **theirs)

    def difference(self, found: Any, expected: Any) -> str | None:
        if found.size != expected.size:
            return f"the size {found.size}, not {expected.size}"
        gap = np.abs(np.asarray(found, int) - np.asarray(expected, int)).max()
        return f"a pixel is off by {gap} levels of 255" if gap > 1 else None
