"""Recurrent state in slots, as the scans and the causal convolution take it.

Several sequences' tokens lie one after another, and `rows` has four numbers for each sequence: a
source, a target, a count and a first token. It starts from the slot `source` of a state of
[slots, ...], reads `count` tokens from `first` on, and leaves its state in the slot `target`. A
source that is no slot, such as -1, is a state of zeros, and such a target keeps nothing.

The rows must cover the tokens in order, and no row's target may be another's source or target.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.layout import Shape
from wgtorch.ops.core.value import Value


def require_shapes(**expected: tuple[Value | None, Shape]) -> None:
    for name, (value, shape) in expected.items():
        require(not value or value.shape == shape, f"'{name}' must have the shape {list(shape)}")


def require_slots(state: Value, rows: Value, each: Shape) -> None:
    require(state.rank > 0 and state.size > 0, "the state is empty")
    require(rows.dtype in ("int32", "int64"), f"'rows' must be integers, not {rows.dtype}")
    require(rows.rank == 2 and rows.size > 0, "'rows' must have rank 2, and a row or more")
    require_shapes(state=(state, (state.shape[0], *each)), rows=(rows, (rows.shape[0], 4)))


def each_row_in_torch(
    torch: Any, run: Callable[..., Any], tokens: Sequence[Any], state: Any, rows: Any
) -> Any:
    """`run` takes a row's state and its tokens of each tensor, and gives its results and state.

    The results have the shape of the first tensor.
    """
    results, after = torch.zeros_like(tokens[0]), state.clone()
    for source, target, count, first in rows.tolist():
        reached = state[source] if 0 <= source < len(state) else torch.zeros_like(state[0])
        own = slice(max(first, 0), max(first, 0) + max(count, 0))
        if len(results[own]):
            results[own], reached = run(reached, *(each[own] for each in tokens))
        if 0 <= target < len(state):
            after[target] = reached
    return results, after
