"""Operators that make a tensor from numbers. All give constants, so none needs a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.constants import table
from wgtorch.ops.core.dtypes import OPTIONS, cast, convert, dtype_of, promote
from wgtorch.ops.core.graph import Graph, Number
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import ceil_div, largest, maximum, varies
from wgtorch.ops.core.value import FLOATS, Value


def filled(graph: Graph, shape: Sequence[int], number: Number, dtype: str) -> Value:
    """A tensor of one number, which is converted as torch would convert it."""
    if varies(number):
        return cast(graph, graph.full((), number, "int64"), dtype).expand(shape)
    return graph.full(shape, convert(number, dtype), dtype)


def positions(shape: Sequence[int]) -> Value:
    """Each element's own row-major position."""
    return _progression(0, 1, math.prod(shape), "int64").reshape(shape)


def _progression(first: float, stride: float, count: int, dtype: str) -> Value:
    """A count that varies takes the start of a table made for the largest."""
    most = largest(count)
    return table((most,), dtype, lambda: first + stride * np.arange(most)).narrow(0, 0, count)


@operator("aten.full.default", f"int[] size, Scalar fill_value, {OPTIONS}", traits="moves")
def full(graph: Graph, size: Sequence[int], number: Number) -> Value:
    return filled(graph, size, number, graph.result_dtype or dtype_of(number))


@operator("aten.fill.Scalar", "Tensor self, Scalar value", traits="moves")
@operator(
    "aten.full_like.default",
    f"Tensor self, Scalar fill_value, {OPTIONS}, Ignored format",
    traits="moves",
)
def full_like(graph: Graph, x: Value, number: Number) -> Value:
    return filled(graph, x.shape, number, graph.result_dtype or x.dtype)


@operator("aten.scalar_tensor.default", f"Scalar s, {OPTIONS}", traits="moves")
def scalar_tensor(graph: Graph, number: Number) -> Value:
    return filled(graph, (), number, graph.result_dtype or "float32")


def _filled_by_torch(number: float, torch: Any, size: Sequence[int]) -> Any:
    """Any contents are right for an empty tensor. Zeros keep a report the same from run to run."""
    return torch.full(size, number)


for _name, _number, _signature in (
    ("aten.zeros.default", 0.0, f"int[] size, {OPTIONS}"),
    ("aten.ones.default", 1.0, f"int[] size, {OPTIONS}"),
    ("aten.empty.memory_format", 0.0, f"int[] size, {OPTIONS}, Ignored memory_format"),
    ("aten.empty_strided.default", 0.0, f"int[] size, Ignored stride, {OPTIONS}"),
    ("dim_order_ops._empty_dim_order.default", 0.0, f"int[] size, {OPTIONS}, Ignored dim_order"),
):
    _register = operator(_name, _signature, reference=functools.partial(_filled_by_torch, _number))
    _register(functools.partial(full, number=_number))


@operator("aten.arange.start_step", f"Scalar start, Scalar end, Scalar step=1, {OPTIONS}")
def arange(graph: Graph, start: Number, end: Number, step: Number) -> Value:
    dtype = graph.result_dtype or promote(start, end, step)
    if varies(start, end):
        return _sized_range(graph, start, end, step, dtype)
    first, last, stride = (convert(number, "float32") for number in (start, end, step))
    steps = (last - first) / stride if stride and math.isfinite(stride) else math.nan
    require(0 <= steps < 2**31 and dtype != "bool", f"cannot count from {start} to {end} by {step}")
    count = math.ceil(steps)
    if dtype not in FLOATS:
        require(first % 1 == stride % 1 == 0, "integers count in whole steps")
        for number in (first, first + max(count - 1, 0) * stride):
            convert(number, dtype)
    return _progression(first, stride, count, dtype)


def _sized_range(graph: Graph, start: Any, end: Any, step: Any, dtype: str) -> Value:
    whole = not varies(step) and step % 1 == 0 and step and dtype in ("int32", "int64", *FLOATS)
    require(whole, f"cannot count from {start} to {end} by {step} in {dtype}")
    count = maximum(ceil_div((end - start) * (1 if step > 0 else -1), abs(int(step))), 0)
    if not varies(start):
        return _progression(start, step, count, dtype)
    steps = _progression(0, step, count, "int64")
    return cast(graph, graph.pointwise("add", "a + b", [steps, start], "int64"), dtype)


@operator("aten.arange.default", f"Scalar end, {OPTIONS}")
def arange_from_zero(graph: Graph, end: Number) -> Value:
    return arange(graph, 0, end, 1)
