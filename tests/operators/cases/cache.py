"""The KV cache, and attention over it. tests/generation holds them to transformers' own layers."""

from tests.operators.harness import Case, floats, given, integers, weights
from wgtorch.ops.cache import WRITE_CACHE
from wgtorch.ops.cached_attention import CACHED_ATTENTION

CONTEXT, SLOTS = 211, 3


def places(*rows):
    """Each row is a slot, its first position and its count of tokens."""
    table = [[s, p, p + 1, CONTEXT] for s, first, n in rows for p in range(first, first + n)]
    return given(table, constant=True), len(table)


def written(rows, ring, heads, features, width):
    (table, tokens), entries = places(*rows), SLOTS * (ring or CONTEXT)
    pairs = [floats(n, heads, size) for size in (features, width) for n in (entries, tokens)]
    return Case(WRITE_CACHE, table, ring, *pairs)


def attention(
    rows, heads, kept, features, width, window=0, cap=0.0, sinks=False, more=(), **options
):
    (table, tokens), ring = places(*rows), window and window + 41
    caches = [floats(SLOTS * (ring or CONTEXT), kept, size) for size in (features, width)]
    rest = ring, window, features**-0.5, cap, weights(heads) if sinks else None, *more
    return Case(CACHED_ATTENTION, floats(tokens, heads, features), *caches, table, *rest, **options)


MIXED = [(2, 210, 1), (0, 0, 3), (1, 83, 41)]
SINGLE = {"precisions": ("float32",)}
CASES = [
    written(MIXED, 0, 3, 12, 8),
    written(MIXED, 53, 2, 5, 13),
    Case(WRITE_CACHE, places(*MIXED)[0], 0, integers(633, 1, 1), integers(45, 1, 1), **SINGLE),
    attention([(1, 200, 1)], 6, 2, 64, 64),
    attention(MIXED, 4, 2, 13, 19, window=37, cap=1.5, sinks=True),
    attention(MIXED, 2, 2, 8, 8, **SINGLE),
    attention(MIXED, 4, 2, 8, 8, window=30, more=(floats(45, 4, 19), True)),
    attention([(0, 5, 1), (2, 60, 9)], 4, 1, 256, 256, window=50, **SINGLE),
    attention([(1, 70, 2)], 2, 1, 512, 512, **SINGLE),
]
