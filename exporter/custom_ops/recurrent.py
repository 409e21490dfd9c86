"""torch's LSTM, GRU and RNN as a matrix product and one `wgtorch.recurrent` call a layer."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from wgtorch.ops import recurrent

CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
"""By the name of torch's function."""
_FEWEST_STEPS = 3
"""A shorter run, as in streaming, is quicker unrolled: its products use the whole GPU."""
_unrolled = contextvars.ContextVar("unrolled", default=False)


@torch.library.custom_op("wgtorch::recurrent", mutates_args=())
def _loop(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial: torch.Tensor,
    cell: str,
) -> torch.Tensor:
    result: torch.Tensor = recurrent.in_torch(torch, inputs, weight, bias, initial, cell)
    return result.contiguous()


@_loop.register_fake
def _(inputs: Any, weight: Any, bias: Any, initial: Any, cell: str) -> Any:
    return inputs.new_empty(initial.shape[0], *inputs.shape[:3], weight.shape[2])


@contextlib.contextmanager
def unrolling(wanted: bool) -> Iterator[None]:
    """Capture a call for every step, for programs that cannot have the operator or do not."""
    token = _unrolled.set(wanted)
    try:
        yield
    finally:
        _unrolled.reset(token)


def layers(cell: str, *arguments: Any) -> Any:
    """Takes and gives what `torch.lstm` and its kin do, or gives `NotImplemented`."""
    if _unrolled.get() or len(arguments) != 9:
        return NotImplemented
    x, start, weights, biased, count, dropout, training, both, batch_first = arguments
    if not isinstance(biased, bool):  # A packed sequence has one more argument before it.
        return NotImplemented
    start, directions = list(start) if cell == "lstm" else [start], 1 + both
    each, steps = 2 + 2 * biased, x.shape[int(batch_first)]
    projects, units = len(weights) != each * count * directions, start[0].shape[2]
    short = isinstance(steps, int) and steps < _FEWEST_STEPS
    if projects or short or units > recurrent.MAX_UNITS or (training and dropout):
        return NotImplemented

    x, ends = x.transpose(0, 1) if batch_first else x, []
    for layer in range(count):
        own: Sequence[torch.Tensor] = weights[layer * each * directions :][: each * directions]
        entering, looping, *biases = (torch.stack(list(own[n::each])) for n in range(each))
        inputs = torch.nn.functional.linear(
            x, entering.flatten(0, 1), biases[0].flatten() if biased else None
        )
        initial = torch.stack([state[layer * directions :][:directions] for state in start])
        inputs = torch.unflatten(inputs, 2, (directions, -1))
        states = _loop(inputs, looping, biases[1] if biased else None, initial, cell)
        x = states[0].flatten(2)
        ends += [states[:, last, :, n] for n, last in enumerate((-1, 0)[:directions])]
    return x.transpose(0, 1) if batch_first else x, *torch.stack(ends, 1).unbind()


def _preferred(cell: str, rule: Callable[..., Any], *arguments: Any) -> Any:
    result = layers(cell, *arguments)
    return rule(*arguments) if result is NotImplemented else result


REPAIRS: dict[Any, Callable[..., Any]] = {
    getattr(torch.ops.aten, name).input: functools.partial(_preferred, cell)
    for name, cell in CELLS.items()
}
