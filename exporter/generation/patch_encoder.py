"""Qwen-VL's vision tower, for a picture of any shape.

transformers works out positions and windows in Python, from the numbers in `grid_thw`, unless they
are handed to it. Here they are calls on `grid`, so the program has them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from wgtorch.errors import require
from wgtorch.exporter.fx.patches import transformers_implementation
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.program.steps import FEATURES, SQUARES, WINDOWS
from wgtorch.program.vision import Patching, Vision

_NAME = "wgtorch_flash"
"""With "flash" in its name, an attention function is given the windows, and not called for each."""


class _Windows(NamedTuple):
    """For each window its `members`, of which those `inside` the picture count. A square has the
    place among all windows' members that `seats` gives.
    """

    members: Tensor
    inside: Tensor
    seats: Tensor


class PatchEncoder(torch.nn.Module):
    """Deep-stack features, which early layers add, follow each token's own in its row."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._config = model, model.config.vision_config

    def forward(
        self, squares: Tensor, grid: Tensor, windows: Tensor | None = None
    ) -> dict[str, Tensor]:
        visual, merge = self.model.model.visual, self._config.spatial_merge_size
        # Made-up inputs must run too, so nothing here trusts the grid to fit the squares.
        grid, number = grid.clamp(min=1), torch.arange(squares.shape[0], device=squares.device)
        corners = torch.stack([number // grid[1], number % grid[1]], 1)
        within = torch.cartesian_prod(*[torch.arange(merge, device=squares.device)] * 2)
        positions = (corners[:, None] * merge + within).flatten(0, 1)
        given = {"position_ids": positions, "cu_seqlens": (), "max_seqlen": 0}
        if hasattr(visual, "num_grid_per_side"):
            given |= _bilinear(positions, grid * merge, visual.num_grid_per_side)
        if windows is not None:
            # The squares stay in their order, and attention gathers each window's.
            layout = _windows(corners, grid, windows.shape[0], _window(self._config))
            given |= {"window_index": number, "cu_window_seqlens": layout, "max_window_seqlen": 0}
        with transformers_implementation(visual, "attn", _NAME):
            made = visual(self._patches(squares).to(visual.dtype), None, return_dict=True, **given)
        features = [made.pooler_output, *made.get("deepstack_features", ())]
        return {FEATURES: torch.cat(features, 1).float()}

    def library_inputs(self, tiles: Sequence[Sequence[Tensor]], marks: Tensor) -> dict[str, Tensor]:
        """As the processor gives these pictures. `marks` says which tokens are theirs."""
        grids = torch.stack([tile[1] for tile in tiles]) * self._config.spatial_merge_size
        return {
            "pixel_values": torch.cat([self._patches(tile[0]) for tile in tiles]),
            "image_grid_thw": torch.nn.functional.pad(grids, (1, 0), value=1),
            "mm_token_type_ids": marks,
        }

    def _patches(self, squares: Tensor) -> Tensor:
        """A still picture is the same in each frame of a patch."""
        merge, side = self._config.spatial_merge_size, self._config.patch_size
        cut = squares.reshape(-1, 3, 1, merge, side, merge, side).permute(0, 3, 5, 1, 2, 4, 6)
        frames = cut.expand(-1, -1, -1, -1, self._config.temporal_patch_size, -1, -1)
        return frames.flatten(3).flatten(0, 2)


def has_patches(model: Any) -> bool:
    """Qwen2-VL and its successors. Export checks each against its own `generate`."""
    inner = getattr(model, "model", None)
    qwen = model.config.model_type.startswith("qwen")
    return qwen and hasattr(inner, "visual") and hasattr(inner, "get_rope_index")


def shrinking_to(processor: Any, pixels: int) -> Any:
    """A copy, as `from_pretrained(..., max_pixels=pixels)` would give it."""
    processor = copy.copy(processor)
    images = processor.image_processor = copy.deepcopy(processor.image_processor)
    least = images.size["shortest_edge"]
    sound = isinstance(pixels, Integral) and pixels >= least
    require(sound, f"max_pixels must be at least the processor's least, {least:,}, not {pixels!r}")
    images.size["longest_edge"] = int(pixels)
    return processor


def patching_of(model: Any, images: Any, room: int) -> tuple[Patching, int]:
    """With the most tokens that a picture may have: all that the processor makes, up to `room`."""
    side, size = images.patch_size * images.merge_size, images.size
    window = _window(model.config.vision_config)
    most = math.ceil(max(size["shortest_edge"], size["longest_edge"]) / side**2)
    most += math.ceil(math.sqrt(Patching.THINNEST * most)) + math.isqrt(most)  # Sides round up.
    return Patching(side, size["shortest_edge"], size["longest_edge"], window), min(most, room)


def patch_axes(vision: Vision) -> Declared:
    assert vision.patching is not None
    axes = Declared({(SQUARES, 0): Axis(SQUARES, 1, vision.count)})
    if vision.patching.window:
        longest = 2 * Patching.THINNEST  # Rounding down can nearly halve the short side.
        shorter = range(1, math.isqrt(vision.count) + 1)
        grids = ((n, min(vision.count // n, longest * n)) for n in shorter)
        axes[WINDOWS, 0] = Axis(WINDOWS, 1, max(map(vision.patching.windows, grids)) + 1)
    return axes


def _window(config: Any) -> int:
    return int(getattr(config, "window_size", 0) // config.spatial_merge_size // config.patch_size)


def _bilinear(positions: Tensor, sides: Tensor, side: int) -> dict[str, Tensor]:
    """Four entries of a learnt table of `side` x `side` for each patch, with aligned corners."""
    steps, reach = (sides - 1).clamp(min=1), positions * (side - 1)
    taps = (reach // steps)[..., None] + torch.arange(2, device=positions.device)
    share = (reach % steps) / steps
    taps, weights = taps.clamp(max=side - 1), torch.stack([1 - share, share], 2)
    return {
        "interp_indices": (taps[:, 0, :, None] * side + taps[:, 1, None]).flatten(1),
        "interp_weights": (weights[:, 0, :, None] * weights[:, 1, None]).flatten(1),
    }


def _windows(corners: Tensor, grid: Tensor, count: int, side: int) -> _Windows:
    across, number = (grid[1] + side - 1) // side, torch.arange(count, device=grid.device)[:, None]
    seat = torch.arange(side * side, device=grid.device)
    row, column = number // across * side + seat // side, number % across * side + seat % side
    members = (row * grid[1] + column).clamp(max=corners.shape[0] - 1)
    inside = (row < grid[0]) & (column < grid[1]) | (seat == 0)
    (down, right), (top, left) = (corners // side).unbind(1), (corners % side).unbind(1)
    seats = ((down * across + right) * side + top) * side + left
    return _Windows(members, inside, seats.clamp(max=count * side * side - 1))


def _attend(
    module: Any, *operands: Any, scaling: float, cu_seq_lens_q: Any, **others: Any
) -> tuple[Tensor, None]:
    """Operands are [1, heads, patches, features], and the result has the patches first."""
    if not cu_seq_lens_q:
        query, key, value = operands
        return scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None
    members, inside, seats = cu_seq_lens_q
    unit = module.config.spatial_merge_size**2
    query, key, value = (
        each[0].transpose(0, 1).unflatten(0, (-1, unit))[members].flatten(1, 2).transpose(1, 2)
        for each in operands
    )
    mask = inside.repeat_interleave(unit, 1)[:, None, None]
    mixed: Any = scaled_dot_product_attention(query, key, value, mask, scale=scaling).transpose(
        1, 2
    )
    return mixed.unflatten(1, (-1, unit)).flatten(0, 1)[seats], None


AttentionInterface.register(_NAME, _attend)
