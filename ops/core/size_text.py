"""Reading a size from its text, which is a small part of Python's syntax."""

from __future__ import annotations

import ast
import keyword
import operator
import re
from collections.abc import Callable, Iterable, Mapping

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.polynomials import Symbol, rough_bounds
from wgtorch.ops.core.sizes import Size, maximum, minimum

MAX_TEXT = 2000
MAX_DEGREE = 8

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"min": minimum, "max": maximum}


def check_symbol(symbol: Symbol) -> None:
    name = symbol.name
    reserved = keyword.iskeyword(name) or name in (*_FUNCTIONS, "nan")
    usable = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name) and not reserved
    require(usable, f"{name[:70]!r} cannot name a size: use letters, digits and underscores")
    span = f"{symbol.min}..{symbol.max}"
    require(1 <= symbol.min < symbol.max < 2**31, f"size '{name}' must rise from 1 up, not {span}")
    inside = symbol.min <= symbol.example <= symbol.max
    require(inside, f"size '{name}' is {symbol.example} in the example, outside its range {span}")


def reader(
    symbols: Iterable[Symbol], numbers: Mapping[str, int] | None = None
) -> Callable[[str], int]:
    """A function from text to a size over these symbols and named numbers. It reads each once."""
    known = {**{symbol.name: Size.of(symbol) for symbol in symbols}, **(numbers or {})}
    names = ", ".join(known) or "none"

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)) if type(number) is int and number < 2**53:
                return number
            case ast.Name(name):
                require(name in known, f"there is no size {name!r}: the sizes are {names}")
                return known[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _modest(_OPERATORS[type(sign)](value(left), value(right)))
            case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](value(left), value(right))
        raise SyntaxError

    def read(text: str) -> int:
        if text not in known:
            require(len(text) <= MAX_TEXT, f"a size is longer than {MAX_TEXT} characters")
            try:
                known[text] = value(ast.parse(text, mode="eval").body)
            except (SyntaxError, ValueError, RecursionError, MemoryError, ZeroDivisionError):
                allowed = "names, whole numbers, + - * // %, min(a, b) and max(a, b)"
                raise WgtorchError(f"{text[:100]!r} is not a size: use {allowed}") from None
        return known[text]

    return read


def _modest(length: int) -> int:
    """Browsers count exactly only up to 2**53."""
    terms = length.terms if isinstance(length, Size) else (((), length),)
    require(len(terms[0][0]) <= MAX_DEGREE, f"a size multiplies over {MAX_DEGREE} others")
    require(max(map(abs, rough_bounds(terms))) < 2**53, "a size is too large")
    return length
