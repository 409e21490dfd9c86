"""The KV cache: where a token's keys and values lie, and the operator that puts them there.

A step's tokens may belong to several sequences. `places` is [tokens, 4], and gives each token's
slot, its position, the end of the positions that it sees, and the context. The tokens of one slot
are adjacent, and in order.

A cache is [slots * capacity, heads, features]. The capacity is the context, or the `ring` if that
is less, and a position lies at its remainder by the capacity. So neither the context nor the number
of slots is in any shader, and both are chosen at load.
"""

from __future__ import annotations

from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, varies
from wgtorch.ops.core.value import Value

WRITE_CACHE = "wgtorch.write_cache.default"
FAMILY = "write_cache"
_THREADS = 64


def entries_in_torch(places: Any, positions: Any, ring: int, count: int) -> Any:
    """Where positions lie among `count` entries, as in kernels/cache.wgsl."""
    capacity = places[..., 3].clamp(1, ring or None)
    return (places[..., 0] * capacity + positions.clamp(min=0) % capacity).clamp(0, count - 1)


def write_in_torch(
    torch: Any, places: Any, ring: int, keys: Any, key: Any, values: Any = None, value: Any = None
) -> Any:
    entries = entries_in_torch(places, places[:, 1], ring, len(keys)).long()
    pairs = ((keys, key), (values, value))
    return tuple(old.index_copy(0, entries, new) for old, new in pairs if old is not None)


def require_places(places: Value, ring: int, tokens: Value, *caches: Value) -> None:
    require(places.dtype in ("int32", "int64"), f"places must be integers, not {places.dtype}")
    require(tokens.rank == 3 and tokens.size, "the tokens must be [tokens, heads, features]")
    require(places.shape == (tokens.shape[0], 4), "there must be a place of 4 for each token")
    require(not varies(ring) and ring >= 0, "the ring must be a number, and 0 for none")
    for cache in caches:
        sound = cache.rank == 3 and cache.size and not varies(*cache.shape)
        require(sound, "a cache must be [entries, heads, features], and those may not vary")
        require(cache.shape[:2] == caches[0].shape[:2], "keys and values must come in pairs")


@operator(
    WRITE_CACHE,
    "Tensor places, int ring, Tensor keys, Tensor key, Tensor? values=None, Tensor? value=None",
    traits="exact",
    reference=write_in_torch,
)
def write_cache(
    graph: Graph,
    places: Value,
    ring: int,
    keys: Value,
    key: Value,
    values: Value | None,
    value: Value | None,
) -> list[Value]:
    """Each cache with its new entries, which are [tokens, heads, features]."""
    require(bool(values) == bool(value), "the values' cache and their entries go together")
    caches = {"keys": keys} | ({"values": values} if values else {})
    new = {"key": key} | ({"value": value} if value else {})
    require_places(places, ring, key, *caches.values())
    for cache, entries in zip(caches.values(), new.values(), strict=True):
        fits = entries.shape == (key.shape[0], *cache.shape[1:]) and entries.dtype == cache.dtype
        require(fits, f"{list(entries.shape)} are not entries of {list(cache.shape)}")
    (tokens, heads, _), vectors = key.shape, {n: ceil_div(v.shape[2], 4) for n, v in new.items()}
    constants = {"TOKENS": tokens, "HEADS": heads, "VECTORS": max(vectors.values()), "RING": ring}
    groups = ceil_div(tokens * heads * max(vectors.values()), _THREADS)
    kernel = Kernel("each", "write_cache.wgsl", groups, _THREADS, {**constants, "vectors": vectors})
    inputs, once = {"places": places, **new}, dict.fromkeys(new, 1)
    _, *written = graph.launch_with_state(
        FAMILY, [kernel], inputs, caches, (1,), rereads=once, loads_once=True
    )
    return written
