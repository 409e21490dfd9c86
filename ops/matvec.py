"""Products with a weight that has a row for each column of the result.

That is how a matrix-vector kernel wants its weight, and how a quantised one is stored. With many
rows of A, the staged tiles of the matrix-product core read the same array.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from wgtorch.ops.core.graph import Graph, Kernel, Pointwise
from wgtorch.ops.core.value import Value
from wgtorch.ops.gemm import Problem, of_call
from wgtorch.ops.matvec_kernels import Teams, chunk_of, chunks_of, ranked

MOST_NORMED = 2**19
"""Weights for each core. With more, each team's own RMS norm costs more than a dispatch for it."""


def described(
    graph: Graph, a: Value, weight: Mapping[str, Value], n: int, bits: int
) -> tuple[Problem, dict[str, Any]]:
    """The problem, and the constants of its kernels."""
    row_bits = bits or (16 if weight["b"].block.half else 32)
    problem = of_call(graph, Problem(1, a.shape[1], n, a.shape[2], row_bits=row_bits))
    group = weight["words"].shape[1] * 32 // bits // weight["scales"].shape[1] if bits else 0
    constants = {**problem.constants, "bits": bits, "group": group}
    return problem, constants | {"N": n, "CHUNKS": chunks_of(problem), "chunk": chunk_of(problem)}


@dataclass(frozen=True)
class RmsNorm:
    """The origin of rows that are those of `x`, each over its root mean square."""

    x: Value
    eps: float


@dataclass(frozen=True)
class _Product:
    a: Value
    weight: Mapping[str, Value]
    n: int
    bits: int


def launch(graph: Graph, a: Value, weight: Mapping[str, Value], n: int, bits: int = 0) -> Value:
    """[1, m, k] times the transpose of `b`, or with `bits` of `words` and `scales`."""
    result = _launch(graph, product := _Product(a, weight, n, bits))
    graph.origins[result.block] = product
    return result


def gated(graph: Graph, gate: Value, up: Value) -> Value | None:
    """`gate * up` as one kernel, if they are an activated product and another, of the same row."""
    activation, second = graph.origin(gate), graph.origin(up)
    if not isinstance(activation, Pointwise) or len(activation.operands) != 1:
        return None
    first = graph.origin(activation.reads[0]) if activation.reads else None
    if not (isinstance(first, _Product) and isinstance(second, _Product)):
        return None
    kinds = [{name: part.shape for name, part in each.weight.items()} for each in (first, second)]
    alike = (first.a, first.bits, gate.shape) == (second.a, second.bits, up.shape)
    movable = first.a.shape[1] == 1 and not graph.may_change(first.a)
    if not (alike and kinds[0] == kinds[1] and gate.is_float and movable):
        return None
    ups = {f"{name}_up": part for name, part in second.weight.items()}
    both = replace(first, weight={**first.weight, **ups})
    return _launch(graph, both, activation.expression).reshape(up.shape)


def _launch(graph: Graph, product: _Product, activation: str | None = None) -> Value:
    problem, constants = described(graph, product.a, product.weight, product.n, product.bits)
    weights, inputs = 2 if activation else 1, {"a": product.a, **product.weight}
    small = weights * problem.n * problem.k <= MOST_NORMED * graph.target.cores
    norm, gain = _norm_of(graph, product.a) if problem.m == 1 and small else (None, {})
    if norm:
        inputs |= {"a": norm.x.reshape(product.a.shape), **gain}
    constants |= {"activation": activation, "eps": norm and norm.eps, "gain": bool(gain)}

    def kernels() -> list[Kernel]:
        typical = replace(problem, m=graph.typical(problem.m))
        half = product.a.located().block.half
        return [
            Kernel(
                name,
                "matvec.wgsl" if isinstance(tile, Teams) else "matmul.wgsl",
                tile.groups(problem),
                tile.threads,
                {**constants, "tile": tile},
                tile.trips(problem),
            )
            for name, tile in ranked(graph.target, typical, weights, bool(norm), half)
        ]

    family, shape = "quantized" if product.bits else "matmul", (1, problem.m, problem.n)
    return graph.launch(family, kernels, inputs, shape, flops=weights * problem.flops)


def _norm_of(graph: Graph, a: Value) -> tuple[RmsNorm | None, dict[str, Value]]:
    """The norm that made one row, if one did, and any gain that its result was multiplied by."""
    made = graph.origin(a)
    choices: list[tuple[object, dict[str, Value]]] = [(made, {})]
    if isinstance(made, Pointwise) and made.expression == "a * b" and len(made.reads) == 2:
        pairs = (made.reads, made.reads[::-1])
        choices = [(graph.origin(x), {"gain": gain.reshape(a.shape)}) for x, gain in pairs]
    for norm, gain in choices:
        if not isinstance(norm, RmsNorm) or any(map(graph.may_change, (norm.x, *gain.values()))):
            continue
        if norm.x.shape == a.shape[1:]:
            return norm, gain
    return None, {}
