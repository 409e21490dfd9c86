"""Non-maximum suppression with a result of fixed shape, for users to call in their own modules."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from wgtorch.errors import require
from wgtorch.ops.detection import check_suppression, suppressed_in_torch

_POST_PROCESSING = re.compile(r"torchvision.models.detection|(\b|_)nms\b|non_?max", re.IGNORECASE)
_POINTER = (
    "\nA detector's own post-processing keeps a number of boxes that depends on the image. Export "
    "its network, and choose the boxes with wgtorch.nms, which gives a fixed largest count: see "
    "examples/detect_with_ssdlite.py."
)


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_count: int,
    *,
    labels: Tensor | None = None,
    score_threshold: float | None = None,
) -> Tensor:
    """The indices of the boxes that torchvision's `nms` keeps, best first, and then -1s.

    It runs in eager torch, and on the GPU in an exported module. Of equal scores, the first wins.

    Args:
        boxes: `[..., N, 4]`, each as left, top, right and bottom. Leading axes count images.
        scores: `[..., N]`.
        iou_threshold: A box is dropped if it overlaps a better, kept one by more than this.
        max_count: The length of the result, which is `[..., max_count]`. At most 2048.
        labels: Integers, `[..., N]`. A box then suppresses only those of its own label.
        score_threshold: Only boxes that score more than this are kept.
    """
    given = (boxes, scores) if labels is None else (boxes, scores, labels)
    require(all(isinstance(each, Tensor) for each in given), "nms takes torch tensors")
    floats = [each.is_floating_point() for each in given]
    check_suppression([each.shape for each in given], floats, iou_threshold, max_count)
    kept: Tensor = _nms(boxes, scores, labels, iou_threshold, max_count, score_threshold)
    return kept


@torch.library.custom_op("wgtorch::nms", mutates_args=())
def _nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    overlap: float,
    count: int,
    least: float | None,
) -> Tensor:
    kept: Tensor = suppressed_in_torch(torch, boxes, scores, labels, overlap, count, least)
    return kept


@_nms.register_fake
def _(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    overlap: float,
    count: int,
    least: float | None,
) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], count), dtype=torch.int64)


def advice_for_detectors(code: Iterable[str]) -> str:
    """Point to `nms`, if this data-dependent code is a detector's choice of boxes."""
    return _POINTER if any(map(_POST_PROCESSING.search, code)) else ""
