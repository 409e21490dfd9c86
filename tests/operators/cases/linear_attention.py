"""Scans and the causal convolution. tests/generation holds them to transformers' own layers."""

from tests.operators.harness import Case, Tensor, floats, given, weights
from wgtorch.ops.causal_convolution import CAUSAL_CONVOLUTION
from wgtorch.ops.linear_attention import GATED_DELTA_RULE, SELECTIVE_SCAN
from wgtorch.ops.wkv import WKV

SLOTS = 7


def rows(count):
    """From zeros, into another slot, with no token, kept nowhere, and in place for all the rest."""
    table = [[-1, 0, 2, 0], [3, 5, 1, 2], [3, 1, 0, 3], [SLOTS, -1, 2, 3]][: count - 1]
    return given([*table, [2, 2, 1000, sum(row[2] for row in table)]], constant=True)


def between(low, high, *shape):
    return Tensor(shape, "float32", lambda random, size: random.uniform(low, high, size))


def convolution(count, tokens, channels, taps, biased=True, **options):
    x, state = floats(tokens, channels, **options), floats(SLOTS, taps - 1, channels)
    bias = weights(channels) if biased else None
    return Case(CAUSAL_CONVOLUTION, x, weights(taps, channels), bias, state, rows(count))


def scan(name, count, tokens, groups, heads, width, key, per_key, **options):
    vectors = [floats(tokens, groups, key) for _ in ("query", "key")]
    each_head, rates = (tokens, heads), key if per_key else 1
    gates = [between(0, 1, *each_head), between(-0.7, 0, heads, rates)]
    if name == GATED_DELTA_RULE:
        gates = [between(-0.5, 0, *each_head, rates), between(0, 2, *each_head)]
    value, state = floats(*each_head, width), floats(SLOTS, heads, width, key)
    return Case(name, *vectors, value, *gates, state, rows(count), **options)


def wkv(count, tokens, channels):
    key, value = (floats(tokens, channels, scale=scale) for scale in (5, 1))
    decay, bonus, state = between(-2, 0, channels), floats(channels), floats(SLOTS, 3, channels)
    return Case(WKV, key, value, decay, bonus, state, rows(count))


SINGLE = {"precisions": ("float32",)}
CASES = [
    convolution(5, 17, 13, 4),
    convolution(1, 1, 68, 3, biased=False),
    convolution(2, 17, 8, 7, order=(1, 0)),
    scan(GATED_DELTA_RULE, 5, 17, 2, 6, 13, 37, False),
    scan(GATED_DELTA_RULE, 1, 1, 1, 2, 19, 128, False, **SINGLE),
    scan(GATED_DELTA_RULE, 2, 3, 3, 3, 5, 256, True, **SINGLE),
    scan(GATED_DELTA_RULE, 1, 37, 1, 1, 19, 128, False, **SINGLE),
    scan(SELECTIVE_SCAN, 5, 17, 2, 6, 13, 37, False),
    scan(SELECTIVE_SCAN, 2, 19, 1, 131, 1, 16, True, **SINGLE),
    scan(SELECTIVE_SCAN, 2, 3, 1, 5, 1, 1, False, **SINGLE),
    wkv(5, 17, 13),
]
