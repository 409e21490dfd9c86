"""Pointwise operators and casts, on the values where drivers and torch part ways."""

import numpy as np

from tests.operators.harness import Case, bools, floats, given, image, integers, weights

INF, NAN = float("inf"), float("nan")
SINGLE = {"precisions": ["float32"]}

_MAGNITUDES = [0, 1e-20, 1e-4, 0.01, 0.28, 0.3, 0.5, 0.61, 0.79, 0.9999, 1, 1.0001, 1.5, 2, 2.5]
_MAGNITUDES += [3, np.pi, 4.2, 7, 9.5, 13.5, 49, 79, 89.2, 576, 1000, 65519, 1e7, 3e9, 1e30, INF]
AWKWARD = given([NAN, *_MAGNITUDES, *(-float(n) for n in _MAGNITUDES)], name="awkward")
# Further out, these fall so steeply that rounding the argument's square costs more than 1e-5.
MODERATE = given(
    [NAN, INF, -INF, 1e4, -1e4, 40, -40, 1e-20, *np.linspace(-5, 9, 57)], name="awkward_tails"
)

_PAIRED = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -1.5, 7, 21, 0.1, -1e5, INF, -INF, NAN]
LEFT, RIGHT = given(np.array(_PAIRED)[:, None]), given(_PAIRED, name="awkward_row")
SHIFTS = given([0, -3, -2.25, -0.01, 1e-3, 1, 7.5, 900, NAN], name="shifts")
_WHOLE = np.array([1, -1, 2, -2, 3, -3, 7, -7, 100, -46_340])
WHOLE_LEFT, WHOLE_RIGHT = (
    given(np.append(_WHOLE, 0)[:, None]),
    given(_WHOLE, name="awkward_divisors"),
)

_UNARY = """neg abs sign reciprocal floor ceil trunc round sqrt rsqrt exp exp2 expm1 log log2 log10
    log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfinv relu sigmoid
    hardsigmoid hardswish leaky_relu elu softplus hardshrink hardtanh isnan isinf signbit
    logical_not"""
_BINARY = """add.Tensor sub.Tensor mul.Tensor div.Tensor floor_divide remainder.Tensor fmod.Tensor
    maximum minimum fmax fmin eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor
    logical_and logical_or logical_xor"""
_WITH_SCALAR = "add sub rsub mul div remainder fmod copysign eq ne lt le gt ge"
_BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]


def narrow(dtype, *shape):
    return integers(*shape, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1, dtype=dtype)


CASES = [
    *(Case(name, AWKWARD, floor=0, **SINGLE) for name in _UNARY.split()),
    *(Case(name, MODERATE, floor=0, **SINGLE) for name in ("silu", "mish", "erfc")),
    *(Case(name, AWKWARD, floor=0, **SINGLE) for name in ("special_i0e", "special_i1e")),
    *(Case(name, AWKWARD, floor=0, **SINGLE) for name in ("lgamma", "digamma")),
    Case("special_erfcx", MODERATE, floor=0, **SINGLE),
    Case("special_ndtri", AWKWARD, floor=0, **SINGLE),
    Case("special_zeta", given([[0.5], [1], [1.5], [2], [5], [NAN]]), SHIFTS, floor=0, **SINGLE),
    Case("special_zeta.self_scalar", 3, SHIFTS, floor=0, **SINGLE),
    Case("special_zeta.other_scalar", given([1.001, 4.5, 30]), 0.75, floor=0, **SINGLE),
    *(Case("gelu", MODERATE, form, floor=0, **SINGLE) for form in ("none", "tanh")),
    *(Case(name, floats(2, 3, 5, 7, scale=3)) for name in ("relu", "sigmoid", "hardswish", "gelu")),
    *(Case(name, floats(999, scale=1e3), floor=0, **SINGLE) for name in ("sin", "cos")),
    *(Case(name, WHOLE_LEFT, **SINGLE) for name in ("neg", "abs", "sign", "floor", "relu", "sin")),
    *(
        Case(name, LEFT, RIGHT, floor=0, **SINGLE)
        for name in [*_BINARY.split(), "copysign.Tensor", "hypot", "atan2", "pow.Tensor_Tensor"]
    ),
    Case("logaddexp", LEFT, RIGHT, floor=0, **SINGLE),
    *(Case(name, WHOLE_LEFT, WHOLE_RIGHT, **SINGLE) for name in _BINARY.split()),
    *(Case(f"{name}.Scalar", RIGHT, 0.1, floor=0, **SINGLE) for name in _WITH_SCALAR.split()),
    Case("remainder.Scalar_Tensor", 7, WHOLE_RIGHT, **SINGLE),
    Case("fmod.Tensor", given([3e38, -1e30, 16777216.0]), given([1e-3, 7.0, 3.0]), **SINGLE),
    Case("mul.Tensor", AWKWARD, 0, **SINGLE),
    Case("mul.Tensor", given(0.0, constant=True), AWKWARD, **SINGLE),
    Case("div.Tensor", RIGHT, 0, **SINGLE),
    Case("div.Tensor", RIGHT, INF, **SINGLE),
    Case("add.Tensor", RIGHT, -INF, **SINGLE),
    Case("eq.Scalar", RIGHT, -INF, **SINGLE),
    Case("ne.Scalar", RIGHT, NAN, **SINGLE),
    *(Case("div.Tensor_mode", LEFT, WHOLE_RIGHT, mode, **SINGLE) for mode in ("trunc", None)),
    *(Case("div.Scalar_mode", WHOLE_LEFT, -3, mode, **SINGLE) for mode in ("trunc", "floor")),
    *(
        Case("pow.Tensor_Scalar", RIGHT, exponent, floor=0, **SINGLE)
        for exponent in (0, 1, 2, 3.0, 4, 0.5, -0.5, -1, -2, 1.5)
    ),
    Case("pow.Scalar", 2, RIGHT, floor=0, **SINGLE),
    Case("pow.Tensor_Tensor", integers(11, 1), given([-3, -2, 0, 1, 2, 9]), **SINGLE),
    Case("pow.Tensor_Scalar", narrow("int8", 33), 3, **SINGLE),
    Case("pow.Tensor_Scalar", integers(5), 2, dtype="float32", **SINGLE),
    *(Case("round.decimals", floats(31, scale=50), places, **SINGLE) for places in (1, -1)),
    Case("elu", floats(5, 7), 0.7, 1.3, 2.0),
    Case("softplus", floats(5, 7, scale=4), 2, 3),
    Case("_prelu_kernel", image(2, 5, 3, 3), weights(1, 5, 1, 1)),
    # Broadcasting, layouts and alpha.
    Case("add.Tensor", floats(2, 1, 5, 1), floats(3, 1, 7), -0.75),
    Case("add.Tensor", image(2, 8, 3, 5), floats(2, 8, 3, 5)),
    Case("sub.Tensor", weights(5, 1, 1), image(2, 5, 3, 7), 2),
    Case("sub.Tensor", floats(), floats(3)),
    Case("add.Tensor", floats(2, 0), floats(2, 1)),
    Case("mul.Tensor", image(2, 12, 5, 3), floats(2, 12, 1, 1)),
    Case("mul.Tensor", floats(2, 1, 2, 1, 3, 1, 2, 3), floats(2, 1, 3, 1, 2, 2, 1)),
    Case("add.Scalar", integers(7), 3, 2, **SINGLE),
    Case("rsub.Scalar", floats(7), 1.5, 3),
    # Promotion, and wrapping in narrow types.
    Case("add.Tensor", integers(5), floats(3, 1)),
    Case("add.Tensor", bools(9), bools(9), **SINGLE),
    Case("add.Tensor", bools(9), 2, **SINGLE),
    Case("mul.Tensor", integers(5, dtype="int32"), 0.5, **SINGLE),
    Case("mul.Tensor", narrow("int32", 33), narrow("int32", 33), **SINGLE),
    Case("mul.Tensor", narrow("int8", 33), integers(), **SINGLE),
    Case("sub.Tensor", narrow("uint8", 33), narrow("uint8", 33), 3, **SINGLE),
    Case("add.Tensor", narrow("uint8", 33), integers(33, dtype="int32"), **SINGLE),
    Case("neg", narrow("uint8", 9), **SINGLE),
    Case("gt.Scalar", integers(33), 2.5, **SINGLE),
    *(Case(f"{name}.Tensor", narrow("int32", 9), bools(9), **SINGLE) for name in _BITWISE),
    *(Case(f"{name}.Scalar", narrow("int8", 9), 21, **SINGLE) for name in _BITWISE),
    *(Case("bitwise_not", x, **SINGLE) for x in (bools(9), narrow("uint8", 9), integers(9))),
    *(
        case
        for name in ("bitwise_left_shift", "bitwise_right_shift")
        for case in (
            Case(f"{name}.Tensor", narrow("int32", 9, 1), given([0, 5, 31, 32, -1], "int32")),
            Case(f"{name}.Tensor_Scalar", integers(9), 3, **SINGLE),
        )
    ),
    # Bounds and choices.
    *(
        Case("clamp", AWKWARD, low, high, floor=0, **SINGLE)
        for low, high in [(0, 6), (None, -1.5), (0, 1.7976931348623157e308), (2, 1), (NAN, 1)]
    ),
    Case("clamp", integers(33), -2, 2**40, **SINGLE),
    Case("clamp", integers(33), None, 2.5, **SINGLE),
    Case("clamp.Tensor", LEFT, RIGHT, floats(17, 17), floor=0, **SINGLE),
    Case("hardtanh", floats(5, 7, scale=5), 0, 6),
    Case("where.self", bools(3, 1, 5), floats(7, 1), given(-INF, constant=True)),
    Case("where.self", bools(5), integers(5, dtype="int32"), integers(3, 1), **SINGLE),
    Case("masked_fill.Scalar", floats(3, 5), bools(5), -INF),
    # Casts.
    *(
        Case("_to_copy", x, dtype=dtype, **SINGLE)
        for x in (given([0.0, -0.0, 0.9, -0.9, 1.5, 127.9, 100]), integers(33, low=-300, high=300))
        for dtype in ("bool", "uint8", "int8", "int32", "int64", "float32")
    ),
    Case("wgtorch.round_to_half.default", AWKWARD, False, floor=0, **SINGLE),
    Case("wgtorch.round_to_half.default", AWKWARD, True, floor=0, **SINGLE),
    Case("_to_copy", AWKWARD, dtype="bool", **SINGLE),
    Case("_to_copy", AWKWARD, dtype="float16", floor=0, **SINGLE),
    Case("_to_copy", given([-2.7], constant=True), dtype="int32", **SINGLE),
    Case("dim_order_ops._to_dim_order_copy.default", bools(3, 5), dtype="float32", **SINGLE),
    Case("copy", floats(3, 5), integers(5)),
]
