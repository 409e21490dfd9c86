"""torch's sympy expressions of lengths: as numbers at many sizes at once, and as our sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from wgtorch.exporter.fx.refusals import ExportError
from wgtorch.ops.core.polynomials import grid
from wgtorch.ops.core.sizes import ceil_div, maximum, minimum, symbols_of, value_at

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Identity": lambda number: number,
    "ToFloat": lambda number: number,
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.float_power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
    **dict.fromkeys(("FloorToInt", "floor"), np.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), np.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
    "RoundToInt": np.rint,
    "OpaqueUnaryFn_sqrt": np.sqrt,
    "Abs": np.abs,
    "Min": np.minimum,
    "Max": np.maximum,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
}
_ON_SIZES: dict[str, Callable[..., int]] = {
    **_ARITHMETIC,
    "Abs": abs,
    "Min": minimum,
    "Max": maximum,
}
_ROUNDINGS: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(("FloorToInt", "floor"), operator.floordiv),
    **dict.fromkeys(("CeilToInt", "ceiling"), ceil_div),
    "TruncToInt": lambda top, bottom: top // bottom if top >= 0 else ceil_div(top, bottom),
}


def numbers(expression: Any, values: Mapping[Any, Any]) -> Any:
    """The value, or truth, where each symbol is a number or an array of them."""
    if expression.is_Symbol:
        return values[expression]
    if not expression.args:
        return float(expression) if expression.is_Number and expression % 1 else _whole(expression)
    with np.errstate(all="ignore"):
        return _apply(_ON_ARRAYS, expression, [numbers(each, values) for each in expression.args])


def size_of(expression: Any, sizes: Mapping[Any, int]) -> int:
    """A whole number's expression as a size, given the size that each symbol stands for."""
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Integer:
        return int(expression)
    kind = type(expression).__name__
    if kind in ("Pow", "PowByNatural") and expression.args[1] in range(9):
        base, exponent = expression.args
        return functools.reduce(operator.mul, [size_of(base, sizes)] * int(exponent), 1)
    if kind not in _ROUNDINGS:
        operands = [size_of(each, sizes) for each in expression.args]
        return _apply(_ON_SIZES, expression, operands)  # type: ignore[no-any-return]
    size = _ROUNDINGS[kind](*_fraction(expression.args[0], sizes))
    # Python works in doubles, where 10 * 0.7 is 7 but 70 * 0.7 falls short of 49.
    used = {symbol: sizes[symbol] for symbol in expression.free_symbols}
    every = grid(symbols_of(*used.values()))
    same = every is not None and np.all(
        numbers(expression, {symbol: value_at(n, every) for symbol, n in used.items()})
        == value_at(size, every)
    )
    if not same:
        problem = f"a float product rounds unevenly to about {size}: use * and // on whole numbers"
        raise ExportError(problem, sizes=None)
    return size


def _fraction(expression: Any, sizes: Mapping[Any, int]) -> tuple[int, int]:
    kind = type(expression).__name__
    if expression.is_Number:
        return Fraction(float(expression)).limit_denominator(2**12).as_integer_ratio()
    if kind not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv", "ToFloat"):
        return size_of(expression, sizes), 1
    (top, bottom), *others = (_fraction(each, sizes) for each in expression.args)
    for other_top, other_bottom in others:
        if kind == "Add":
            top, bottom = top * other_bottom + other_top * bottom, bottom * other_bottom
        elif kind == "Mul":
            top, bottom = top * other_top, bottom * other_bottom
        else:
            top, bottom = top * other_bottom, bottom * other_top
    return top, bottom


def _whole(atom: Any) -> int:
    return int(atom) if atom.is_Number else bool(atom)


def _apply(table: Mapping[str, Callable[..., Any]], expression: Any, operands: list[Any]) -> Any:
    if (function := table.get(type(expression).__name__)) is None:
        raise ExportError(f"a size is computed with {expression}", sizes=None)
    return functools.reduce(function, operands) if operands[1:] else function(*operands)
