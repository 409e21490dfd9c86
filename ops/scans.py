"""Running sums, products and extremes along an axis."""

from __future__ import annotations

import functools

from wgtorch.errors import require
from wgtorch.ops.core.dtypes import cast
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.lines import Lines, along_dim, line_length
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, maximum
from wgtorch.ops.core.value import Value
from wgtorch.ops.factories import positions
from wgtorch.ops.pointwise import apply, spelling, where


def scan(graph: Graph, x: Value, name: str) -> Value:
    """Accumulate folded lines with a row of the pointwise table.

    An invocation walks one chunk, starting from a scan of the earlier chunks' totals. Products
    take long chunks, because a chunk's own product may overflow where the running one does not.
    """
    outer, length, inner = x.shape
    chunk = 16_384 if name == "mul" else 128
    chunks = ceil_div(length, chunk)
    expression, fault = spelling(name, x.dtype)

    def launch(inputs: dict[str, Value], count: int, totals: bool) -> Value:
        total = outer * count * inner
        constants = {"TOTAL": total, "LENGTH": length, "INNER": inner, "CHUNKS": count}
        options = {"expression": expression, "totals": totals, "carried": len(inputs) > 1}
        settings = {"CHUNK": chunk, **constants, **options}
        kernel = Kernel("chunks", "scan.wgsl", ceil_div(total, 64), 64, settings, chunk)
        shape = (outer, count if totals else length, inner)
        return graph.launch("scan", [kernel], inputs, shape, x.dtype, fault=fault)

    if largest(chunks) <= 1:
        return launch({"x": x}, chunks, False)
    carries = scan(graph, launch({"x": x}, maximum(chunks - 1, 1), True), name)
    return launch({"x": x, "carries": carries}, chunks, False)


def accumulate(name: str, graph: Graph, x: Value, dim: int) -> Value:
    x = cast(graph, x, graph.result_dtype or ("float32" if x.is_float else "int64"))
    lines = Lines.of(x, dim)
    return lines.unfold(scan(graph, lines.fold(x), name))


@operator("aten.logcumsumexp.default", "Tensor self, int dim", terms=line_length)
def log_cumulative_sum_exp(graph: Graph, x: Value, dim: int) -> Value:
    require(x.is_float, "logcumsumexp takes floats")
    return accumulate("logaddexp", graph, x, dim)


def running_extreme(name: str, graph: Graph, x: Value, dim: int) -> list[Value]:
    """The extreme so far, and the last place where it stood."""
    lines = Lines.of(x, dim)
    folded = lines.fold(x)
    values = scan(graph, folded, name)
    holds = apply("eq", graph, folded, values)
    holds = apply("logical_or", graph, holds, apply("isnan", graph, folded))
    places = where(graph, holds, positions((folded.shape[1], 1)), 0)
    return [lines.unfold(values), lines.unfold(scan(graph, places, "maximum"))]


for _name, _row in (("cumsum", "add"), ("cumprod", "mul")):
    _register = operator(
        f"aten.{_name}.default",
        "Tensor self, int dim, Ignored dtype",
        traits="relative",
        terms=line_length,
    )
    _register(functools.partial(accumulate, _row))
for _name, _row in (("cummax", "maximum"), ("cummin", "minimum")):
    _register = operator(
        f"aten.{_name}.default", "Tensor self, int dim", traits="exact", along=along_dim
    )
    _register(functools.partial(running_extreme, _row))
