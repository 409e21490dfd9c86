"""Operators on boxes: pooling the regions of an image, and non-maximum suppression."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Kernel, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import largest, minimum, varies
from wgtorch.ops.core.spatial import channels_first, channels_last
from wgtorch.ops.core.target import LOOP_BUDGET
from wgtorch.ops.core.value import Value
from wgtorch.ops.ordering import ranking

NMS = "wgtorch.nms.default"
MOST_KEPT = 2048
"""Their indices lie in workgroup memory."""
CHUNK = 128
"""Boxes that are judged together: one bit each of a vec4<u32>."""
SAMPLES = 50_000


def _aligned_by_torchvision(torch: Any, *arguments: Any) -> Any:
    importlib.import_module("torchvision")  # It registers the operator.
    x, boxes, *options = arguments
    if not ((boxes[:, 0] >= 0) & (boxes[:, 0] < len(x)) & boxes.isfinite().all(1)).all():
        raise IndexError("a box names no image of the batch, or is not finite")  # It would crash.
    return torch.ops.torchvision.roi_align(x, boxes.detach(), *options)


@operator(
    "torchvision.roi_align.default",
    "Tensor input, Tensor rois, float spatial_scale, int pooled_height, int pooled_width, "
    "int sampling_ratio, bool aligned",
    traits="resamples",
    terms=lambda x, *others: max(x.shape[2:]) ** 2 // 4,  # As for grid sampling.
    reference=_aligned_by_torchvision,
)
def roi_align(
    graph: Graph, x: Value, boxes: Value, scale: float, rows: int, columns: int, *options: Any
) -> Value:
    ratio, aligned = options
    fits = x.rank == 4 and boxes.rank == 2 and boxes.shape[1] == 5 and x.is_float and boxes.is_float
    require(fits, f"expected images and boxes of [K, 5], not {list(x.shape)}, {list(boxes.shape)}")
    require(rows > 0 and columns > 0, "the result must have rows and columns")
    require(max(ratio, 0) ** 2 <= SAMPLES, f"a bin may have at most {SAMPLES} samples")
    shape = (boxes.shape[0], rows, columns, x.shape[1])
    constants = {"IMAGES": x.shape[0], "HEIGHT": x.shape[2], "WIDTH": x.shape[3], "ROWS": rows}
    constants |= {"COLUMNS": columns, "RATIO": ratio, "ALIGNED": aligned, "SAMPLES": SAMPLES}
    kernel = each(
        "direct", "roi_align.wgsl", shape, SAMPLES, vector=True, SCALE=float(scale), **constants
    )
    fault = (
        f"a box names no image of the batch, is not finite, or needs over {SAMPLES} samples a bin"
    )
    inputs = {"x": channels_last(x, 2), "boxes": boxes}
    return channels_first(graph.launch("roi_align", [kernel], inputs, shape, fault=fault), 4)


def check_suppression(
    shapes: Sequence[Sequence[int]], floats: Sequence[bool], overlap: float, count: int
) -> None:
    """Of the boxes, the scores and any labels."""
    boxes, *others = map(list, shapes)
    if len(boxes) < 2 or boxes[-1] != 4 or any(shape != boxes[:-1] for shape in others):
        got = ", ".join(map(str, (boxes, *others)))
        require(False, f"nms takes boxes of [..., N, 4], and scores and labels of [..., N]: {got}")
    kinds = list(floats) in ([True, True], [True, True, False])
    require(kinds, "the boxes and scores of nms must be floats, and its labels integers")
    require(0 <= overlap <= 1, f"the IoU threshold must be from 0 to 1, not {overlap}")
    whole = type(count) is int and 0 < count <= MOST_KEPT
    require(whole, f"the largest count must be a fixed number from 1 to {MOST_KEPT}, not {count}")


def suppressed_in_torch(
    torch: Any,
    boxes: Any,
    scores: Any,
    labels: Any,
    overlap: float,
    count: int,
    least: float | None,
) -> Any:
    """In float32 whatever the dtype, as a choice near a threshold depends on the rounding."""
    kept = torch.full((*scores.shape[:-1], count), -1, device=scores.device)
    for image in np.ndindex(scores.shape[:-1]):
        own, score = boxes[image].float(), scores[image].float()
        areas = (own[:, 2:] - own[:, :2]).prod(1)
        left = score.argsort(descending=True, stable=True)
        left = left if least is None else left[score[left] > least]
        for place in range(count):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept[image][place] = best
            sides = own[left, 2:].minimum(own[best, 2:]) - own[left, :2].maximum(own[best, :2])
            shared = sides.clamp(min=0).prod(1)
            covered = (shared / (areas[best] + areas[left] - shared)).double() > overlap
            if labels is not None:
                covered &= labels[image][left] == labels[image][best]
            left = left[~covered]
    return kept


@operator(
    NMS,
    "Tensor boxes, Tensor scores, Tensor? labels, float iou_threshold, int max_count, "
    "float? score_threshold",
    traits="rounds",
    reference=suppressed_in_torch,
)
def suppress(
    graph: Graph,
    boxes: Value,
    scores: Value,
    labels: Value | None,
    overlap: float,
    count: int,
    least: float | None,
) -> Value:
    """A workgroup goes down each image's ranking, in as many launches as keep its loops short."""
    given = [each for each in (boxes, scores, labels) if each is not None]
    check_suppression([v.shape for v in given], [v.is_float for v in given], overlap, count)
    images, total = math.prod(scores.shape[:-1]), scores.shape[-1]
    kept = graph.full((images, count), -1, "int64")
    if not varies(total) and total == 0:
        return kept.reshape((*scores.shape[:-1], count))
    inputs = {"boxes": boxes.reshape((images, total, 4)), "scores": scores.reshape((images, total))}
    inputs["order"] = ranking(graph, scores.reshape((images, total, 1)), total, True)
    if labels is not None:
        inputs["labels"] = labels.reshape((images, total))
    # The float32 at or below the threshold, which a ratio exceeds just when it exceeds that.
    bound = np.float32(overlap)
    bound = np.nextafter(bound, np.float32(0)) if float(bound) > overlap else bound
    constants: dict[str, Any] = {"COUNT": count, "OVERLAP": float(bound), "least": least}
    trips = count + 2 * CHUNK + 8
    chunks = (LOOP_BUDGET - 100) // trips
    for start in range(0, largest(total), chunks * CHUNK):
        span = {"START": start, "END": minimum(start + chunks * CHUNK, total)}
        settings = {**constants, **span, "labelled": labels is not None}
        kernel = Kernel("chunks", "nms.wgsl", images, CHUNK, settings, chunks * trips)
        kept = graph.launch("nms", [kernel], inputs | {"earlier": kept}, kept.shape, "int64")
    return kept.reshape((*scores.shape[:-1], count))
