"""Random numbers from a seed that is a tensor, for users to call in their own modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wgtorch.errors import require
from wgtorch.ops import seeded


def rand(seed: Tensor, size: Sequence[int]) -> Tensor:
    """Uniform numbers from 0 up to 1, the same in eager torch, on the GPU and in the browser.

    Args:
        seed: 1 to 5 integers of 32 bits. Equal seeds give equal numbers, so give each draw its own.
        size: The result's shape.
    """
    drawn: Tensor = _rand(_checked(seed), list(size))
    return drawn


def randn(seed: Tensor, size: Sequence[int]) -> Tensor:
    """As `rand`, from the standard normal distribution. Devices differ only by rounding."""
    drawn: Tensor = _randn(_checked(seed), list(size))
    return drawn


class Drawing(torch.overrides.TorchFunctionMode):
    """While it is entered, `draw(shape)` stands in for torch's normal random numbers."""

    def __init__(self, draw: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.draw = draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.randn_like:
            return self.draw(args[0].shape)
        if func is torch.randn:
            return self.draw(args[0] if isinstance(args[0], Sequence) else args)
        return func(*args, **kwargs or {})


def _checked(seed: Tensor) -> Tensor:
    require(isinstance(seed, Tensor), "the seed must be a tensor, such as an input of the module")
    seeded.check_seed(seed.numel(), seed.dtype in (torch.int32, torch.int64))
    return seed


@torch.library.custom_op("wgtorch::rand", mutates_args=())
def _rand(seed: Tensor, size: list[int]) -> Tensor:
    return torch.from_numpy(seeded.uniform(seed.tolist(), size)).to(seed.device)


@torch.library.custom_op("wgtorch::randn", mutates_args=())
def _randn(seed: Tensor, size: list[int]) -> Tensor:
    return torch.from_numpy(seeded.normal(seed.tolist(), size)).to(seed.device)


@_rand.register_fake
@_randn.register_fake
def _(seed: Tensor, size: list[int]) -> Tensor:
    return seed.new_empty(size, dtype=torch.float32)
