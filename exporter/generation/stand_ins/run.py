"""The table of stand-ins, and the recurrent state that they are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wgtorch.errors import require
from wgtorch.exporter.custom_ops import scans

STAND_INS: dict[str, Callable[..., Any]] = {}
"""By the name of a function, or of a class and its method, in any of the model's files."""


@dataclass(frozen=True)
class Run:
    """One call of the model. `next_state` takes the shape of a slot."""

    rows: Tensor
    next_state: Callable[[Sequence[int]], Tensor]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x` is [1, tokens, channels], and `weight` [taps, channels]."""
        shape = (weight.shape[0] - 1, x.shape[2])
        return self.call(scans.causal_convolution, shape, x[0], weight, bias)

    def delayed(self, x: Tensor) -> Tensor:
        """For each token, the one before."""
        return self.convolve(x, _delay(1, x)).to(x.dtype)

    def with_history(self, x: Tensor, count: int) -> Tensor:
        """`x` after the `count` tokens that came before it."""
        require(self.rows.shape[0] == 1, "it convolves its tokens itself, as one sequence")
        state, delay = self.next_state((count, x.shape[2])), _delay(count, x)
        # The first tokens of any input, delayed, are the state. This one is kept nowhere.
        peek = self.rows * self.rows.new_tensor([1, 0, 0, 0]) + self.rows.new_tensor(
            [0, -1, count, 0]
        )
        history, _ = scans.causal_convolution(delay[1:], delay, None, state, peek)
        state.copy_(scans.causal_convolution(x[0].float(), delay, None, state, self.rows)[1])
        return torch.cat([history[None].to(x.dtype), x], 1)

    def scan(self, operator: Any, *tokens: Tensor, rate: Tensor | None = None) -> Tensor:
        """`tokens` are the query, key, value and gates, with a first axis of 1."""
        key, value, fixed = tokens[1], tokens[2], () if rate is None else (rate,)
        return self.call(
            operator, (*value.shape[2:], key.shape[3]), *(x[0] for x in tokens), *fixed
        )

    def call(self, operator: Any, shape: Sequence[int], *tensors: Tensor | None) -> Tensor:
        """One of the operators that have a state, in float32. The result gains a first axis."""
        state = self.next_state(shape)
        wide = (None if tensor is None else tensor.float() for tensor in tensors)
        results: tuple[Tensor, Tensor] = operator(*wide, state, self.rows)
        state.copy_(results[1])
        return results[0][None]


def _delay(count: int, x: Tensor) -> Tensor:
    return torch.eye(count + 1, 1, device=x.device).expand(-1, x.shape[2])


def instead_of(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        STAND_INS.update(dict.fromkeys(names, function))
        return function

    return register
