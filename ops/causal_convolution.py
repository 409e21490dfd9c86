"""The short causal convolution of hybrid language models, which remembers its last inputs."""

from __future__ import annotations

from typing import Any

from wgtorch.errors import require
from wgtorch.ops import slots
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.matmul import require_floats

CAUSAL_CONVOLUTION = "wgtorch.causal_convolution.default"
MAX_TAPS = 64
"""An invocation holds every tap's weights."""

_THREADS, _SHORTEST_STRIP = 64, 4


def in_torch(torch: Any, x: Any, weight: Any, bias: Any, state: Any, rows: Any) -> Any:
    def run(history: Any, x: Any) -> Any:
        line = torch.cat([history, x])
        result = sum(tap * line[at : at + len(x)] for at, tap in enumerate(weight))
        return result if bias is None else result + bias, line[len(x) :]

    return slots.each_row_in_torch(torch, run, [x], state, rows)


@operator(
    CAUSAL_CONVOLUTION,
    "Tensor x, Tensor weight, Tensor? bias, Tensor state, Tensor rows",
    traits="relative",
    terms=lambda x, weight, *others: weight.shape[0],
    reference=in_torch,
)
def causal_convolution(
    graph: Graph, x: Value, weight: Value, bias: Value | None, state: Value, rows: Value
) -> list[Value]:
    """Each channel of `x`, [tokens, channels], filtered along time; and the next state.

    `weight` is [taps, channels], with the last tap on the token itself. The state holds the inputs
    before the first: [slots, taps - 1, channels]. ops/slots.py explains `rows`.
    """
    require_floats(x, weight, bias, state)
    require(x.rank == weight.rank == 2, "x and the weight must have rank 2")
    (tokens, channels), taps = x.shape, weight.shape[0]
    require(not varies(taps) and 2 <= taps <= MAX_TAPS, f"it may have 2 to {MAX_TAPS} taps")
    require(x.size > 0, "it needs a token or more")
    slots.require_shapes(weight=(weight, (taps, channels)), bias=(bias, (channels,)))
    slots.require_slots(state, rows, (taps - 1, channels))

    strip, vectors = max(taps - 1, _SHORTEST_STRIP), ceil_div(channels, 4)
    count = rows.shape[0]
    sizes = {"ROWS": count, "TOKENS": tokens, "VECTORS": vectors}
    constants = {**sizes, "TAPS": taps, "STRIP": strip, "biased": bool(bias)}
    groups = ceil_div((tokens // strip + count) * vectors, _THREADS)
    trips = count + 2 * strip + 3
    kernel = Kernel("strips", "causal_convolution.wgsl", groups, _THREADS, constants, trips)
    inputs = {"x": x, "weight": weight, "rows": rows} | ({"bias": bias} if bias else {})
    return graph.launch_with_state(
        "causal_convolution",
        [kernel],
        inputs,
        state,
        x.shape,
        flops=2 * taps * x.size,
        rereads={"x": taps},
    )
