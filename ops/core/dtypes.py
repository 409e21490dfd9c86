"""Type promotion and casts, by torch's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Number, Operand
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import Size
from wgtorch.ops.core.value import DTYPES, Value, working_dtype

OVERFLOW = "an int64 result does not fit the 32 bits in which WebGPU holds it"

_WRAPS = {"bool": "i32(({}) != 0)", "uint8": "({}) & 255", "int8": "(({}) << 24u) >> 24u"}


def dtype_of(operand: Operand) -> str:
    if isinstance(operand, Value):
        return operand.dtype
    return {bool: "bool", int: "int64", Size: "int64"}.get(type(operand), "float32")


def promote(*operands: Operand) -> str:
    """`torch.result_type`: scalars and 0-d tensors count only if they are of a higher kind."""

    def standing(operand: Operand) -> tuple[int, int]:
        kind = {"bool": 0, "float32": 2}.get(dtype_of(operand), 1)
        return kind, min(operand.rank, 1) if isinstance(operand, Value) else -1

    highest = max(map(standing, operands))
    return widest([dtype_of(operand) for operand in operands if standing(operand) == highest])


def widest(dtypes: Sequence[str]) -> str:
    """`torch.promote_types`."""
    dtype = max(dtypes, key=DTYPES.index)
    mixed = dtype == "int8" and "uint8" in dtypes
    require(not mixed, "uint8 with int8 gives int16, which is not supported: cast to int32 first")
    return dtype


def wrapped(expression: str, dtype: str) -> str:
    """An i32 expression, brought into the range of a narrower dtype."""
    return _WRAPS.get(dtype, "{}").format(expression)


def convert(number: Number, dtype: str) -> Number:
    """A number as an element of a tensor of this dtype would hold it."""
    if working_dtype(dtype) == "float32":
        require(isinstance(number, float) or abs(number) < 2**64, "an integer is too large")
        return float(number)
    if dtype == "bool":
        return int(bool(number))
    require(-(2**31) <= number < 2**31, f"the integer {number} does not fit in 32 bits")
    return int(np.array(int(number)).astype(dtype))


def known(graph: Graph, operand: Operand) -> Number | None:
    """The operand's value, if it is one number that will be written into the shader."""
    if not isinstance(operand, Value):
        return None if isinstance(operand, Size) else operand
    if operand.block.recipe is not None and operand.block.size == 1:
        number: Number = graph.contents(operand.block.whole).item()
        return number
    return None


def cast(graph: Graph, value: Value, dtype: str) -> Value:
    """The value in another dtype. All floats are one dtype here, so nothing is rounded."""
    dtype = working_dtype(dtype)
    if value.dtype == dtype:
        return value
    number = known(graph, value)
    if number is not None and math.isfinite(number) and abs(number) < 2**31:
        return graph.full(value.shape, convert(number, dtype), dtype)
    if dtype == "float32":
        return graph.pointwise("cast", "f32(a)", [value])
    if not value.is_float:
        return graph.pointwise("cast", wrapped("a", dtype), [value], dtype)
    if dtype == "bool":
        return graph.pointwise("cast", "i32(is_nonzero(a))", [value], dtype)
    fault = "a float cast to an integer is NaN, infinite or too large for 32 bits"
    expression = wrapped("checked_truncate(a)", dtype)
    return graph.pointwise("cast", expression, [value], dtype, fault=fault)


def coerce(graph: Graph, operand: Operand, dtype: str) -> Operand:
    """`cast` for a tensor, and `convert` for a number."""
    if isinstance(operand, Size):
        if dtype in ("int32", "int64"):
            return operand
        operand = graph.full((), operand, dtype if working_dtype(dtype) == "float32" else "int64")
    return cast(graph, operand, dtype) if isinstance(operand, Value) else convert(operand, dtype)


def unchanged(torch: Any, x: Any) -> Any:
    """The reference of an operator that only changes how a tensor is stored."""
    return x


def _rounded_by_torch(torch: Any, x: Any, bfloat: bool) -> Any:
    rounded = x.to(torch.bfloat16 if bfloat else torch.float16)
    return rounded.to(torch.promote_types(x.dtype, torch.float32))


OPTIONS = "Ignored dtype, Ignored layout, Ignored device, Ignored pin_memory"


@operator(
    "aten._to_copy.default",
    f"Tensor self, {OPTIONS}, Ignored non_blocking, Ignored format",
    traits="moves",
)
@operator(
    "dim_order_ops._to_dim_order_copy.default",
    f"Tensor self, {OPTIONS}, Ignored non_blocking, Ignored dim_order",
    traits="moves",
    reference=unchanged,
)
def to_copy(graph: Graph, x: Value) -> Value:
    result = cast(graph, x, graph.result_dtype or x.dtype)
    if graph.result_dtype == "float16":
        # Storage alone would not round: the result may be fused away, or kept in f32.
        # What would round to infinity is left as it is, for its store to report.
        return graph.pointwise("cast", "select(round_to_half(a), a, abs(a) > 65504.0)", [result])
    return result


@operator(
    "wgtorch.round_to_half.default",
    "Tensor x, bool bfloat",
    traits="rounds",
    reference=_rounded_by_torch,
)
def round_to_half(graph: Graph, x: Value, bfloat: bool) -> Value:
    expression = "round_to_bfloat(a)" if bfloat else "round_to_half(a)"
    return graph.pointwise("round", expression, [cast(graph, x, "float32")])


@operator(
    "aten.copy.default",
    "Tensor self, Tensor src, Ignored non_blocking",
    traits="moves",
    # torch's own has no derivative, which fp16 and quantising need to find sensitive tensors.
    reference=lambda torch, x, source: source.to(x.dtype).expand(x.shape).contiguous(),
)
def copy(graph: Graph, x: Value, source: Value) -> Value:
    return cast(graph, source, x.dtype).expand(x.shape)
