"""Random numbers that follow from a seed, and so are the same on every device.

Element `i`, in row-major order, comes from Philox4x32-10 (Salmon and others, 2011). Its key is the
seed's first two integers, and its counter is `i` and then the seed's others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import varies
from wgtorch.ops.core.value import Value

_WORDS = 5
_LOW = 2**32 - 1


def check_seed(count: int, integers: bool) -> None:
    require(integers and 1 <= count <= _WORDS, f"a seed is a tensor of 1 to {_WORDS} integers")


def philox(seed: Any, places: NDArray[Any]) -> list[NDArray[np.uint64]]:
    """Four words of 32 bits for each place."""
    words = [int(word) & _LOW for word in np.ravel(seed)]
    left, right, *rest = words + [0] * (_WORDS - len(words))
    counter: list[Any] = [np.full(places.shape, word, np.uint64) for word in (places, *rest)]
    a, b, c, d = counter
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (second >> 32) ^ b ^ left,
            second & _LOW,
            (first >> 32) ^ d ^ right,
            first & _LOW,
        )
        left, right = (left + 0x9E3779B9) & _LOW, (right + 0xBB67AE85) & _LOW
    return [a, b, c, d]


def uniform(seed: Any, shape: Sequence[int]) -> NDArray[np.float32]:
    bits, *_ = philox(seed, np.arange(math.prod(shape)))
    return ((bits >> 8) / 2**24).astype(np.float32).reshape(shape)


def normal(seed: Any, shape: Sequence[int]) -> NDArray[np.float32]:
    """By the Box-Muller transform."""
    first, second, *_ = philox(seed, np.arange(math.prod(shape)))
    radius = np.sqrt(-2 * np.log(((first >> 8) + 1) / 2**24))
    angle = 2 * np.pi * (second >> 8) / 2**24
    return np.asarray(radius * np.cos(angle), np.float32).reshape(shape)


def _drawn(graph: Graph, seed: Value, size: Sequence[int], *, gaussian: bool) -> Value:
    require(not varies(seed.size), "a seed's length cannot vary")
    check_seed(seed.size, seed.dtype.startswith("int"))
    require(all(length >= 0 for length in size), f"{list(size)} is not a shape")
    count = math.prod(size)
    kernel = each("philox", "philox.wgsl", [count], 40, words=seed.size, gaussian=gaussian)
    inputs = {"seed": seed.reshape([seed.size])}
    return graph.launch("random", [kernel], inputs, [count]).reshape(size)


@operator(
    "wgtorch.rand.default",
    "Tensor seed, int[] size",
    reference=lambda torch, seed, size: torch.from_numpy(uniform(seed.numpy(), size)),
)
def rand(graph: Graph, seed: Value, size: Sequence[int]) -> Value:
    return _drawn(graph, seed, size, gaussian=False)


@operator(
    "wgtorch.randn.default",
    "Tensor seed, int[] size",
    reference=lambda torch, seed, size: torch.from_numpy(normal(seed.numpy(), size)),
)
def randn(graph: Graph, seed: Value, size: Sequence[int]) -> Value:
    return _drawn(graph, seed, size, gaussian=True)
