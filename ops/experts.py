"""Linear layers in which each row has a weight of its own, chosen among a few experts.

Only the chosen weights are read. A few rows each take the matrix-vector kernel. Many are sorted by
expert, so that a tile of the matrix-product core reads a weight once for all of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wgtorch.errors import require
from wgtorch.ops import gemm, matvec, matvec_kernels, quantized
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.factories import positions
from wgtorch.ops.indexing import flat_index, out_of_range, require_indices
from wgtorch.ops.matmul import require_floats
from wgtorch.ops.ordering import ranking, search_sorted

LINEAR = "wgtorch.expert_linear.default"


def _by_expert(
    torch: Any, x: Any, experts: Any, shape: Sequence[int], product: Callable[[Any, int], Any]
) -> Any:
    chosen = torch.arange(shape[0], device=x.device)[experts.long()]
    result = x.new_zeros(len(x), shape[1])
    for expert in chosen.unique().tolist():
        result[chosen == expert] = product(x[chosen == expert], expert)
    return result


def linear_in_torch(torch: Any, x: Any, weight: Any, experts: Any) -> Any:
    return _by_expert(torch, x, experts, weight.shape, lambda rows, n: rows @ weight[n].T)


def _quantized_in_torch(
    torch: Any, x: Any, words: Any, scales: Any, experts: Any, bits: int, count: int
) -> Any:
    words, scales = words.unflatten(0, (count, -1)), scales.unflatten(0, (count, -1))

    def product(rows: Any, n: int) -> Any:
        return quantized.linear_in_torch(torch, rows, words[n], scales[n], None, bits)

    return _by_expert(torch, x, experts, words.shape, product)


@operator(
    LINEAR,
    "Tensor input, Tensor weight, Tensor experts",
    traits="relative",
    terms=lambda x, *others: x.shape[-1],
    reference=linear_in_torch,
)
def expert_linear(graph: Graph, x: Value, weight: Value, experts: Value) -> Value:
    """Row m of the result is `weight[experts[m]] @ x[m]`."""
    require_floats(weight)
    fits = weight.rank == 3 and weight.shape[2:] == x.shape[1:] and weight.size
    require(fits, f"cannot apply weights of {list(weight.shape)} to {list(x.shape)}")
    require(not varies(*weight.shape), f"the shape of weights of {list(weight.shape)} cannot vary")
    runs = [weight]
    if weight.is_constant:
        runs = [gemm.padded(graph, run, 2) for run in graph.constants.cut(weight, 1)]
    return _products(graph, x, experts, [{"b": run} for run in runs], 0)


@operator(
    quantized.EXPERT_LINEAR,
    "Tensor input, Tensor words, Tensor scales, Tensor experts, int bits, int count",
    traits="relative",
    terms=lambda x, *others: x.shape[-1],
    reference=_quantized_in_torch,
)
def quantized_expert_linear(
    graph: Graph, x: Value, words: Value, scales: Value, experts: Value, bits: int, count: int
) -> Value:
    """The rows of the `count` experts' weights follow one another."""
    require(x.rank == 2, f"the input must be a matrix, not {list(x.shape)}")
    quantized.checked_group(words, scales, bits, x.shape[1])
    even = not varies(count) and count > 0 and words.shape[0] % count == 0
    require(even, f"{words.shape[0]} rows cannot be shared among {count} experts")
    words, scales = (part.reshape((count, -1, part.shape[1])) for part in (words, scales))
    return _products(graph, x, experts, quantized.pieces_of(graph, words, scales, 1), bits)


def _products(
    graph: Graph, x: Value, experts: Value, pieces: Sequence[Mapping[str, Value]], bits: int
) -> Value:
    """Each piece has some of the rows of every expert, and gives those columns of the result."""
    require_floats(x)
    require(experts.shape == x.shape[:1], f"{list(experts.shape)} is not an expert for each row")
    shapes = [next(iter(piece.values())).shape for piece in pieces]
    rows, count = x.shape[0], shapes[0][0]
    require_indices(experts, count)
    if rows == 0:
        return graph.full((0, sum(shape[1] for shape in shapes)), 0.0, "float32")
    inputs = {"a": x.reshape((1, *x.shape)), "experts": experts}
    if largest(rows) > count:
        keys = flat_index(graph, [count], [experts], negative=True)
        order = ranking(graph, keys.reshape((1, rows, 1)), rows, False).reshape([rows])
        starts = search_sorted(graph, keys, positions([count + 1]), True, False, None, order)
        inputs |= {"order": order, "starts": starts}
    products = [
        _launch(graph, inputs, piece, count, shape[1], bits)
        for piece, shape in zip(pieces, shapes, strict=True)
    ]
    return graph.concatenate([product.reshape(product.shape[1:]) for product in products], 1)


def _launch(
    graph: Graph,
    inputs: Mapping[str, Value],
    piece: Mapping[str, Value],
    count: int,
    n: int,
    bits: int,
) -> Value:
    weight = {name: part.reshape((count * n, part.shape[2])) for name, part in piece.items()}
    problem, constants = matvec.described(graph, inputs["a"], weight, n, bits)
    constants["EXPERTS"] = count

    def kernel(
        name: str, template: str, tile: matvec_kernels.Teams | gemm.AnyTile, groups: int
    ) -> Kernel:
        trips = tile.trips(problem) + count.bit_length() + 1
        return Kernel(name, template, groups, tile.threads, {**constants, "tile": tile}, trips)

    def kernels() -> list[Kernel]:
        target, rows = graph.target, graph.typical(problem.m)
        # Rows that share no weight are as much work as one row with all of their columns.
        alone = [
            kernel(name, "matvec.wgsl", tile, tile.groups(problem))
            for name, tile in matvec_kernels.ranked(target, replace(problem, m=1, n=rows * n))
        ]
        if "order" not in inputs:
            return alone
        shared = replace(problem, batch=min(count, rows), m=max(ceil_div(rows, count), 8))
        tiles = gemm.ranked(shared, target.software, target.cores, target.workgroup_bytes)
        together = [
            kernel(name, "experts.wgsl", tile, _tiles(tile, problem, count)) for name, tile in tiles
        ]
        few = target.software or rows <= matvec_kernels.FEW_ROWS * count // 2
        return alone + together if few else together + alone

    shape, fault = (1, problem.m, n), out_of_range(count)
    return graph.launch(
        "experts", kernels, {**inputs, **weight}, shape, flops=problem.flops, fault=fault
    )


def _tiles(tile: gemm.AnyTile, problem: gemm.Problem, count: int) -> int:
    """Each expert may leave one tile partly empty."""
    return (problem.m // tile.height + count) * ceil_div(problem.vectors, tile.width)
