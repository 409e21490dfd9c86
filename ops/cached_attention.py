"""Causal attention over a KV cache, for a step whose tokens are each at their own position.

No score or mask is stored, and no key is read that causality or a window hides. Each token's keys
are split among workgroups (flash decoding), and a second dispatch joins their sums.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.attention_fragments import with_fragments
from wgtorch.ops.attention_kernels import SLAB_TILES, TILES, Problem, Tile, tiled
from wgtorch.ops.cache import entries_in_torch, require_places
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, maximum, minimum, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.matmul import require_floats

CACHED_ATTENTION = "wgtorch.cached_attention.default"
FAMILY = "cached_attention"
"""Its dispatches state their work for one key of each token: the positions are data."""
MAX_HEAD_SIZE = 1024
"""A workgroup has an invocation for each four features of a value."""
FEW_TOKENS = 16
"""So many are mostly a batch that decodes, whose tokens share no keys."""

_MOST_SPLITS, _MOST_SOFTWARE_SPLITS, _LONG_CACHE = 32, 3, 4096
"""A longer cache has twice the splits, which a short text pays a little for."""
_QUERIES_FOR_A_CORE = 128
"""Those of the largest tile. A prompt with fewer has its keys split too."""
_WIDE_TILES = (Tile(4, 32, 2, 8, 8), Tile(4, 32, 2, 8), Tile(2, 32, 2, 8))
"""For heads of up to 256."""
_QUERIES_AT_ONCE = 64
"""In torch."""


def in_torch(
    torch: Any,
    query: Any,
    keys: Any,
    values: Any,
    places: Any,
    ring: int,
    window: int,
    scale: float,
    cap: float = 0.0,
    sinks: Any = None,
    bias: Any = None,
    chunked: bool = False,
) -> Any:
    counts = places[:, 0].unique_consecutive(return_counts=True)[1].tolist()
    tables = query[..., :0] if bias is None else bias
    rows = zip(*(each.split(counts) for each in (query, places, tables)), strict=True)
    pieces = (zip(*(t.split(_QUERIES_AT_ONCE) for t in row), strict=True) for row in rows)
    results = []
    for own, place, table in (piece for row in pieces for piece in row):
        ends = place[:, 2].minimum(place[:, 3]).clamp(min=0)
        behind = place[:, 1] % window if chunked else window - 1
        starts = (place[:, 1] - behind).clamp(min=0).minimum(ends) * bool(window)
        first, last = int(starts.min()), int(ends.max())
        positions = torch.arange(first, max(last, first + 1), device=query.device)
        entries = entries_in_torch(place[0], positions, ring, len(keys))
        grouped = own.unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys[entries]) * scale
        scores = (scores / cap).tanh() * cap if cap else scores
        if bias is not None:
            distances = (place[:, 1, None, None] - positions).clamp(min=0)
            listed = distances.clamp(max=table.shape[2] - 1)
            added = table.gather(2, listed.long().expand(-1, table.shape[1], -1))
            added = added + (distances - listed) * (table[..., -1:] - table[..., -2:-1])
            scores = scores + added.transpose(0, 1).reshape(scores.shape)
        hidden = (positions < starts[:, None]) | (positions >= ends[:, None])
        scores = scores.masked_fill(hidden, -math.inf)
        sink = scores.new_full((1,), -math.inf) if sinks is None else sinks.view(len(scores), -1, 1)
        scores = torch.cat([scores, sink.expand(scores.shape[:3])[..., None]], -1)
        weights = scores.softmax(-1)[..., :-1].masked_fill(hidden, 0)
        results.append(torch.einsum("hgqk,khd->qhgd", weights, values[entries]).flatten(1, 2))
    return torch.cat(results)


@operator(
    CACHED_ATTENTION,
    "Tensor query, Tensor keys, Tensor values, Tensor places, int ring, int window, float scale, "
    "float cap=0.0, Tensor? sinks=None, Tensor? bias=None, bool chunked=False",
    traits="relative",
    terms=lambda query, keys, *others: query.shape[-1] + keys.shape[0],
    reference=in_torch,
)
def cached_attention(
    graph: Graph,
    query: Value,
    keys: Value,
    values: Value,
    places: Value,
    ring: int,
    window: int,
    scale: float,
    cap: float,
    sinks: Value | None,
    bias: Value | None,
    chunked: bool,
) -> Value:
    """`query` and the result are [tokens, heads, features]. ops/cache.py explains the caches.

    With a `window`, a token sees only that many positions, up to its own. If it is `chunked`, it
    does not slide, but starts again at each multiple of its length. A `cap` bounds scores softly,
    and `sinks` are a score for each head that takes weight and has no value.

    `bias` is [tokens, heads, distances], and is added to the score of a key that far back. Past
    its end it goes on in a straight line, so ALiBi's has two numbers.
    """
    require_floats(query, keys, values, sinks, bias)
    require_places(places, ring, query, keys, values)
    (tokens, heads, features), (entries, kept, width) = query.shape, values.shape
    require(features == keys.shape[2], "queries and keys must have the same features")
    require(not varies(heads) and heads % kept == 0, f"{heads} heads cannot share {kept}")
    size = max(features, width)
    require(size <= MAX_HEAD_SIZE, f"a head has {size} features, and the limit is {MAX_HEAD_SIZE}")
    require(not varies(window) and window >= 0, "the window must be a number, and 0 for none")
    require(not ring or 0 < window <= ring, "a ring must hold a window")
    require(not sinks or sinks.shape == (heads,), "there must be a sink for each head")
    require(window or not chunked, "only a window can be chunked")
    distances = bias.shape[-1] if bias else 0
    fits = not bias or (bias.shape[:-1] == (tokens, heads) and not varies(distances))
    require(fits and distances != 1, "a bias must be [tokens, heads, 2 or more distances]")

    seen = min(entries, ring or entries)
    most = _MOST_SPLITS * (2 if seen > _LONG_CACHE else 1)
    most = _MOST_SOFTWARE_SPLITS if graph.target.software else most
    cores = graph.target.cores
    for_tiles = minimum(_QUERIES_FOR_A_CORE * cores // heads // tokens, tokens // FEW_TOKENS)
    splits = maximum(minimum(maximum(4 * cores // kept // tokens, for_tiles), most), 1)
    problem = Problem(heads, tokens, seen, ceil_div(features, 4), ceil_div(width, 4))
    constants = {
        **dict.fromkeys(("KEY_SHARING", "VALUE_SHARING"), heads // kept),
        "HEADS": heads,
        "QUERIES": tokens,
        "KEY_VECTORS": problem.key_vectors,
        "VALUE_VECTORS": problem.value_vectors,
        "SPLITS": splits,
        "SPAN": True,
        "RING": ring,
        "WINDOW": window,
        "DISTANCES": distances,
        "chunked": chunked,
        "scale": float(scale),
        "cap": float(cap),
        "mask": None,
        "causal": True,
        "hidden_row": 0.0,
    }
    inputs = {"query": query, "keys": keys, "values": values, "places": places}
    inputs |= {"by_distance": bias} if bias else {}
    unit = graph.fragment

    def kernels() -> list[Kernel]:
        others = _candidates(graph, problem, constants)
        return with_fragments(graph, others, unit, (keys, values), problem, constants)

    parts = graph.launch(
        FAMILY,
        kernels,
        inputs,
        (1, tokens, heads, splits, 4 * problem.value_vectors + 4),
        flops=2 * tokens * heads * (features + width),
        rereads={"query": 1},
    )
    inputs = {"parts": parts} | ({"sinks": sinks} if sinks else {})
    joining = constants | {"sinks": bool(sinks)}
    return graph.launch("join", lambda: _joins(graph, joining), inputs, (tokens, heads, width))


def _candidates(graph: Graph, problem: Problem, constants: Mapping[str, Any]) -> list[Kernel]:
    counts = (64, 128, 256) if graph.target.software else (256, 128, 64)
    singles = [_single(problem, n, constants) for n in counts if n >= problem.value_vectors]
    tiles = (*SLAB_TILES, *TILES, *_WIDE_TILES * (problem.value_vectors > 32))
    fitting = [tile for tile in tiles if tile.fits(problem, graph.target)]
    # Staging saves waiting, but its memory leaves a core room for fewer workgroups.
    crowded = problem.heads * graph.typical(problem.queries) > 64 * graph.target.cores
    fitting.sort(key=lambda tile: tile.staged == crowded)
    many = [tiled(problem, tile, 0, constants) for tile in fitting]
    return singles + many if graph.typical(problem.queries) <= FEW_TOKENS else many + singles


def _single(problem: Problem, threads: int, constants: Mapping[str, Any]) -> Kernel:
    """As many heads as have an invocation for each of their columns, and a chunk to suit."""
    widest = 1 << (max(problem.key_vectors, problem.value_vectors) - 1).bit_length()
    room = min(max(threads // widest, 1), 8)
    group = max(n for n in range(1, room + 1) if constants["KEY_SHARING"] % n == 0)
    slices = min(threads // (group * problem.value_vectors), 4)
    chunk = min(32, 16 * slices, max(4 * threads // widest, 4), threads // room)
    chunk = 1 << (chunk.bit_length() - 1)
    settings = {**constants, "GROUP": group, "SLICES": slices, "CHUNK": chunk}
    groups = problem.queries * (problem.heads // group) * constants["SPLITS"]
    trips = ceil_div(problem.keys, chunk) + 32
    return Kernel(f"single-{threads}", "cached_attention.wgsl", groups, threads, settings, trips)


def _joins(graph: Graph, constants: Mapping[str, Any]) -> list[Kernel]:
    splits = graph.typical(constants["SPLITS"])
    tasks = constants["QUERIES"] * constants["HEADS"] * constants["VALUE_VECTORS"]
    alone = Kernel(
        "alone",
        "cached_attention_join.wgsl",
        ceil_div(tasks, 128),
        128,
        {**constants, "SLICES": 1, "AT_ONCE": min(splits, 4)},
        largest(constants["SPLITS"]),
    )
    settings = {**constants, "SLICES": 8, "AT_ONCE": ceil_div(splits, 8)}
    shared = replace(alone, name="shared", groups=ceil_div(tasks, 16), constants=settings)
    is_decode = graph.typical(constants["QUERIES"]) <= FEW_TOKENS
    return [shared, alone] if splits > 4 and is_decode else [alone, shared]
