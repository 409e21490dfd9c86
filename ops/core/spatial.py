"""What the operators on images share: channels-last views, and arguments given for each side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wgtorch.errors import require
from wgtorch.ops.core.sizes import surely
from wgtorch.ops.core.value import Value


@dataclass(frozen=True)
class Axis:
    """Of a convolution. `padding` is before the first element; `result` implies what follows."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    result: int

    @property
    def overhangs(self) -> bool:
        last = (self.result - 1) * self.stride + (self.kernel - 1) * self.dilation
        return self.padding != 0 or not surely(last < self.size)

    @property
    def is_patches(self) -> bool:
        """Whether the windows lie side by side, or are single elements."""
        side_by_side = self.stride == self.kernel and self.dilation == 1
        return self.padding == 0 and (side_by_side or self.kernel == 1)


def channels_last(x: Value, sides: int) -> Value:
    """An image with or without a batch dimension, as (batch, *sides, channels)."""
    problem = f"expected channels and {sides} sides that are not empty, not {list(x.shape)}"
    require(x.rank - sides in (1, 2) and all(n > 0 for n in x.shape[-sides:]), problem)
    return (x if x.rank == sides + 2 else x.reshape((1, *x.shape))).move_axis(1, -1)


def channels_first(image: Value, rank: int) -> Value:
    """Undo `channels_last` of a tensor of this rank."""
    x = image.move_axis(-1, 1)
    return x.reshape(x.shape[-rank:])


def per_axis(name: str, numbers: Sequence[int], sides: int, least: int) -> list[int]:
    """One number for each side. A single number stands for all of them."""
    require(len(numbers) in (1, sides), f"{name} needs 1 or {sides} numbers, not {len(numbers)}")
    require(all(least <= n < 2**28 for n in numbers), f"{name} {list(numbers)} is out of range")
    return list(numbers) * (sides // len(numbers))
