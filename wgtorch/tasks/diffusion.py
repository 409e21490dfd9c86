"""Stable Diffusion and its kin: noise becomes a picture, in steps that a text guides."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.errors import require
from wgtorch.ops.core.sizes import example
from wgtorch.program.generation import Tokenizing
from wgtorch.program.messages import brief
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.runtime.inputs import as_numbers
from wgtorch.tasks.seeds import chosen_seed, seed_of_draw
from wgtorch.tasks.session import Session, require_finite
from wgtorch.tasks.task import Count, Index, Shape, Task
from wgtorch.tasks.text import Tokenizer
from wgtorch.tasks.tiled_decoding import Pixels, decoders, in_tiles

CARRIED = ("latents", "history", "sample", "timestep")
"""The outputs of `start` that each `step` replaces."""
_NEGATIVE, _PROMPT = 0, 1


@dataclass(frozen=True, kw_only=True)
class Diffusion(Task):
    """`start` and `step` hold the scheduler, as a table with a row for each of its evaluations."""

    answer = "diffusion"
    output = "[height, width, 3]"

    tokenizer: str = ""
    more_tokenizers: tuple[str, ...] = ()
    pad_tokens: tuple[Index, ...] = ()
    """One for each tokenizer."""
    evaluations: tuple[Index, ...] = ()
    """The rows for 1 step, for 2, and so on. 0 is a number that the scheduler cannot take."""
    denoiser: Literal["unet", "transformer"] = "unet"
    steps: Count = 50
    guidance: float = 7.5
    distilled: bool = False
    """Whether the denoiser is told the guidance, and so reads no negative prompt."""
    zeros_for_no_negative: bool = False
    safety_checker: bool = False

    @property
    def programs(self) -> Mapping[str, str | None]:  # type: ignore[override]
        names = ["text_encoder", "start", self.denoiser, "step", "vae_decoder"]
        return dict.fromkeys(names + ["safety_checker"] * self.safety_checker)

    @property
    def reads(self) -> str:
        return "text"

    def check(self, program: Program | Model) -> None:
        programs = self.require_programs(program)
        counts = {len(self.pad_tokens), len(programs["text_encoder"].inputs) - 1}
        fits = self.tokenizer and counts == {1 + len(self.more_tokenizers)}
        require(fits, "the diffusion task needs a tokenizer and a pad token for each text encoder")
        carried = {f"next_{port}" for port in CARRIED} <= programs["step"].outputs.keys()
        require(carried and any(self.evaluations), "the diffusion task needs a scheduler's step")

    def forms(self, name: str, program: Program) -> Iterable[Program]:
        return decoders(program) if name == "vae_decoder" else [program]

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0

    def completed(self, given: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The shortest call. In one step, the decoder gets finished latents from the first."""
        fewest = int(np.flatnonzero(self.evaluations)[0]) + 1
        stated = {name: value for name, value in options.items() if value is not None}
        return {"steps": fewest, "seed": 1, **({} if self.distilled else {"guidance": 1}), **stated}

    def run(
        self,
        session: Session,
        given: Any,
        *,
        negative_prompt: str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        latents: Any = None,
        progress: Callable[[int, int], object] | None = None,
        preview: Callable[[Image.Image], object] | None = None,
    ) -> Image.Image:
        rows = self.rows_for(self.steps if steps is None else steps)
        guidance = self.guidance if guidance is None else guidance
        finite = isinstance(guidance, Real) and abs(guidance) < 1e4
        require(finite, f"guidance must be a number, such as 7.5, not {brief(guidance)}")
        seed = chosen_seed(seed)
        noise = _first_noise(latents, session.program.input_shapes["start.noise"])
        passes = [(_PROMPT, guidance if self.distilled else 1)]
        if guidance > 1 and not self.distilled:
            passes = [(_NEGATIVE, 1), (_PROMPT, guidance)]
        elif negative_prompt:
            cause = "this model takes none" if self.distilled else "guidance is 1 or less"
            warnings.warn(f"the negative prompt has no effect, since {cause}", stacklevel=2)

        kept = [negative_prompt is not None or not self.zeros_for_no_negative, True]
        ids = self._ids(session, ["" if negative_prompt is None else negative_prompt, given])
        session.submit("text_encoder", np.array(kept, np.float32), *ids)
        is_given = np.array([int(latents is not None)])
        session.submit("start", seed_of_draw(seed, 0), np.array(rows[:1]), noise, is_given)
        for done, row in enumerate(rows, 1):
            for prompt, weight in passes:
                session.submit(self.denoiser, np.array([prompt]), np.array([weight], np.float32))
                session.carry(f"{self.denoiser}.prediction", "start.prediction")
            made, *_, glimpse = session.submit("step", seed_of_draw(seed, done), np.array([row]))
            for port in CARRIED:
                session.carry(f"step.next_{port}", f"start.{port}")
            if preview or progress:  # Reading waits for the step, so the count is of finished ones.
                small = _picture(glimpse)
                if preview:
                    preview(small)
                if progress:
                    progress(done, len(rows))
        return self._decoded(session, made)

    def rows_for(self, steps: Any) -> range:
        most = int(np.flatnonzero(self.evaluations)[-1]) + 1
        whole = isinstance(steps, Integral) and 1 <= int(steps) <= most
        require(whole, f"steps must be a whole number from 1 to {most}, not {brief(steps)}")
        require(self.evaluations[steps - 1], f"this model's scheduler cannot take {steps} steps")
        return range(sum(self.evaluations[: steps - 1]), sum(self.evaluations[:steps]))

    def _ids(self, session: Session, texts: list[Any]) -> list[NDArray[Any]]:
        """For each tokenizer, a row for each text."""
        for text in texts:
            require(isinstance(text, str), f"this model reads text, not {type(text).__name__}")
        _, *shapes = session.programs["text_encoder"].program.input_shapes.values()
        arrays = [np.full(shape, pad) for shape, pad in zip(shapes, self.pad_tokens, strict=True)]
        cut: dict[int, int] = {}
        for tokenizer, array in zip(session.kept(_tokenizers, self), arrays, strict=True):
            limit = array.shape[1]
            for row, text in enumerate(texts):
                ids = tokenizer.encode(part := tokenizer.enough(text, limit))
                if len(ids) > limit:
                    ids, cut[row] = tokenizer.truncated((part,), limit, "right").ids, limit
                array[row, : len(ids)] = ids
        session.truncated += len(cut)
        for row, limit in cut.items():
            name = "prompt" if row == _PROMPT else "negative prompt"
            warnings.warn(f"the {name} was cut to the model's {limit} tokens", stacklevel=3)
        return arrays

    def _decoded(self, session: Session, latents: Any) -> Image.Image:
        pixels, checker = _pixels(session, latents), session.programs.get("safety_checker")
        verdict = checker.engine.submit(pixels) if checker else []
        picture, excess = _picture(pixels), [np.asarray(each) for each in verdict]
        require_finite(excess, scores=False)
        if not any(each > 0 for each in excess):
            return picture
        warnings.warn(
            "the model's safety checker withheld the picture, so it is black. Try another prompt "
            "or seed",
            stacklevel=3,
        )
        return Image.new("RGB", picture.size)

    def draw(self, given: Any, answer: Image.Image) -> Image.Image:
        return answer

    def as_json(self, answer: Image.Image) -> Any:
        return {"width": answer.width, "height": answer.height}

    def rows(self, answer: Image.Image) -> list[tuple[str, ...]]:
        return [(f"A picture of {answer.width} x {answer.height} pixels.",)]


def _pixels(session: Session, latents: Any) -> Any:
    form, engine = session.forms.get("vae_decoder"), session.programs["vae_decoder"].engine
    if form is None or not form.sizes:
        return engine.submit(latents)[0]

    def decode(tile: Any) -> Pixels:
        return np.array(engine.run(tile)[0], np.float32)

    side = max(size.max for size in form.sizes.values())
    scale = example(form.outputs["picture"].shape[0]) // example(form.inputs["latents"].shape[2])
    warnings.warn(
        "this device has no room for the whole picture, so it is decoded in tiles of "
        f"{side * scale} pixels, as with diffusers' enable_tiling",
        stacklevel=4,
    )
    return in_tiles(decode, np.asarray(latents), side, scale)


def _tokenizers(task: Diffusion) -> list[Tokenizer]:
    return [Tokenizer(Tokenizing(each)) for each in (task.tokenizer, *task.more_tokenizers)]


def _first_noise(latents: Any, shape: Shape) -> NDArray[np.float32]:
    if latents is None:
        return np.zeros(shape, np.float32)
    problem = f"latents must be an array of finite numbers, of shape {list(shape)}"
    require(tuple(getattr(latents, "shape", ())) in (shape, shape[1:]), problem)
    array = as_numbers(latents, "latents")
    require(array.dtype.kind in "fiu" and np.isfinite(array).all(), problem)
    return array.astype(np.float32).reshape(shape)


def _picture(result: Any) -> Image.Image:
    require_finite([pixels := np.asarray(result, np.float32)], scores=False)
    return Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))
