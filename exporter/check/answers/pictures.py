"""Awkward pictures, and the answers that the model's own library gives for them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.check.answers.reference import TOLERANCE, Reference, Sample, difference
from wgtorch.exporter.sources.processors import CLOSE, EXACT, SIZES, gap, sharp_picture
from wgtorch.ops.core.sizes import varies
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.images import MODES, eight_bit, prepare
from wgtorch.tasks.inputs.lengths import example, lengths_of
from wgtorch.tasks.inputs.placement import wanted_sides
from wgtorch.tasks.scores import name_of

_OPTIONS = {"labels": {"top": 2**31}, "boxes": {"threshold": 0}}
_POST_PROCESSING = {
    "mask": "post_process_semantic_segmentation",
    "depth": "post_process_depth_estimation",
    "boxes": "post_process_object_detection",
}
_LOOSE = 0.05
"""For the answers of pixels that were rounded in another way."""
_TIED_PIXELS = 2e-3
"""The share of a mask in which rounding may choose another class."""


class PictureReference(Reference):
    """Each side gives its pixels, and then its answer if there is a task."""

    keys = ("task", "image")

    @functools.cached_property
    def settings(self) -> ImageSettings:
        return ImageSettings.from_metadata(self.session.program.metadata)

    @property
    def answer(self) -> str | None:
        return self.task.answer if self.task else None

    def samples(self) -> Iterable[Sample]:
        if "image" not in self.checkpoint.metadata or self.settings.refused:
            return []
        sizes = list(SIZES[:3])
        if self.answer == "picture":
            # Tiles see less than the whole picture, so these fill just one.
            height, width = example(self.session.input.shape)[2:]
            sizes = [(width - 3, height - 5), (width - 6, height - 1)]
        samples = (Sample(f"a picture of {w} x {h}", sharp_picture(w, h)) for w, h in sizes)
        return [each for each in samples if not self._has_chosen_sides(each.given.size)]

    def found(self, sample: Sample) -> Any:
        picture, port = self._picture(sample), self.session.input
        chosen = self._has_chosen_sides(picture.size)
        require(not chosen, "the program was given other sides than the library would use")
        found: dict[str, Any] = {}
        if self.answer != "picture":
            settings = self.task.preparation(self.settings) if self.task else self.settings
            found["pixels"] = prepare(picture, port.shape[1:], settings).pixels
        if self.task:
            options = _OPTIONS.get(self.task.answer, {})
            found["answer"] = self.task.run(self.session, picture, **options)
        return found

    def expected(self, sample: Sample) -> Any:
        picture = self._picture(sample)
        if self.checkpoint.library == "timm":
            pixels = self._processor(picture)
            output = self.module(pixels[None])[0] if self.task else torch.zeros(1)
            answer = self._labels(output) if self.answer == "labels" else output.numpy()
            return {"pixels": pixels.numpy(), "answer": answer}
        inputs = self._processor(picture, return_tensors="pt")
        answer = self._answer(self.module(**inputs), picture) if self.task else None
        return {"pixels": inputs["pixel_values"][0].numpy(), "answer": answer}

    def difference(self, found: Any, expected: Any) -> str | None:
        levels = 0.0
        if "pixels" in found:
            ours, theirs = found["pixels"], expected["pixels"]
            if ours.shape != theirs.shape:
                return f"its pixels have the shape {list(ours.shape)}, not {list(theirs.shape)}"
            if (levels := gap(ours, theirs, self.settings)) > CLOSE:
                return f"its pixels are up to {levels:.0f} levels of 255 away"
        if self.task is None:
            return None
        ours, theirs = found["answer"], expected["answer"]
        tolerance = TOLERANCE if levels <= EXACT else _LOOSE
        match self.answer:
            case "labels":
                pairs = sorted((each.label, each.score) for each in ours)
                return difference([*zip(*pairs, strict=True)], theirs, tolerance)
            case "boxes":
                return _other_boxes(ours, theirs, tolerance)
            case "mask" if ours.shape == theirs.shape:
                share = (ours != theirs).mean()
                same = share <= max(tolerance, _TIED_PIXELS)
                return None if same else f"{share:.1%} of its pixels have another class"
            case "picture":
                ours, tolerance = np.atleast_3d(np.asarray(ours)) / 255, 1 / 255
                tolerance /= max(theirs.max(), 1e-3)  # One level, however dark the picture is.
        return difference(ours, theirs, tolerance)

    @functools.cached_property
    def _processor(self) -> Any:
        if self.checkpoint.library == "timm":
            import timm

            return timm.data.create_transform(**timm.data.resolve_model_data_config(self.module))
        import transformers

        return transformers.AutoImageProcessor.from_pretrained(self.checkpoint.name)

    def _picture(self, sample: Sample) -> Image.Image:
        return eight_bit(sample.given, MODES.get(self.session.input.shape[1], "RGB"))

    def _has_chosen_sides(self, size: tuple[int, int]) -> bool:
        """Whether the user's `--input` or `--size` keeps this picture from the library's sides."""
        shape = self.session.input.shape
        if len(shape) != 4:
            return True
        height, width = lengths_of(shape)[2:]
        if self.answer == "picture":
            window = getattr(self.task, "window", 0)
            wanted = [(n // window + 1) * window if window else n for n in size]
        elif self.settings.longest:
            from wgtorch.exporter.sources.hugging_face.pictures import usual_sides

            usual = zip(shape[2:], usual_sides(self.module, self.settings), strict=True)
            if any(not varies(side) and side == own for side, own in usual):
                return False  # The model could not vary, and that is to be found wrong.
            wanted = wanted_sides(size, self.settings)[1]
        elif varies(*shape[2:]):
            return True
        else:
            wanted = self._library_sides(size)
        return wanted[0] not in width or wanted[1] not in height

    def _library_sides(self, size: tuple[int, int]) -> list[int]:
        made = self._processor(Image.new(MODES.get(self.session.input.shape[1], "RGB"), size))
        pixels = made["pixel_values"][0] if isinstance(made, Mapping) else made
        return [*pixels.shape[:0:-1]]

    def _answer(self, outputs: Any, picture: Image.Image) -> Any:
        """As the library's pipeline for the task does it."""
        processor, sizes = self._processor, [picture.size[::-1]]
        step = _POST_PROCESSING.get(self.answer or "")
        require(not step or hasattr(processor, step), f"its processor has no {step}")
        match self.answer:
            case "labels":
                return self._labels(outputs.logits[0])
            case "features":
                return outputs.pooler_output.numpy().ravel()
            case "mask":
                return processor.post_process_semantic_segmentation(outputs, sizes)[0].numpy()
            case "depth":
                (found,) = processor.post_process_depth_estimation(outputs, sizes)
                return found["predicted_depth"].numpy()
            case "boxes":
                (found,) = processor.post_process_object_detection(outputs, 0, sizes)
                names = [name_of(self.session.labels, n) for n in found["labels"].tolist()]
                return names, np.column_stack([found["scores"], found["boxes"]])
            case "picture":
                scale = self.module.config.upscale
                made = outputs.reconstruction[0].clamp(0, 1).permute(1, 2, 0).numpy()
                return made[: scale * picture.height, : scale * picture.width]
        raise WgtorchError(f"it has no {self.answer} task for pictures")

    def _labels(self, logits: torch.Tensor) -> list[Any]:
        """The names in alphabetical order, and their scores."""
        kind = getattr(getattr(self.module, "config", None), "problem_type", None)
        if kind != "regression":
            apart = kind == "multi_label_classification" or len(logits) == 1
            logits = logits.sigmoid() if apart else logits.softmax(0)
        pairs = sorted((name_of(self.session.labels, n), s) for n, s in enumerate(logits.tolist()))
        return [tuple(name for name, _ in pairs), np.array([score for _, score in pairs])]


class FramedReference(Reference):
    """For a Model whose first program takes every picture at one size."""

    keys = ("task", "image")

    @functools.cached_property
    def processor(self) -> Any:
        import transformers

        return transformers.AutoImageProcessor.from_pretrained(self.checkpoint.name)

    @functools.cached_property
    def tolerance(self) -> float:
        """It is looser where the processor rounds its pixels in a way of its own."""
        picture = sharp_picture(*SIZES[0])
        settings = ImageSettings.from_metadata(self.checkpoint.metadata)
        theirs = self.processor(picture, return_tensors="pt")["pixel_values"][0].numpy()
        exact = gap(prepare(picture, theirs.shape, settings).pixels, theirs, settings) <= EXACT
        return TOLERANCE if exact else _LOOSE


def _other_boxes(found: list[Any], expected: Any, tolerance: float) -> str | None:
    """Boxes whose scores tie come in any order, and at the end of the list any may be the last."""
    names, rows = expected
    if len(found) != len(rows):
        return f"{len(found)} boxes, not {len(rows)}"
    ours = np.array([[*vars(box).values()][1:] for box in found]).reshape(-1, 5)
    limits = tolerance * np.array([1, *[abs(rows[:, 1:]).max(initial=1)] * 4])
    last = rows[:, 0].min(initial=1)
    for name, row in zip(names, rows, strict=True):
        near = np.flatnonzero((abs(ours - row) <= limits).all(1))
        tied = row[0] - last <= tolerance * last
        if not any(found[at].label == name or tied for at in near):
            return f"no box is {name} with the score {row[0]:.3f} at {row[1:].round().tolist()}"
    return None
