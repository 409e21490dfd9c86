"""Weights as recipes: writing one for a constant, and following one to its bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.ops.core.constants import pad
from wgtorch.ops.core.layout import gather
from wgtorch.ops.core.value import Block
from wgtorch.program.contents import State
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.plan import Storage, Weight


def weight_of(block: Block, offset: int, storage: Storage) -> Weight:
    assert block.recipe is not None
    source, layout = block.recipe.source, block.recipe.layout
    if source.value is not None:
        return Weight(offset, storage, block.shape, layout, source.value)
    table = narrow(source.make(), storage, "a constant").tobytes()
    return Weight(offset, storage, block.shape, layout, table)


def initial_weights(program: Program, state: State, storage: Storage) -> tuple[Weight, ...]:
    """What a state's buffer starts with. Zeros need no recipe."""
    initial, shape = program.tensor(state.initial), program.tensor(state.read).shape
    if not any(np.asarray(initial.data).tobytes()):
        return ()
    spread = Block(initial.shape, initial.dtype).whole.expand(shape)
    return (Weight(0, storage, shape, spread.layout, state.initial),)


def pack(weight: Weight, program: Program) -> NDArray[Any]:
    """A weight's elements, as a contiguous array."""
    first, *rest = _sources(weight, program)
    source = np.concatenate([first, *rest]) if rest else first
    return narrow(pad(gather(source, weight.layout), weight.shape), weight.storage, "a constant")


def pack_in_parts(weight: Weight, program: Program) -> list[NDArray[np.uint8]]:
    """The same bytes, end to end. Rows that are only joined stay where they are."""
    parts, (level, *inner) = _sources(weight, program), weight.layout
    whole = level.is_dense and level.size == sum(part.size for part in parts)
    if inner or not whole or level.shape != weight.shape:
        parts = [pack(weight, program)]
    return [narrow(part, weight.storage, "a constant").reshape(-1).view(np.uint8) for part in parts]


def _sources(weight: Weight, program: Program) -> list[NDArray[Any]]:
    if isinstance(weight.source, bytes):
        return [np.frombuffer(weight.source, weight.storage)]
    indices = weight.source if isinstance(weight.source, tuple) else [weight.source]
    return [np.asarray(program.tensor(index).data) for index in indices]


def narrow(array: NDArray[Any], storage: Storage, what: str) -> NDArray[Any]:
    """A contiguous array of the storage type. A value that would not survive is an error."""
    if storage == "int32" and array.size and not np.can_cast(array.dtype, np.int32):
        worst = max(int(array.min()), int(array.max()), key=lambda n: max(n, -n - 1))
        require(-(2**31) <= worst < 2**31, f"{what} holds {worst}, but integers have 32 bits here")
    if array.dtype.kind == "f" and array.dtype.itemsize > 4:
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
        require(largest <= np.finfo(np.float32).max, f"{what} holds {largest}, beyond float32")
    return np.asarray(array, storage, order="C")
