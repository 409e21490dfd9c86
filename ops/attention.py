"""Flash attention, which never stores the scores. Only very wide heads do."""

from __future__ import annotations

import math

from wgtorch.errors import require
from wgtorch.ops.attention_fragments import with_fragments
from wgtorch.ops.attention_kernels import Problem, candidates
from wgtorch.ops.attention_packed import with_packed
from wgtorch.ops.core.graph import Graph, Kernel, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.core.value import Value, broadcast_shape
from wgtorch.ops.matmul import matmul, require_floats
from wgtorch.ops.normalisation import softmax

MAX_HEAD_SIZE = 2048
"""One query must fit in workgroup memory, with room left for scores."""
WIDE = 256
"""Past this many features, queries and keys, the scores are cheap beside the products."""
MOST_SCORES = 2**24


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
    k, v = _unrepeated(k), _unrepeated(v)
    (batch, heads, queries, features), (keys, width) = q.shape, v.shape[2:]
    plain = not (mask or causal or varies(*q.shape, keys)) and k.shape[1] == v.shape[1] == heads
    if plain and min(features, queries, keys) > WIDE and batch * heads * keys * WIDE <= MOST_SCORES:
        return _as_products(graph, q, k, v, scale)
    problem = Problem(batch * heads, queries, keys, ceil_div(features, 4), ceil_div(width, 4))
    span = problem.span(graph.target, causal)
    splits = ceil_div(keys, span) if span else 1
    constants = {
        "HEADS": heads,
        "QUERIES": queries,
        "KEYS": keys,
        "KEY_VECTORS": problem.key_vectors,
        "VALUE_VECTORS": problem.value_vectors,
        "KEY_SHARING": heads // k.shape[1],
        "VALUE_SHARING": heads // v.shape[1],
        "SPLITS": splits,
        "SPAN": span,
        "mask": mask and mask.dtype,
        "causal": causal,
        "scale": scale,
        "hidden_row": hidden_row,
    }
    unit, known = graph.fragment, graph.calibration

    def kernels() -> list[Kernel]:
        others = candidates(graph, problem, span, constants)
        if span and problem.single_chunk:
            return others
        others = with_packed(graph, others, known, (k, v), problem, constants)
        return with_fragments(graph, others, unit, (k, v), problem, constants)

    inputs = {"q": q, "k": k, "v": v} | ({"mask": mask} if mask else {})
    flops = 2 * batch * heads * queries * keys * (features + width)
    # Heads lie inside queries, which is what the projection that usually follows wants.
    shape = (batch, queries, heads, width)
    partial = (*shape[:3], splits, 4 * problem.value_vectors + 4) if span else shape
    rereads = {"q": splits} | ({"mask": 1} if mask else {})
    parts = graph.launch("attention", kernels, inputs, partial, flops=flops, rereads=rereads)
    if not span:
        return parts.permute((0, 2, 1, 3))
    joining = each("spans", "attention_join.wgsl", shape, splits, vector=True, **constants)
    return graph.launch("join", [joining], {"parts": parts}, shape).permute((0, 2, 1, 3))


def _as_products(graph: Graph, q: Value, k: Value, v: Value, scale: float) -> Value:
    """A head that fits no tile's registers, such as a VAE's, for a run of queries at a time."""
    shape = (*q.shape[:3], v.shape[3])
    q, k, v = (each.reshape((-1, *each.shape[2:])) for each in (q, k, v))
    graph.calibration = None  # It says nothing of the scores.
    turned, parts = graph.copy(k.move_axis(1, 2)), []
    most = MOST_SCORES // (k.shape[0] * k.shape[1])
    for first in range(0, shape[2], most):
        scores = matmul(graph, q.narrow(1, first, min(most, shape[2] - first)), turned)
        shares = softmax(graph, graph.pointwise("mul", "a * b", [scores, scale]), 2)
        # Matrix units round them to float16, where a share of many keys would be subnormal.
        lifted = matmul(graph, graph.pointwise("mul", "a * b", [shares, 2.0**15]), v)
        parts.append(graph.pointwise("mul", "a * b", [lifted, 2.0**-15]))
    return graph.concatenate(parts, 1).reshape(shape)


def _unrepeated(value: Value) -> Value:
    """Heads that were repeated for grouped queries, each just once. It spares divisions."""
    batch, heads, *rest = value.shape
    for copies in range(2, heads) if value.layout[1:] and not varies(heads) else ():
        if heads % copies == 0:
            grouped = value.reshape((batch, heads // copies, copies, *rest))
            if not grouped.layout[1:] and grouped.layout[0].strides[2] == 0:
                return grouped.narrow(2, 0, 1).reshape((batch, heads // copies, *rest))
    return value
