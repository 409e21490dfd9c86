"""The constants of a graph. Each is a recipe, so equal ones share one place on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.layout import Strided, compose, gather
from wgtorch.ops.core.value import Block, Recipe, Source, Value, working_dtype


def table(shape: Sequence[int], dtype: str, rule: Callable[[], NDArray[Any]]) -> Value:
    """A full-precision constant that is no part of the program, and is made only if it is read."""
    dtype = working_dtype(dtype)

    def make() -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return np.asarray(rule()).astype(dtype)

    return stored(Source(make), shape, dtype)


def stored(source: Source, shape: Sequence[int], dtype: str) -> Value:
    recipe = Recipe(source, (Strided.dense(shape),))
    return Block(tuple(shape), working_dtype(dtype), dtype == "float16", recipe).whole


def contents(value: Value) -> NDArray[Any]:
    """The elements of a constant."""
    block, recipe = value.block, value.block.recipe
    assert recipe is not None
    return gather(pad(gather(recipe.source.make(), recipe.layout), block.shape), value.layout)


def pad(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """The array in row-major order, with zeros after each axis up to a shape."""
    if array.shape == tuple(shape) and array.flags.c_contiguous:
        return array
    packed = (np.empty if array.shape == tuple(shape) else np.zeros)(shape, array.dtype)
    # A transpose in one go misses the cache on every element; strips of 64 stay inside it.
    for start in range(0, array.shape[-1], 64):
        strip = array[..., start : start + 64]
        packed[*map(slice, array.shape[:-1]), start : start + strip.shape[-1]] = strip
    return packed


class Constants:
    """Lays constants out as kernels want them, and never twice in the same way."""

    def __init__(self, binding_bytes: int) -> None:
        self._binding_bytes = binding_bytes
        self._made: dict[tuple[Recipe, tuple[int, ...]], Block] = {}
        self._joined: dict[tuple[int, ...], Value] = {}

    def packed(self, value: Value, shape: Sequence[int], *, shared: bool = False) -> Value:
        """A constant in a block of its own, in row-major order with zeros up to a shape.

        Once all of a constant is packed, its other readers read it there, as a tied embedding
        does. A reader that is `shared` would rather do the same than have a second packing.
        """
        block, shape = value.block, tuple(shape)
        assert block.recipe is not None
        if value.is_whole and shape == value.shape:
            return value
        if block.recipe.layout[0].shape != block.shape:  # A recipe cannot pad twice.
            return self.packed(table(value.shape, value.dtype, lambda: contents(value)), shape)
        recipe = Recipe(block.recipe.source, compose(value.layout, block.recipe.layout))
        if (recipe, shape) not in self._made:
            if shared and block.home is not None:
                return value
            made = self._made[recipe, shape] = Block(shape, block.dtype, block.half, recipe)
            if value.is_rearrangement and block.home is None:
                unpadded = Strided(value.shape, Strided.dense(shape).strides)
                block.home = value.align(Value(made, (unpadded,)))
        return self._made[recipe, shape].whole

    def joined(self, values: Sequence[Value]) -> Value:
        """The rows of several of the program's own constants, each as it is stored."""
        sources = [value.block.recipe.source for value in values if value.block.recipe]
        entries = tuple(source.value for source in sources if isinstance(source.value, int))
        assert len(entries) == len(values)
        if entries not in self._joined:
            source = Source(lambda: np.concatenate([each.make() for each in sources]), entries)
            shape = (sum(value.shape[0] for value in values), *values[0].shape[1:])
            dtype = "float16" if values[0].block.half else values[0].dtype
            self._joined[entries] = stored(source, shape, dtype)
        return self._joined[entries]

    def fits(self, value: Value) -> bool:
        """Whether a constant's block fits one binding."""
        return value.block.size * _item_bytes(value) <= self._binding_bytes

    def cut(self, value: Value, axis: int) -> list[Value]:
        """A constant in runs along an axis, each of which fits one binding even when packed.

        Readers that cut the same rows get the same blocks, whichever way they see them.
        """
        length = value.shape[axis]
        row_bytes = value.size // length * _item_bytes(value)
        most = max(self._binding_bytes // row_bytes // 4 * 4, 4)
        if length <= most and self.fits(value):
            return [value]
        pieces = []
        for start in range(0, length, most):
            part = value.narrow(axis, start, min(most, length - start))
            lying = part.permute(part.order)
            flat = self.packed(lying.reshape([part.size]), [part.size])
            pieces.append(flat.reshape(lying.shape).unpermute(part.order))
        return pieces


def _item_bytes(value: Value) -> int:
    return 2 if value.block.half else 4
