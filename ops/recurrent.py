"""The loop of an LSTM, GRU or plain RNN layer, in one kernel for any length.

The inputs' share of the gates is an ordinary matrix product, made beforehand for all the steps.
"""

from __future__ import annotations

from typing import Any

from wgtorch.errors import require
from wgtorch.ops import gemm
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.matmul import require_floats

RECURRENT = "wgtorch.recurrent.default"
GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
"""By kind of cell. They are in torch's order."""
MAX_UNITS = 1024
"""One workgroup holds a layer's state, with four units to an invocation."""

_THREADS, _MOST_SLICES = 256, 8


def in_torch(torch: Any, inputs: Any, weight: Any, bias: Any, initial: Any, cell: str) -> Any:
    def reversed_second(x: Any, axis: int) -> Any:
        """Turns the time of the backward direction round."""
        forward, backward = x.tensor_split([1], -2)
        return torch.cat([forward, backward.flip(axis)], -2)

    state, states = list(initial.transpose(1, 2)), []
    for given in reversed_second(inputs, 0):
        own = torch.einsum("bdh,dgh->bdg", state[0], weight) + (0 if bias is None else bias)
        if cell == "lstm":
            enter, forget, new, leave = (given + own).chunk(4, -1)
            memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
            state = [leave.sigmoid() * memory.tanh(), memory]
        elif cell == "gru":
            reset, update, _ = (given + own).sigmoid().chunk(3, -1)
            new = (given.chunk(3, -1)[2] + reset * own.chunk(3, -1)[2]).tanh()
            state = [new + update * (state[0] - new)]
        else:
            state = [getattr(torch, cell)(given + own)]
        states.append(torch.stack(state))
    return reversed_second(torch.stack(states, 1), 1)


@operator(
    RECURRENT,
    "Tensor inputs, Tensor weight, Tensor? bias, Tensor initial, str cell",
    terms=lambda inputs, weight, *others: inputs.shape[0] * weight.shape[2],
    reference=in_torch,
)
def recurrent(
    graph: Graph, inputs: Value, weight: Value, bias: Value | None, initial: Value, cell: str
) -> Value:
    """Every state after every step: [states, steps, batch, directions, units].

    `inputs` are [steps, batch, directions, gates * units], `weight` is [directions, gates * units,
    units], and `initial` [states, directions, batch, units]. A second direction runs backwards.
    An LSTM has two states, its output and its memory.
    """
    require_floats(inputs, weight, bias, initial)
    require(cell in GATES, f"the cell must be one of {', '.join(GATES)}, not {cell!r}")
    require(inputs.rank == 4 and weight.rank == 3, "inputs must have rank 4, and the weight rank 3")
    (steps, batch, directions, _), units = inputs.shape, weight.shape[2]
    require(not varies(*weight.shape), f"the shape of the weight, {list(weight.shape)}, varies")
    require(0 < units <= MAX_UNITS, f"it has {units} units, and may have 1 to {MAX_UNITS}")
    require(steps > 0 and directions in (1, 2), "it needs a step or more, in one or two directions")
    gates, states = GATES[cell], 1 + (cell == "lstm")
    for name, value, shape in (
        ("inputs", inputs, (steps, batch, directions, gates * units)),
        ("weight", weight, (directions, gates * units, units)),
        ("bias", bias, (directions, gates * units)),
        ("initial", initial, (states, directions, batch, units)),
    ):
        require(not value or value.shape == shape, f"'{name}' must have the shape {list(shape)}")

    weight = weight.reshape((directions, gates, units, units)).move_axis(3, 1)
    given = {
        "inputs": inputs.reshape((steps, batch, directions, gates, units)),
        "weight": gemm.padded(graph, weight, 3) if weight.is_constant else graph.copy(weight),
        "initial": initial,
    } | ({"bias": bias.reshape((directions, gates, units))} if bias else {})
    vectors = ceil_div(units, 4)
    slices = 1 if graph.target.software else min(_THREADS // vectors, _MOST_SLICES, vectors)
    constants = {"STEPS": steps, "DIRECTIONS": directions, "UNITS": units, "VECTORS": vectors}
    settings = {**constants, "SLICES": slices, "cell": cell, "gates": gates, "biased": bool(bias)}
    unrolled = 4 if graph.target.software else 1  # Only there are loop trips scarce.
    trips = steps * (ceil_div(vectors, slices * unrolled) + 2)
    settings |= {"unrolled": unrolled}
    kernel = Kernel("loop", "recurrent.wgsl", batch * directions, vectors * slices, settings, trips)
    result, flops = (states, steps, batch, directions, units), 2 * steps * batch * weight.size
    return graph.launch("recurrent", [kernel], given, result, flops=flops)
