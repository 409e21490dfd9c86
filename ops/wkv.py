"""RWKV's attention: each channel averages its past values, by weights that decay."""

from __future__ import annotations

from typing import Any

from wgtorch.errors import require
from wgtorch.ops import slots
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.value import Value
from wgtorch.ops.matmul import require_floats

WKV = "wgtorch.wkv.default"
_THREADS = 64


def in_torch(
    torch: Any, key: Any, value: Any, decay: Any, bonus: Any, state: Any, rows: Any
) -> Any:
    def run(reached: Any, keys: Any, values: Any) -> Any:
        (mean, total, begun), outputs = reached, []
        for k, v in zip(keys, values, strict=True):
            outputs.append(torch.where(begun != 0, mean.lerp(v, (k + bonus - total).sigmoid()), v))
            mean = torch.where(begun != 0, mean.lerp(v, (k - total - decay).sigmoid()), v)
            total = torch.where(begun != 0, k.logaddexp(total + decay), k)
            begun = torch.ones_like(begun)
        return torch.stack(outputs), torch.stack([mean, total, begun])

    return slots.each_row_in_torch(torch, run, (key, value), state, rows)


@operator(
    WKV,
    "Tensor key, Tensor value, Tensor decay, Tensor bonus, Tensor state, Tensor rows",
    terms=lambda key, *others: key.shape[0] ** 2,
    reference=in_torch,
)
def wkv(
    graph: Graph, key: Value, value: Value, decay: Value, bonus: Value, state: Value, rows: Value
) -> list[Value]:
    """The weighted means, and the next state. `key` and `value` are [tokens, channels].

    A token's weight is `exp(key + bonus)` at first, `exp(key)` at the next token, and gains a
    factor of `exp(decay)` at each after that. The state is [slots, 3, channels]: the mean, the
    logarithm of its weight, and whether there has been a token. ops/slots.py explains `rows`.
    """
    require_floats(key, value, decay, bonus, state)
    require(key.rank == 2 and key.size > 0, "the key must have rank 2, and a token or more")
    tokens, channels = key.shape
    slots.require_shapes(
        value=(value, key.shape), decay=(decay, (channels,)), bonus=(bonus, (channels,))
    )
    slots.require_slots(state, rows, (3, channels))
    count, vectors = rows.shape[0], ceil_div(channels, 4)
    sizes = {"ROWS": count, "TOKENS": tokens, "VECTORS": vectors}
    kernel = Kernel(
        "loop", "wkv.wgsl", ceil_div(count * vectors, _THREADS), _THREADS, sizes, tokens
    )
    inputs = {"key": key, "value": value, "decay": decay, "bonus": bonus, "rows": rows}
    return graph.launch_with_state("wkv", [kernel], inputs, state, key.shape, flops=20 * key.size)
