"""Attention as one kernel that never stores the scores."""

from __future__ import annotations

import math

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, varies
from wgtorch.ops.core.value import Value, broadcast_shape
from wgtorch.ops.matmul import require_floats

BLOCKS = ((8, 128), (16, 256), (4, 64), (1, 64))
"""Queries and invocations in a workgroup."""
MAX_HEAD_SIZE = 2048
"""One query must fit in workgroup memory, with room left for scores."""


@operator(
    "aten.scaled_dot_product_attention.default",
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, float? scale=None, bool enable_gqa=False",
    traits="relative",
    terms=lambda q, k, *others: q.shape[-1] + k.shape[-2],
)
def scaled_dot_product_attention(
    graph: Graph,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Value:
    require_floats(q, k, v)
    require(dropout == 0, "attention with dropout is random: export the module in eval mode")
    require(mask is None or not causal, "attention takes a mask or is_causal, not both")
    require(mask is None or mask.dtype in ("bool", "float32"), "a mask must be bool or float")
    shapes = f"query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)}"
    fits = min(q.rank, k.rank, v.rank) >= (3 if grouped else 2)
    fits = fits and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    require(fits, f"{shapes} do not fit together")
    require(not varies(q.shape[-1], v.shape[-1]), f"the features of {shapes} may not vary")
    size = max(q.shape[-1], v.shape[-1])
    require(size <= MAX_HEAD_SIZE, f"a head has {size} features, and the limit is {MAX_HEAD_SIZE}")

    def own_heads(value: Value) -> bool:
        return grouped and value is not q

    leading = broadcast_shape(
        *((*t.shape[:-3], 1) if own_heads(t) else t.shape[:-2] for t in (q, k, v))
    )
    *batch, heads = leading or (1,)
    shape = (*leading, q.shape[-2], v.shape[-1])
    scores = (*leading, q.shape[-2], k.shape[-2])
    mask = mask and mask.expand(scores).reshape((math.prod(batch), heads, *scores[-2:]))
    if 0 in (*shape, k.shape[-2]):
        return graph.full(shape, 0.0, "float32")
    require(q.shape[-1] > 0, "queries have no features")

    def as_heads(value: Value) -> Value:
        count = value.shape[-3] if own_heads(value) else heads
        require(count and heads % count == 0, f"{heads} query heads cannot share {count} heads")
        spread = value.expand((*batch, count, *value.shape[-2:]))
        return spread.reshape((math.prod(batch), count, *value.shape[-2:]))

    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    result = attend(graph, as_heads(q), as_heads(k), as_heads(v), mask, causal, scale, 0.0)
    return result.reshape(shape)


def attend(
    graph: Graph,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    causal: bool,
    scale: float,
    hidden_row: float,
) -> Value:
    """Operands are [batch, heads, length, features]. A query with no key gives `hidden_row`."""
    (batch, heads, queries, features), (keys, width) = q.shape, v.shape[2:]
    key_vectors, value_vectors = ceil_div(features, 4), ceil_div(width, 4)
    constants = {
        "HEADS": heads,
        "QUERIES": queries,
        "KEYS": keys,
        "KEY_VECTORS": key_vectors,
        "VALUE_VECTORS": value_vectors,
        "KEY_SHARING": heads // k.shape[1],
        "VALUE_SHARING": heads // v.shape[1],
        "mask": mask and mask.dtype,
        "causal": causal,
        "scale": scale,
        "hidden_row": hidden_row,
    }

    def kernel(block: int, threads: int) -> Kernel | None:
        room = min(graph.target.workgroup_bytes, 24_576) - 16 * block * key_vectors - 4 * threads
        chunk, wanted = (room - 32) // (4 * block) - 1, largest(keys)
        if varies(keys):  # Room for scores that seldom come would cost occupancy.
            wanted = min(wanted, ceil_div(2 * graph.typical(keys), threads) * threads)
        chunk = wanted if wanted <= chunk else chunk // threads * threads or chunk
        if chunk < min(wanted, 32) or value_vectors > 8 * threads // block:
            return None
        steps = ceil_div(chunk, threads) * (key_vectors + 2) + 3 * chunk + threads // block + 8
        groups = batch * heads * ceil_div(queries, block)
        settings = {**constants, "BLOCK": block, "CHUNK": chunk}
        trips = ceil_div(keys, chunk) * steps + key_vectors
        return Kernel(f"block-{block}", "attention.wgsl", groups, threads, settings, trips)

    def kernels() -> list[Kernel]:
        ranked = sorted(BLOCKS, key=lambda pair: pair[0] > 2 * graph.typical(queries))
        return [fitting for pair in ranked if (fitting := kernel(*pair))]

    inputs = {"q": q, "k": k, "v": v} | ({"mask": mask} if mask else {})
    flops = 2 * batch * heads * queries * keys * (features + width)
    # Heads lie inside queries, which is what the projection that usually follows wants.
    result = graph.launch("attention", kernels, inputs, (batch, queries, heads, width), flops=flops)
    return result.permute((0, 2, 1, 3))
