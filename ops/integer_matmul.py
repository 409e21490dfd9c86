"""Matrix products of integers, which are exact. The float core does not take them."""

from __future__ import annotations

import math
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.dtypes import OVERFLOW, wrapped
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import largest
from wgtorch.ops.core.value import INTEGERS, Value
from wgtorch.ops.pointwise import apply

RUN = 2**14
"""The terms that one launch adds up."""

_KERNEL = """
fn element(batch: i32, row: i32, column: i32) -> i32 {
  var total = 0;
  for (var k = START; k < min(START + RUN, DEPTH); k++) {
    let a = load_a(batch, row, k);
    let b = load_b(batch, k, column);
    total = {{ "checked_add(total, checked_multiply(a, b))" if checked else "total + a * b" }};
  }
  return {{ result }};
}
"""


def in_torch(torch: Any, a: Any, b: Any) -> Any:
    return a @ b


@operator(
    "wgtorch.integer_matmul.default", "Tensor a, Tensor b", traits="exact", reference=in_torch
)
def integer_matmul(graph: Graph, a: Value, b: Value) -> Value:
    fits = a.rank == b.rank >= 2 and b.shape[:-1] == (*a.shape[:-2], a.shape[-1])
    require(fits, f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    require(a.dtype == b.dtype in INTEGERS, f"expected one integer dtype: {a.dtype}, {b.dtype}")
    batch, (rows, depth), columns = math.prod(a.shape[:-2]), a.shape[-2:], b.shape[-1]
    inputs = {"a": a.reshape((batch, rows, depth)), "b": b.reshape((batch, depth, columns))}
    shape, fault = (batch, rows, columns), OVERFLOW if a.dtype == "int64" else None
    constants = {"RUN": RUN, "DEPTH": depth, "checked": fault, "result": wrapped("total", a.dtype)}
    total = graph.full(shape, 0, a.dtype)
    for start in range(0, largest(depth), RUN):
        kernel = each("direct", _KERNEL, shape, RUN, START=start, **constants)
        part = graph.launch("integer_matmul", [kernel], inputs, shape, a.dtype, fault=fault)
        total = apply("add", graph, total, part) if start else part
    return total.reshape((*a.shape[:-1], columns))
