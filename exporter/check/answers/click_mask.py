"""The masks that transformers gives for some points and a box."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from wgtorch.exporter.check.answers.pictures import FramedReference
from wgtorch.exporter.check.answers.reference import Sample
from wgtorch.exporter.sources.processors import SIZES, sharp_picture
from wgtorch.tasks.click_mask import ClickMask
from wgtorch.tasks.inputs.images import eight_bit


class ClickMaskReference(FramedReference):
    task: ClickMask
    _encoded: tuple[Any, Any] = None, None
    """A picture and its embeddings, since an encoder is slow in torch."""

    def samples(self) -> Iterator[Sample]:
        picture, box = sharp_picture(*SIZES[0]), (40, 30.5, 290, 200)
        clicks = {"points": [(250, 70), (101.5, 190)], "negative_points": [(20, 230)]}
        yield Sample("a point", picture, {"points": [(250, 70)]})
        yield Sample("a box", picture, {"box": box})
        yield Sample("points in a box", picture, {**clicks, "box": box})

    def expected(self, sample: Sample) -> Any:
        """The logits of the best mask."""
        import transformers

        inside, outside = (sample.options.get(name, ()) for name in ("points", "negative_points"))
        prompt: dict[str, Any] = {}
        if inside or outside:
            prompt["input_points"] = [[[list(each) for each in (*inside, *outside)]]]
            prompt["input_labels"] = [[[1] * len(inside) + [0] * len(outside)]]
        if "box" in sample.options:
            prompt["input_boxes"] = [[list(sample.options["box"])]]
        # A tracker's own processor would also need the files for videos.
        kind = getattr(transformers, type(self.module).__name__.replace("Model", "Processor"), None)
        processor = (kind or transformers.Sam2Processor)(self.processor)
        inputs = processor(images=eight_bit(sample.given, "RGB"), return_tensors="pt", **prompt)
        if self._encoded[0] is not sample.given:
            self._encoded = sample.given, self.module.get_image_embeddings(inputs["pixel_values"])
        outputs = self.module(image_embeddings=self._encoded[1], **{k: inputs[k] for k in prompt})
        names = ["original_sizes", *["reshaped_input_sizes"] * self.task.through_frame]
        sizes = (inputs[name] for name in names)
        (masks,) = processor.post_process_masks(outputs.pred_masks, *sizes, binarize=False)
        return masks[0, outputs.iou_scores.argmax()].numpy()

    def difference(self, found: Any, expected: Any) -> str | None:
        if found.shape != expected.shape:
            return f"the shape {list(found.shape)}, not {list(expected.shape)}"
        clear = abs(expected) > self.tolerance * abs(expected).max()
        share = np.mean((found != (expected > 0)) & clear)
        return f"{share:.2%} of its pixels differ" if share else None
