"""Gated delta rules and Mamba's selective scan: recurrences whose state is a matrix for each head.

Each token decays the matrix, adds its key times a value, and reads it with its query.
ops/slots.py explains `state` and `rows`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.ops import slots
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.gemm import MOST_MEMORY
from wgtorch.ops.matmul import require_floats

GATED_DELTA_RULE = "wgtorch.gated_delta_rule.default"
SELECTIVE_SCAN = "wgtorch.selective_scan.default"
MAX_KEY = 512
"""The longest key, which Mamba calls its state size. A workgroup holds a token's key and query."""

_EPSILON = 1e-6
_THREADS, _CHUNKS, _AT_ONCE = 128, (16, 8, 4, 2, 1), 4
_RECOMPUTED = 32
"""Gradients keep one state for this many tokens. One for each would be gigabytes for a prompt."""


def _scan_in_torch(
    torch: Any, step: Callable[..., Any], tokens: Sequence[Any], state: Any, rows: Any
) -> Any:
    """`step` takes the state and a token of each tensor, and gives the next state and an output."""

    def stretch(matrix: Any, *tensors: Any) -> Any:
        outputs = []
        for token in zip(*tensors, strict=True):
            matrix, output = step(matrix, *token)
            outputs.append(output)
        return matrix, torch.stack(outputs)

    def run(matrix: Any, *own: Any) -> Any:
        pieces = []
        for tensors in zip(*(each.split(_RECOMPUTED) for each in own), strict=True):
            if torch.is_grad_enabled() and any(each.requires_grad for each in (matrix, *tensors)):
                checkpoint = torch.utils.checkpoint.checkpoint
                matrix, piece = checkpoint(stretch, matrix, *tensors, use_reentrant=False)
            else:
                matrix, piece = stretch(matrix, *tensors)
            pieces.append(piece)
        return torch.cat(pieces), matrix

    return slots.each_row_in_torch(torch, run, tokens, state, rows)


def delta_rule_in_torch(
    torch: Any, query: Any, key: Any, value: Any, decay: Any, beta: Any, state: Any, rows: Any
) -> Any:
    def unit(x: Any) -> Any:
        x = x * (x.square().sum(-1, keepdim=True) + _EPSILON).rsqrt()
        return x.repeat_interleave(value.shape[1] // x.shape[1], 1)

    def step(matrix: Any, value: Any, query: Any, key: Any, decay: Any, beta: Any) -> Any:
        matrix = matrix * decay.exp()[:, None]
        error = value - (matrix @ key[..., None])[..., 0]
        matrix = matrix + (beta * error)[..., None] * key[:, None]
        return matrix, (matrix @ query[..., None])[..., 0]

    tokens = value, unit(query) * key.shape[2] ** -0.5, unit(key), decay, beta[..., None]
    return _scan_in_torch(torch, step, tokens, state, rows)


def selective_scan_in_torch(
    torch: Any, query: Any, key: Any, value: Any, dt: Any, rate: Any, state: Any, rows: Any
) -> Any:
    def step(matrix: Any, value: Any, query: Any, key: Any, dt: Any) -> Any:
        query, key = (x.repeat_interleave(len(rate) // len(x), 0) for x in (query, key))
        matrix = matrix * (dt * rate).exp()[:, None] + value[..., None] * key[:, None]
        return matrix, (matrix * query[:, None]).sum(-1)

    return _scan_in_torch(torch, step, (value, query, key, dt[..., None]), state, rows)


def _terms(query: Value, *others: object) -> int:
    """A decay that is rounded one way at every token adds up in line, and not in quadrature."""
    return query.shape[0] * (query.shape[0] + query.shape[2])


@operator(
    GATED_DELTA_RULE,
    "Tensor query, Tensor key, Tensor value, Tensor decay, Tensor beta, Tensor state, Tensor rows",
    traits="relative",
    terms=_terms,
    reference=delta_rule_in_torch,
)
def gated_delta_rule(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    decay: Value,
    beta: Value,
    state: Value,
    rows: Value,
) -> list[Value]:
    """`S *= exp(decay); S += beta * (value - S @ key) ⊗ key; S @ query / √K`, and the next state.

    `query` and `key` are [tokens, groups, K], and are scaled to unit length. `value` is [tokens,
    heads, V], `decay` [tokens, heads, 1 or K], `beta` [tokens, heads], and the state
    [slots, heads, V, K].
    """
    _require_heads(query, key, value, state, rows)
    require_floats(decay, beta)
    per_key, each_head = decay.shape[-1:] != (1,), value.shape[:2]
    slots.require_shapes(
        decay=(decay, (*each_head, key.shape[2] if per_key else 1)), beta=(beta, each_head)
    )
    inputs = {"query": query, "key": key, "value": value, "decay": decay, "beta": beta}
    settings = {"delta": True, "per_key": per_key, "SCALE": key.shape[2] ** -0.5}
    gates = ("beta",) if per_key else ("beta", "decay")
    return _scan(graph, "delta_rule", inputs, state, rows, settings, gates)


@operator(
    SELECTIVE_SCAN,
    "Tensor query, Tensor key, Tensor value, Tensor dt, Tensor rate, Tensor state, Tensor rows",
    traits="relative",
    terms=_terms,
    reference=selective_scan_in_torch,
)
def selective_scan(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    dt: Value,
    rate: Value,
    state: Value,
    rows: Value,
) -> list[Value]:
    """`S = S * exp(dt * rate) + value ⊗ key; S @ query`, and the next state.

    In Mamba's letters, `query`, `key`, `value` and `rate` are C, B, `dt * x` and A. `query` and
    `key` are [tokens, groups, K], `value` [tokens, heads, V], `dt` [tokens, heads], and the
    state [slots, heads, V, K]. `rate` is [heads, 1] for Mamba-2, and [heads, K] for Mamba, whose
    every channel is a head.
    """
    _require_heads(query, key, value, state, rows)
    require_floats(dt, rate)
    (tokens, heads, width), (groups, length) = value.shape, key.shape[1:]
    per_key = rate.shape[-1:] != (1,)
    slots.require_shapes(dt=(dt, value.shape[:2]), rate=(rate, (heads, length if per_key else 1)))
    # The heads that share a key are one wide head to the kernel.
    columns = heads // groups * width
    joined = value.reshape((tokens, groups, columns))
    inputs = {"query": query, "key": key, "value": joined, "dt": dt, "rate": rate}
    matrices = state.reshape((state.shape[0], groups, columns, length))
    settings = {"delta": False, "per_key": per_key, "WIDTH": width}
    result, after = _scan(graph, "selective_scan", inputs, matrices, rows, settings, ("value",))
    return [result.reshape(value.shape), after.reshape(state.shape)]


def _require_heads(query: Value, key: Value, value: Value, state: Value, rows: Value) -> None:
    require_floats(query, key, value, state)
    require(key.rank == value.rank == 3, "the key and the value must have rank 3")
    (tokens, heads, width), (groups, length) = value.shape, key.shape[1:]
    require(not varies(heads, width, groups, length), "only the number of tokens may vary")
    require(0 < length <= MAX_KEY, f"its keys have {length} elements, and may have 1 to {MAX_KEY}")
    require(value.size > 0, "it needs a token or more")
    require(groups > 0 and heads % groups == 0, f"{heads} heads make no {groups} groups")
    slots.require_shapes(query=(query, key.shape), key=(key, (tokens, groups, length)))
    slots.require_slots(state, rows, (heads, width, length))


def _scan(
    graph: Graph,
    family: str,
    inputs: Mapping[str, Value],
    state: Value,
    rows: Value,
    settings: Mapping[str, Any],
    staged: Sequence[str],
) -> list[Value]:
    """`staged` are the inputs that may be computed as the kernel loads them."""
    query, key, value = (inputs[name] for name in ("query", "key", "value"))
    if query.block is not key.block:  # One binding for both leaves one for the status.
        both = graph.concatenate([query, key], 2)
        query, key = (both.narrow(2, n * key.shape[2], key.shape[2]) for n in range(2))
    (tokens, heads, columns), (groups, length) = value.shape, key.shape[1:]
    sizes = {"TOKENS": tokens, "HEADS": heads, "COLUMNS": columns, "KEY": length}
    constants = {**sizes, "SHARING": heads // groups, "EPSILON": _EPSILON}
    vectors, tables = ceil_div(length, 4), 2 + (settings["delta"] and settings["per_key"])

    def kernel(team: int, at_once: int) -> Kernel | None:
        own, teams = ceil_div(vectors, team), min(_THREADS // team, max(_power(columns), 8))
        threads, tiles = team * teams, ceil_div(columns, teams)
        token_bytes = 16 * tables * own * team + 4 * threads + 8 * teams + 32
        room = min(graph.target.workgroup_bytes, MOST_MEMORY) - 16 * team
        room = (room - 8 * at_once * (threads + teams)) // token_bytes
        # Room for more tokens than a row has would cost occupancy.
        chunk = next(n for n in _CHUNKS if n <= min(room, teams, largest(tokens), max(usual(), 4)))
        if chunk < at_once:
            return None
        layout = {"TEAM": team, "TEAMS": teams, "OWN": own, "TILES": tiles, "CHUNK": chunk}
        trips = ceil_div(tokens, chunk) * (4 * chunk + 4)
        given = {**constants, **layout, **settings, "AT_ONCE": at_once}
        count = rows.shape[0] * heads * tiles
        name = f"{'chunked' if at_once > 1 else 'team'}-{team}"
        return Kernel(name, "linear_attention.wgsl", count, threads, given, trips)

    def usual() -> int:
        return ceil_div(graph.typical(tokens), graph.typical(rows.shape[0]))

    def kernels() -> list[Kernel]:
        teams = dict.fromkeys(min(_power(ceil_div(vectors, own)), 32) for own in (4, 2))
        counts = [1, _AT_ONCE] if settings["delta"] and not settings["per_key"] else [1]
        counts.sort(reverse=usual() >= _AT_ONCE)
        return [each for n in counts for team in teams if (each := kernel(team, n))]

    return graph.launch_with_state(
        family,
        kernels,
        {**inputs, "query": query, "key": key, "rows": rows},
        state,
        value.shape,
        flops=(7 if settings["delta"] else 5) * value.size * length,
        rereads=dict.fromkeys(staged, 1),
        loads_once=True,
    )


def _power(count: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << (count - 1).bit_length()
