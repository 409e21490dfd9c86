"""LU and Cholesky factors of small matrices, and triangular systems.

One invocation takes a whole matrix, or one right-hand side. That suits batches of poses,
homographies and covariances. Larger matrices are refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.dtypes import cast
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, minimum
from wgtorch.ops.core.value import Value, broadcast_shape

LARGEST_FACTORED = 32
LARGEST_TRIANGLE = 256


def _terms(a: Value, *others: object) -> int:
    return a.shape[-1] ** 2


def _require_matrices(x: Value, most: float = math.inf, *, square: bool = False) -> None:
    shaped = x.is_float and x.rank >= 2 and (not square or x.shape[-1] == x.shape[-2])
    require(shaped, f"expected {'square ' * square}matrices of floats, not {list(x.shape)}")
    small = max(map(largest, x.shape[-2:])) <= most
    require(small, f"matrices may be at most {most} by {most} here, not {list(x.shape[-2:])}")


def _stacked(x: Value, batch: Sequence[int]) -> Value:
    return x.expand((*batch, *x.shape[-2:])).reshape((math.prod(batch), *x.shape[-2:]))


def _launch(
    graph: Graph, step: str, inputs: Mapping[str, Value], shape: Sequence[int], **constants: Any
) -> Value:
    """Each invocation fills the last axis of the result, and has that much memory of its own."""
    tasks, room = math.prod(shape[:-1]), largest(shape[-1]) | 1
    threads = min(32, graph.target.workgroup_bytes // (4 * room))
    constants |= {"step": step, "TASKS": tasks, "LENGTH": shape[-1], "ROOM": room}
    kernel = Kernel(step, "factorise.wgsl", ceil_div(tasks, threads), threads, constants, 40_000)
    return graph.launch("factorise", [kernel], inputs, shape)


def _factored(graph: Graph, step: str, a: Value, pivots: int) -> list[Value]:
    """The factors, the pivots, and the number of the first step that failed or else 0."""
    *batch, rows, columns = a.shape
    size, sizes = rows * columns, {"ROWS": rows, "COLUMNS": columns, "PIVOTS": pivots}
    if size == 0:
        shapes = (a.shape, a.dtype), ((*batch, 0), "int32"), (batch, "int32")
        return [graph.full(shape, 0, dtype) for shape, dtype in shapes]
    shape = (math.prod(batch), size + pivots + 1)
    packed = _launch(graph, step, {"a": _stacked(a, batch)}, shape, **sizes)
    counts = cast(graph, packed.narrow(1, size, pivots + 1), "int32")
    return [
        packed.narrow(1, 0, size).reshape(a.shape),
        counts.narrow(1, 0, pivots).reshape((*batch, pivots)),
        counts.narrow(1, pivots, 1).reshape(batch),
    ]


@operator(
    "aten.linalg_lu_factor_ex.default",
    "Tensor A, bool pivot=True, bool check_errors=False",
    terms=_terms,
)
def lu_factor(graph: Graph, a: Value, pivot: bool, check_errors: bool) -> list[Value]:
    _require_matrices(a, LARGEST_FACTORED)
    require(pivot, "rows are always pivoted, as they are by torch on the CPU")
    return _factored(graph, "lu", a, minimum(*a.shape[-2:]))


def _cholesky_in_torch(torch: Any, a: Any, upper: bool, check_errors: bool) -> Any:
    """torch leaves a factor that fails unfinished."""
    factor, info = torch.linalg.cholesky_ex(a, upper=upper)
    return factor.masked_fill(info[..., None, None] > 0, math.nan), info


@operator(
    "aten.linalg_cholesky_ex.default",
    "Tensor self, bool upper=False, bool check_errors=False",
    reference=_cholesky_in_torch,
    terms=_terms,
)
def cholesky(graph: Graph, a: Value, upper: bool, check_errors: bool) -> list[Value]:
    _require_matrices(a, LARGEST_FACTORED, square=True)
    factor, _, info = _factored(graph, "cholesky", a.move_axis(-1, -2) if upper else a, 0)
    return [factor.move_axis(-1, -2) if upper else factor, info]


@operator(
    "aten.linalg_solve_triangular.default",
    "Tensor self, Tensor B, bool upper, bool left=True, bool unitriangular=False",
    terms=_terms,
)
def solve_triangular(
    graph: Graph, a: Value, b: Value, upper: bool, left: bool, unit: bool
) -> Value:
    _require_matrices(a, LARGEST_TRIANGLE, square=True)
    _require_matrices(b)
    # The kernel has each right-hand side in a row.
    a, rows = (a, b.move_axis(-1, -2)) if left else (a.move_axis(-1, -2), b)
    require(a.shape[-1] == rows.shape[-1], f"{list(a.shape)} does not fit {list(b.shape)}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    inputs = {"a": _stacked(a, batch), "b": _stacked(rows, batch)}
    constants = {"SYSTEMS": rows.shape[-2], "UPPER": upper == left, "UNIT": unit}
    solved = _launch(graph, "solve", inputs, inputs["b"].shape, **constants)
    solved = solved.reshape((*batch, *rows.shape[-2:]))
    return solved.move_axis(-1, -2) if left else solved
