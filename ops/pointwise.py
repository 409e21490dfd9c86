"""Pointwise operators. Most are one row of `TABLE`, which serves them alone and in epilogues."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.dtypes import OVERFLOW, cast, coerce, convert, known, promote, wrapped
from wgtorch.ops.core.graph import Graph, Number, Operand
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.factories import filled

__all__ = ["apply", "cast", "clamp", "spelling", "where"]


@dataclass(frozen=True)
class Row:
    """WGSL expressions of `a`, `b`, `c`..., which have all been promoted to one dtype.

    With no `integers`, integers are promoted to floats; with no `floats`, floats are refused.
    `int64` replaces `integers` where 32 bits may not hold the result. A `test` gives a bool.
    `overloads` are the ATen overloads, which all have this `signature` and these `traits`.
    """

    signature: str
    floats: str | None
    integers: str | None = None
    int64: str | None = None
    overloads: str = "default"
    test: bool = False
    fault: str | None = None
    traits: str = ""


_ONE = "Tensor self"
_TWO = "Operand self, Operand other"
_BOTH = "Tensor Scalar"
_ZERO_DIVISOR = "an integer was divided by zero, or the quotient does not fit in 32 bits"


def _comparison(symbol: str) -> Row:
    floats = f"neither_nan(a, b) & (a {symbol} b)"
    return Row(_TWO, floats, f"a {symbol} b", overloads=_BOTH, test=True, traits="exact")


def _logic(symbol: str) -> Row:
    floats = f"is_nonzero(a) {symbol} is_nonzero(b)"
    return Row(_TWO, floats, f"(a != 0) {symbol} (b != 0)", test=True)


def _division(floats: str, integers: str, overloads: str) -> Row:
    return Row(_TWO, floats, integers, overloads=overloads, fault=_ZERO_DIVISOR)


TABLE: dict[str, Row] = {
    # Arithmetic. Rows without overloads are reached through the functions below.
    "add": Row(_TWO, "a + b", "a + b", "checked_add(a, b)", ""),
    "sub": Row(_TWO, "a - b", "a - b", "checked_subtract(a, b)", ""),
    "mul": Row(_TWO, "a * b", "a * b", "checked_multiply(a, b)", _BOTH, traits="relative"),
    "div": Row(_TWO, "divide(a, b)", overloads=_BOTH, traits="relative homogeneous"),
    "pow": Row(_TWO, "power(a, b)", "integer_power(a, b)", "checked_power(a, b)", ""),
    "floor_divide": _division(
        "floored_quotient(a, b)", "floored_integer_quotient(a, b)", "default"
    ),
    "trunc_divide": _division("trunc(divide(a, b))", "integer_quotient(a, b)", ""),
    "remainder": _division(
        "floored_remainder(a, b)", "floored_integer_remainder(a, b)", f"{_BOTH} Scalar_Tensor"
    ),
    "fmod": _division("truncated_remainder(a, b)", "integer_remainder(a, b)", _BOTH),
    "neg": Row(_ONE, "-a", "-a", "checked_subtract(0, a)", traits="exact homogeneous"),
    "abs": Row(
        _ONE, "abs(a)", "abs(a)", "checked_multiply(a, sign(a))", traits="exact homogeneous"
    ),
    "sign": Row(
        _ONE, "select(f32(a > 0.0) - f32(a < 0.0), 0.0, is_nan(a))", "sign(a)", traits="rounds"
    ),
    "reciprocal": Row(_ONE, "divide(1.0, a)", traits="relative"),
    "maximum": Row(_TWO, "maximum(a, b)", "max(a, b)", traits="exact"),
    "minimum": Row(_TWO, "minimum(a, b)", "min(a, b)", traits="exact"),
    "fmax": Row(
        _TWO, "select(select(max(a, b), a, is_nan(b)), b, is_nan(a))", "max(a, b)", traits="exact"
    ),
    "fmin": Row(
        _TWO, "select(select(min(a, b), a, is_nan(b)), b, is_nan(a))", "min(a, b)", traits="exact"
    ),
    "copysign": Row(_TWO, "copy_sign(a, b)", overloads=_BOTH, traits="exact"),
    "hypot": Row(_TWO, "hypotenuse(a, b)"),
    "floor": Row(_ONE, "floor(a)", "a", traits="rounds"),
    "ceil": Row(_ONE, "ceil(a)", "a", traits="rounds"),
    "trunc": Row(_ONE, "trunc(a)", "a", traits="rounds"),
    "round": Row(_ONE, "round(a)", "a", traits="rounds"),
    # Elementary functions.
    "sqrt": Row(_ONE, "square_root(a)", traits="relative"),
    "rsqrt": Row(_ONE, "inverse_root(a)", traits="relative"),
    "exp": Row(_ONE, "exponential(a)", traits="relative"),
    "exp2": Row(_ONE, "keep_nan(a, exp2(a))"),
    "expm1": Row(_ONE, "exp_minus_one(a)"),
    "log": Row(_ONE, "logarithm(a)"),
    "log2": Row(_ONE, "log_two(a)"),
    "log10": Row(_ONE, "scaled_log(a, 0.3010299956639812, 0.4342944819032518)"),
    "log1p": Row(_ONE, "log_one_plus(a)"),
    "logaddexp": Row(_TWO, "log_add_exp(a, b)"),
    "sin": Row(_ONE, "sine(a)", traits="trigonometric"),
    "cos": Row(_ONE, "cosine(a)", traits="trigonometric"),
    "tan": Row(_ONE, "sine(a) / cosine(a)", traits="trigonometric"),
    "asin": Row(_ONE, "angle(a, other_side(a))", traits="trigonometric"),
    "acos": Row(_ONE, "angle(other_side(a), a)", traits="trigonometric"),
    "atan": Row(_ONE, "angle(a, 1.0)", traits="trigonometric"),
    "atan2": Row(_TWO, "angle(a, b)", traits="trigonometric"),
    "sinh": Row(_ONE, "hyperbolic_sine(a)"),
    "cosh": Row(_ONE, "hyperbolic_cosine(a)"),
    "tanh": Row(_ONE, "hyperbolic_tangent(a)"),
    "asinh": Row(_ONE, "area_sine(a)"),
    "acosh": Row(_ONE, "area_cosine(a)"),
    "atanh": Row(_ONE, "area_tangent(a)"),
    "erf": Row(_ONE, "error_function(a)"),
    "erfc": Row(_ONE, "error_complement(a)"),
    "erfinv": Row(_ONE, "inverse_error_function(a)"),
    # Special functions.
    "lgamma": Row(_ONE, "log_gamma(a)"),
    "digamma": Row(_ONE, "digamma(a)"),
    "special_zeta": Row(_TWO, "zeta(a, b)", overloads="default self_scalar other_scalar"),
    "special_erfcx": Row(_ONE, "scaled_error_complement(a)"),
    "special_ndtri": Row(_ONE, "normal_quantile(a)"),
    "special_i0e": Row(_ONE, "scaled_bessel(a, 0.0)"),
    "special_i1e": Row(_ONE, "scaled_bessel(a, 1.0)"),
    # Activations.
    "relu": Row(_ONE, "relu(a)", "max(a, 0)", traits="exact homogeneous"),
    "sigmoid": Row(_ONE, "sigmoid(a)"),
    "silu": Row(_ONE, "silu(a)"),
    "hardsigmoid": Row(_ONE, "keep_nan(a, hard_gate(a))"),
    "hardswish": Row(_ONE, "a * hard_gate(a)"),
    "mish": Row(_ONE, "a * hyperbolic_tangent(softplus(a))"),
    "leaky_relu": Row(
        f"{_ONE}, Scalar negative_slope=0.01",
        "select(a * b, a, a > 0.0)",
        traits="relative homogeneous",
    ),
    "_prelu_kernel": Row(
        f"{_ONE}, Tensor weight", "select(a * b, a, a > 0.0)", traits="relative homogeneous"
    ),
    "elu": Row(
        f"{_ONE}, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1",
        "c * select(b * exp_minus_one(a * d), a, a > 0.0)",
    ),
    "softplus": Row(
        f"{_ONE}, Scalar beta=1, Scalar threshold=20", "select(softplus(a * b) / b, a, a * b > c)"
    ),
    "hardshrink": Row(
        f"{_ONE}, Scalar lambd=0.5", "keep_nan(a, select(a, 0.0, abs(a) <= b))", traits="exact"
    ),
    # Comparisons and logic.
    "eq": _comparison("=="),
    "ne": Row(
        _TWO, "!neither_nan(a, b) | (a != b)", "a != b", overloads=_BOTH, test=True, traits="exact"
    ),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "isnan": Row(_ONE, "is_nan(a)", "false", test=True, traits="exact"),
    "isinf": Row(_ONE, "is_infinite(a)", "false", test=True, traits="exact"),
    "signbit": Row(_ONE, "has_sign_bit(a)", "a < 0", test=True),
    "logical_not": Row(_ONE, "!is_nonzero(a)", "a == 0", test=True),
    "logical_and": _logic("&"),
    "logical_or": _logic("|"),
    "logical_xor": _logic("!="),
    "bitwise_not": Row(_ONE, None, "~a", overloads=""),
    "bitwise_and": Row(_TWO, None, "a & b", overloads=_BOTH),
    "bitwise_or": Row(_TWO, None, "a | b", overloads=_BOTH),
    "bitwise_xor": Row(_TWO, None, "a ^ b", overloads=_BOTH),
    "bitwise_left_shift": Row(
        _TWO, None, "shift_left(a, b)", "checked_shift_left(a, b)", "Tensor Tensor_Scalar"
    ),
    "bitwise_right_shift": Row(_TWO, None, "shift_right(a, b)", overloads="Tensor Tensor_Scalar"),
}


def apply(name: str, graph: Graph, *operands: Operand) -> Value:
    """Apply a row of the table to tensors and numbers, with broadcasting and type promotion."""
    row = TABLE[name]
    dtype = promote(*operands) if row.integers else "float32"
    arguments = [coerce(graph, operand, dtype) for operand in operands]
    expression, fault = spelling(name, dtype)
    if dtype == "float32":
        expression = _unfoldable(name, graph, arguments) or expression
    return graph.pointwise(name, expression, arguments, "bool" if row.test else dtype, fault=fault)


def spelling(name: str, dtype: str) -> tuple[str, str | None]:
    """A row's expression for operands of one dtype, and the fault that it may raise."""
    row = TABLE[name]
    if dtype == "float32":
        expression, fault = row.floats, None
    elif dtype == "int64" and row.int64:
        expression, fault = row.int64, OVERFLOW
    else:
        expression, fault = row.integers, row.fault
    if expression is None:
        raise WgtorchError(f"{name} does not take {dtype} tensors")
    return f"i32({expression})" if row.test else wrapped(expression, dtype), fault


def _unfoldable(name: str, graph: Graph, operands: list[Operand]) -> str | None:
    """Another spelling of `x * 0` and `x - x`, which compilers fold to 0 even when x is NaN."""
    if name == "sub" and operands[0] == operands[1]:
        return "zero_if_finite(a, 0.0)"
    if name == "mul" and 0 in (numbers := [known(graph, operand) for operand in operands]):
        return f"zero_if_finite({'b' if numbers[0] == 0 else 'a'}, a * b)"
    return None


for _name, _row in TABLE.items():
    for _overload in _row.overloads.split():
        operator(f"aten.{_name}.{_overload}", _row.signature, traits=_row.traits)(
            functools.partial(apply, _name)
        )


def _scaled(name: str, graph: Graph, x: Operand, other: Operand, alpha: Number) -> Value:
    if alpha != 1:
        dtype = promote(x, other)
        whole = dtype == "float32" or not isinstance(alpha, float)
        require(whole, "alpha must be an integer when the operands are")
        other, alpha = coerce(graph, other, dtype), convert(alpha, dtype)
        if isinstance(other, Value):
            other = apply("mul", graph, other, graph.full((), alpha, dtype))
        elif varies(other):
            other = other * alpha
        else:
            other = graph.full((), convert(other * alpha, dtype), dtype)
        x = coerce(graph, x, dtype)
    return apply(name, graph, x, other)


for _name in ("add", "sub"):
    for _overload in _BOTH.split():
        _register = operator(
            f"aten.{_name}.{_overload}", f"{_TWO}, Scalar alpha=1", traits="relative"
        )
        _register(functools.partial(_scaled, _name))


@operator("aten.rsub.Scalar", f"{_TWO}, Scalar alpha=1", traits="relative")
def reversed_subtract(graph: Graph, x: Operand, other: Operand, alpha: Number) -> Value:
    return _scaled("sub", graph, other, x, alpha)


@operator("aten.div.Tensor_mode", f"{_TWO}, str? rounding_mode=None", traits="relative")
@operator("aten.div.Scalar_mode", f"{_TWO}, str? rounding_mode=None", traits="relative")
def rounded_divide(graph: Graph, x: Operand, other: Operand, mode: str | None) -> Value:
    names = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}
    require(mode in names, "the rounding mode must be 'floor', 'trunc' or null")
    return apply(names[mode], graph, x, other)


_POWERS: dict[float | None, str] = {
    1: "a",
    2: "a * a",
    3: "a * a * a",
    0.5: "square_root(a)",
    -0.5: "inverse_root(a)",
    -1: "divide(1.0, a)",
}


@operator("aten.pow.Tensor_Tensor", "Operand self, Operand exponent", traits="relative")
@operator("aten.pow.Tensor_Scalar", "Operand self, Operand exponent", traits="relative")
@operator("aten.pow.Scalar", "Operand self, Operand exponent", traits="relative")
def power(graph: Graph, base: Operand, exponent: Operand) -> Value:
    if not isinstance(exponent, Value) and exponent in _POWERS and promote(base) == "float32":
        return graph.pointwise("pow", _POWERS[exponent], [base])
    # A file writes 2.0 as 2, so only the declared dtype shows that integers become floats.
    if graph.result_dtype and graph.result_dtype.startswith("float"):
        base = coerce(graph, base, "float32")
    return apply("pow", graph, base, exponent)


@operator("aten.bitwise_not.default", _ONE)
def bitwise_not(graph: Graph, x: Value) -> Value:
    return apply("logical_not" if x.dtype == "bool" else "bitwise_not", graph, x)


@operator("aten.gelu.default", f"{_ONE}, str approximate='none'")
def gelu(graph: Graph, x: Value, approximate: str) -> Value:
    require(approximate in ("none", "tanh"), "approximate must be 'none' or 'tanh'")
    expression = "gelu(a)" if approximate == "none" else "gelu_tanh(a)"
    return graph.pointwise("gelu", expression, [cast(graph, x, "float32")])


@operator("aten.round.decimals", f"{_ONE}, int decimals")
def round_to_decimals(graph: Graph, x: Value, decimals: int) -> Value:
    require(x.is_float and abs(decimals) <= 38, "only floats round, and to at most 38 decimals")
    expression = "divide(round(a * b), b)" if decimals >= 0 else "round(divide(a, b)) * b"
    return graph.pointwise("round", expression, [x, 10.0 ** abs(decimals)])


@operator("aten.clamp.default", f"{_ONE}, Scalar? min=None, Scalar? max=None", traits="exact")
@operator("aten.clamp.Tensor", f"{_ONE}, Tensor? min=None, Tensor? max=None", traits="exact")
def clamp(graph: Graph, x: Value, low: Operand | None, high: Operand | None) -> Value:
    """`x` held between two bounds, of which either or both may be None. NaN stays NaN."""
    if x.is_float and varies(low, high):
        low, high = (n if n is None else coerce(graph, n, "float32") for n in (low, high))
    bounds = [bound for bound in (low, high) if bound is not None]
    dtype = promote(x, *bounds)
    x = cast(graph, x, dtype)
    if x.is_float and bounds and not any(isinstance(bound, Value) for bound in bounds):
        floor = -math.inf if low is None else coerce(graph, low, dtype)
        ceiling = math.inf if high is None else coerce(graph, high, dtype)
        assert not isinstance(floor, Value) and not isinstance(ceiling, Value)  # noqa: PT018
        if floor == 0 and ceiling > 3.5e38:
            return apply("relu", graph, x)
        if not math.isnan(floor) and not math.isnan(ceiling):
            return graph.pointwise("clamp", "bounded(a, b, c)", [x, floor, ceiling])
    # An integer bound past the 32-bit range, on its own side, holds nothing back.
    if low is not None and not (isinstance(low, int) and low < -(2**31) and not x.is_float):
        x = apply("maximum", graph, x, coerce(graph, low, dtype))
    if high is not None and not (isinstance(high, int) and high >= 2**31 and not x.is_float):
        x = apply("minimum", graph, x, coerce(graph, high, dtype))
    return cast(graph, x, dtype)


@operator("aten.hardtanh.default", f"{_ONE}, Scalar min_val=-1, Scalar max_val=1", traits="exact")
def hardtanh(graph: Graph, x: Value, low: Number, high: Number) -> Value:
    return clamp(graph, x, convert(low, x.dtype), convert(high, x.dtype))


@operator("aten.where.self", "Tensor condition, Operand self, Operand other", traits="moves")
def where(graph: Graph, condition: Value, chosen: Operand, other: Operand) -> Value:
    require(condition.dtype in ("bool", "uint8"), "the condition must be a bool tensor")
    dtype = promote(chosen, other)
    operands = [condition, coerce(graph, chosen, dtype), coerce(graph, other, dtype)]
    return graph.pointwise("where", "select(c, b, a != 0)", operands, dtype)


@operator("aten.masked_fill.Scalar", f"{_ONE}, Tensor mask, Scalar value", traits="moves")
def masked_fill(graph: Graph, x: Value, mask: Value, number: Number) -> Value:
    return where(graph, mask, filled(graph, (), number, x.dtype), x)
