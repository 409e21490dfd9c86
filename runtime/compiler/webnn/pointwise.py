"""Element-wise operators: a row each, of the calls that WebNN has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from wgtorch.errors import require
from wgtorch.ops.core.sizes import varies
from wgtorch.runtime.compiler.webnn.graph import (
    BOOL,
    FLOAT,
    INT,
    Node,
    Site,
    common,
    each,
    lift,
    lowers,
    where,
)

Formula = Callable[..., Node]


def _own(op: str, **options: float) -> Formula:
    return functools.partial(each, op, **options)


absolute, floor = map(_own, ("abs", "floor"))
is_nan, is_infinite, equal = map(_own, ("isNaN", "isInfinite", "equal"))


# Outside a function's domain, backends give ordinary numbers where torch gives NaN.
def exp(x: Node) -> Node:
    return where(is_nan(x), x, each("exp", x))


def log(x: Node) -> Node:
    inside = where(is_infinite(x), x, each("log", x))
    inside = where(absolute(x - 1) < 0.25, _odd_series((x - 1) / (x + 1), 1) * 2, inside)
    return where(x > 0, inside, where(equal(x, 0), -math.inf, math.nan))


def sqrt(x: Node) -> Node:
    inside = where(is_infinite(x), x, each("sqrt", x))
    return where(each("greaterOrEqual", x, 0), inside, math.nan)


def _periodic(op: str, site: Site, x: Node) -> Node:
    x = x.to(FLOAT)
    site.fault((absolute(x) > 2**15) & ~is_infinite(x), "WebNN is not exact for angles past 32768")
    return where(absolute(x) < math.inf, each(op, x), math.nan)


def _erf(x: Node) -> Node:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    near = x * _series(x * x, terms) * (2 / math.sqrt(math.pi))
    return where(absolute(x) < 0.5, near, each("erf", x))


def _negative(x: Node) -> Node:
    return (x < 0) | (each("reciprocal", x) < 0)


def _copysign(x: Node, sign: Node) -> Node:
    return absolute(x) * where(_negative(sign), -1.0, 1.0)


def _trunc(x: Node) -> Node:
    return where(x < 0, each("ceil", x), floor(x))


def _series(x: Node, terms: list[float]) -> Node:
    """A polynomial, lowest power first."""
    return functools.reduce(
        lambda total, term: total * x + term, terms[-2::-1], lift(terms[-1], FLOAT)
    )


def _expm1(x: Node) -> Node:
    near = x * _series(x, [1 / math.factorial(n) for n in range(1, 9)])
    return where(absolute(x) < 0.5, near, exp(x) - 1)


def _odd_series(x: Node, sign: int) -> Node:
    """atanh, or with a negative sign atan, up to 0.42."""
    return x * _series(x * x, [sign**n / (2 * n + 1) for n in range(9)])


def _log1p(x: Node) -> Node:
    return where(absolute(x) < 0.5, _odd_series(x / (x + 2), 1) * 2, log(x + 1))


def _atan(x: Node) -> Node:
    size = absolute(x)
    large, middle = size > 1 + math.sqrt(2), size > math.sqrt(2) - 1
    rest = where(large, -each("reciprocal", size), where(middle, (size - 1) / (size + 1), size))
    base = where(large, math.pi / 2, where(middle, math.pi / 4, 0.0))
    return _copysign(base + _odd_series(rest, -1), x)


def _atan2(y: Node, x: Node) -> Node:
    level = where(equal(y, 0), 0.0, 1.0)
    slope = where(equal(absolute(y), absolute(x)), level, absolute(y / x))
    angle = _atan(slope)
    return _copysign(where(_negative(x), -angle + math.pi, angle), y)


def _other_side(x: Node) -> Node:
    return sqrt((-x + 1) * (x + 1))


def _half_exp(x: Node) -> Node:
    root = exp(absolute(x) * 0.5)
    return root * 0.5 * root


def _asinh(x: Node) -> Node:
    size = absolute(x)
    near = _log1p(size + x * x / (sqrt(x * x + 1) + 1))
    return _copysign(where(size > 1e4, log(size) + math.log(2), near), x)


def _softplus(x: Node) -> Node:
    return where(x > 0, x, 0.0) + _log1p(exp(-absolute(x)))


def _hypot(x: Node, y: Node) -> Node:
    most = each("max", each("max", absolute(x), absolute(y)), 1e-30)
    length = sqrt((x / most) * (x / most) + (y / most) * (y / most)) * most
    return where(is_infinite(x) | is_infinite(y), math.inf, length)


def _logaddexp(x: Node, y: Node) -> Node:
    return each("max", x, y) + _softplus(where(equal(x, y), 0.0, -absolute(x - y)))


def extreme(op: str, x: Node, y: Node) -> Node:
    """WebNN does not say which of a number and NaN is the larger."""
    result = each(op, x, y)
    return where(is_nan(x) | is_nan(y), math.nan, result) if x.dtype == FLOAT else result


def _of_numbers(op: str, x: Node, y: Node) -> Node:
    result = each(op, x, y)
    return where(is_nan(x), y, where(is_nan(y), x, result)) if x.dtype == FLOAT else result


def _rounding(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.dtype == FLOAT else x


FLOATS: dict[str, Formula] = {
    "exp": exp,
    "log": log,
    "sqrt": sqrt,
    "erf": _erf,
    "tanh": _own("tanh"),
    "reciprocal": _own("reciprocal"),
    "sigmoid": _own("sigmoid"),
    "hardswish": _own("hardSwish"),
    "hardsigmoid": _own("hardSigmoid", alpha=1 / 6, beta=0.5),
    "div.Tensor div.Scalar": _own("div"),
    "rsqrt": lambda x: each("reciprocal", sqrt(x)),
    "exp2": lambda x: each("pow", lift(2, FLOAT), x),
    "expm1": _expm1,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda x: _atan(x / _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "sinh": lambda x: _copysign(_half_exp(x) * -_expm1(absolute(x) * -2), x),
    "cosh": lambda x: _half_exp(x) + exp(-absolute(x)) * 0.5,
    "asinh": _asinh,
    "acosh": lambda x: _asinh(sqrt(x - 1) * sqrt(x + 1)),
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "hypot": _hypot,
    "copysign.Tensor copysign.Scalar": _copysign,
    "silu": lambda x: x * each("sigmoid", x),
    "mish": lambda x: x * each("tanh", _softplus(x)),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, inner: where(x > 0, x, _expm1(x * inner) * alpha) * scale,
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, _softplus(x * beta) / beta),
    "hardshrink": lambda x, limit: where(each("lesserOrEqual", absolute(x), limit), 0.0, x),
    "isnan": is_nan,
    "isinf": is_infinite,
    "signbit": _negative,
}
"""Their operands become floats."""

NUMBERS: dict[str, Formula] = {
    "relu": _own("relu"),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "floor": _rounding(floor),
    "ceil": _rounding(_own("ceil")),
    "round": _rounding(_own("roundEven")),
    "trunc": _rounding(_trunc),
    "maximum": functools.partial(extreme, "max"),
    "minimum": functools.partial(extreme, "min"),
    "fmax": functools.partial(_of_numbers, "max"),
    "fmin": functools.partial(_of_numbers, "min"),
    "eq.Tensor eq.Scalar": equal,
    "ne.Tensor ne.Scalar": _own("notEqual"),
    "lt.Tensor lt.Scalar": _own("lesser"),
    "le.Tensor le.Scalar": _own("lesserOrEqual"),
    "gt.Tensor gt.Scalar": _own("greater"),
    "ge.Tensor ge.Scalar": _own("greaterOrEqual"),
}
"""Their operands become floats if any is one, or else integers."""


def _row(formula: Formula, dtype: str | None, site: Site, *operands: Any) -> Node:
    return formula(*(lift(x, dtype or common(*operands)) for x in operands))


def _bitwise(op: str, site: Site, *operands: Any) -> Node:
    require(site.dtype == BOOL, "WebNN has no operations on the bits of integers")
    return _row(_own(op), BOOL, site, *operands)


def arithmetic(formula: Formula, site: Site, *operands: Any) -> Node:
    """WebNN leaves an integer overflow open, so the same work in floats shows one."""
    require(site.declared not in ("int8", "uint8"), "WebNN does not wrap 8-bit integers")
    rough = _row(formula, FLOAT, site, *operands)
    if site.dtype == FLOAT:
        return rough
    exact = _row(formula, INT, site, *operands)
    fits = each("lesserOrEqual", absolute(rough), 2**31) & (
        absolute(rough - exact.to(FLOAT)) < 2**30
    )
    site.fault(~fits, "an integer result does not fit in 32 bits")
    return exact


for _table, _dtype in ((FLOATS, FLOAT), (NUMBERS, None)):
    for _names, _formula in _table.items():
        lowers(_names)(functools.partial(_row, _formula, _dtype))
for _name in ("sin", "cos", "tan"):
    lowers(_name)(functools.partial(_periodic, _name))
for _name in ("and", "or", "xor", "not"):
    _op = f"logical{_name.title()}"
    lowers(f"logical_{_name}")(functools.partial(_row, _own(_op), BOOL))
    _names = "bitwise_not" if _name == "not" else f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar"
    lowers(_names)(functools.partial(_bitwise, _op))
for _names, _op in (("mul.Tensor mul.Scalar", "mul"), ("neg", "neg"), ("abs", "abs")):
    lowers(_names)(functools.partial(arithmetic, _own(_op)))


@lowers("add.Tensor add.Scalar")
def add(site: Site, x: Any, y: Any, alpha: float) -> Node:
    return arithmetic(lambda a, b: a + b * alpha, site, x, y)


@lowers("sub.Tensor sub.Scalar")
def subtract(site: Site, x: Any, y: Any, alpha: float) -> Node:
    return arithmetic(lambda a, b: a - b * alpha, site, x, y)


lowers("rsub.Scalar")(lambda site, x, y, alpha: subtract(site, y, x, alpha))
lowers("leaky_relu")(lambda site, x, slope: each("leakyRelu", x.to(FLOAT), alpha=slope))
lowers("where.self")(lambda site, condition, x, y: where(condition.to(BOOL), x, y))
lowers("masked_fill.Scalar")(lambda site, x, mask, n: where(mask.to(BOOL), lift(n, x.dtype), x))


def _divided(site: Site, x: Any, y: Any, floored: bool) -> tuple[Node, Node]:
    """The quotient and remainder of integers, whichever way the device's own division rounds."""
    require(site.dtype == INT, "WebNN has no exact remainder of floats")
    require(site.declared != "int8", "WebNN does not wrap 8-bit integers")
    x, y = lift(x, INT), lift(y, INT)
    bad = equal(y, 0) | (equal(y, -1) & equal(x, -(2**31)))
    site.fault(bad, "an integer was divided by zero, or the quotient does not fit in 32 bits")
    y = where(bad, 1, y)
    quotient = x / y
    rest = x - quotient * y
    wrong = each("notEqual", rest, 0) & each("logicalXor", rest < 0, (y if floored else x) < 0)
    step = where(wrong, where(each("logicalXor", rest < 0, y < 0), -1, 1), 0)
    return quotient + step, rest - step * y


lowers("floor_divide")(lambda site, x, y: _divided(site, x, y, True)[0])
lowers("fmod.Tensor fmod.Scalar")(lambda site, x, y: _divided(site, x, y, False)[1])
lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(
    lambda site, x, y: _divided(site, x, y, True)[1]
)


@lowers("div.Tensor_mode div.Scalar_mode")
def rounded_divide(site: Site, x: Any, y: Any, mode: str | None) -> Node:
    if mode is None:
        return lift(x, FLOAT) / lift(y, FLOAT)
    return _divided(site, x, y, mode == "floor")[0]


@lowers("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(site: Site, base: Any, exponent: Any) -> Node:
    if isinstance(base, Node) and exponent in (1, 2, 3, 4):
        return arithmetic(lambda x: functools.reduce(Node.__mul__, [x] * int(exponent)), site, base)
    require(site.dtype == FLOAT, "WebNN's powers of integers need not be exact")
    if exponent in (0.5, -0.5):
        return FLOATS["sqrt" if exponent > 0 else "rsqrt"](lift(base, FLOAT))
    return each("pow", lift(base, FLOAT), lift(exponent, FLOAT))


@lowers("gelu")
def gelu(site: Site, x: Node, approximate: str) -> Node:
    x = x.to(FLOAT)
    if approximate == "none":
        return each("gelu", x)
    return x * each("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


@lowers("round.decimals")
def round_to_decimals(site: Site, x: Node, decimals: int) -> Node:
    unit = 10.0 ** abs(decimals)
    return (
        each("roundEven", x * unit) / unit if decimals >= 0 else each("roundEven", x / unit) * unit
    )


@lowers("clamp clamp.Tensor hardtanh")
def clamp(site: Site, x: Node, low: Any, high: Any) -> Node:
    x = x.to(FLOAT if site.dtype == FLOAT else INT)
    if x.dtype == FLOAT and not any(isinstance(n, Node) or varies(n) for n in (low, high)):
        least, most = -math.inf if low is None else low, math.inf if high is None else high
        if (least, most) == (0, math.inf):
            return each("relu", x)
        if least <= most:
            return x if low is high is None else each("clamp", x, minValue=least, maxValue=most)
    for op, bound in (("max", low), ("min", high)):
        x = x if bound is None else extreme(op, x, lift(bound, x.dtype))
    return x


@lowers("_to_copy dim_order_ops._to_dim_order_copy")
def convert(site: Site, x: Node) -> Node:
    require(site.declared not in ("int8", "uint8"), "WebNN does not wrap 8-bit integers")
    if site.declared == "float16":
        x = x.to(FLOAT)
        # What would round to infinity is left as it is: nothing here is stored in float16.
        return where(absolute(x) > 65504, x, x.to("float16").to(FLOAT))
    if x.dtype == FLOAT and site.dtype == INT:
        fits = (x < 2**31) & each("greaterOrEqual", x, -(2**31))
        site.fault(~fits, "a float cast to an integer is NaN, infinite or too large for 32 bits")
        return _trunc(where(fits, x, 0.0)).to(INT)
    return x.to(site.dtype)


@lowers("wgtorch.round_to_half")
def round_to_half(site: Site, x: Node, bfloat: bool) -> Node:
    require(not bfloat, "WebNN has no bfloat16")
    return x.to("float16").to(FLOAT)


lowers("copy")(lambda site, x, source: convert(site, source).expand(site.shape))
