"""Recurrent state in slots, as the scans and the causal convolution take it.

A state is [slots, ...], and `rows` is [batch, 3]: a source, a target and a count. Each row of the
batch starts from the slot `source`, reads its first `count` tokens, and leaves its state in the
slot `target`. A source that is no slot, such as -1, is a state of zeros, and such a target keeps
nothing. No row's target may be another row's source or target.
"""

from __future__ import annotations

from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.layout import Shape
from wgtorch.ops.core.value import Value


def require_shapes(**expected: tuple[Value | None, Shape]) -> None:
    for name, (value, shape) in expected.items():
        require(not value or value.shape == shape, f"'{name}' must have the shape {list(shape)}")


def require_slots(state: Value, rows: Value, batch: int, each: Shape) -> None:
    require(state.rank > 0 and state.size > 0, "the state is empty")
    require(rows.dtype in ("int32", "int64"), f"'rows' must be integers, not {rows.dtype}")
    require_shapes(state=(state, (state.shape[0], *each)), rows=(rows, (batch, 3)))


def sources_in_torch(state: Any, rows: Any) -> Any:
    """The state that each row starts from."""
    slots = rows[:, 0].long()
    inside = slots.clamp(0, len(state) - 1)
    return state[inside].masked_fill((inside != slots).view(-1, *[1] * (state.dim() - 1)), 0)


def targets_in_torch(state: Any, rows: Any, reached: Any) -> Any:
    """The state after each row has left its own in it."""
    slots = rows[:, 1].long()
    kept = (slots >= 0) & (slots < len(state))
    return state.index_copy(0, slots[kept], reached[kept])
