"""The types of a call's results, for the builder and for validation."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from wgtorch.errors import WgtorchError
from wgtorch.ops.core.registry import Operator, TensorType, find
from wgtorch.ops.core.sizes import Size, largest, smallest, symbols_of
from wgtorch.ops.core.value import DTYPES, FLOATS
from wgtorch.program import limits
from wgtorch.program.messages import brief

ITEM_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "float32": 4,
    "float64": 8,
}


@dataclass(frozen=True)
class _Problem:
    """Compared by its text, which tells 1 from 1.0 and True where equality does not."""

    text: str
    symbols: tuple[object, ...]
    lowering: object
    operator: Operator = field(compare=False)
    arguments: Sequence[Any] = field(compare=False)
    dtype: str | None


def infer(name: str, arguments: Sequence[Any], dtype: str | None) -> TensorType | list[TensorType]:
    """`Operator.infer` on arguments whose tensors are `TensorType`s. Models repeat their layers."""
    operator = find(name)
    text, symbols = f"{name}{arguments}", tuple(symbols_of(*_numbers(arguments)))
    return _solve(_Problem(text, symbols, operator.lowering, operator, arguments, dtype))


def _numbers(argument: Any) -> Iterator[object]:
    if isinstance(argument, list | tuple):
        for item in argument:
            yield from _numbers(item)
    else:
        yield from getattr(argument, "shape", (argument,))


@functools.lru_cache(maxsize=2048)
def _solve(problem: _Problem) -> TensorType | list[TensorType]:
    try:
        return problem.operator.infer(problem.arguments, problem.dtype)
    except WgtorchError:
        raise
    except Exception as error:
        # Arguments come from files, and an operator may be the user's own: one that divides by a
        # zero stride has refused its arguments as surely as one that says so.
        raise WgtorchError(f"invalid arguments ({type(error).__name__}: {error})") from error


def check_type(shape: Sequence[int], dtype: str) -> None:
    """Refuse a tensor type that the format does not have, or that is past the limits."""
    if dtype not in DTYPES:
        raise WgtorchError(f"dtype {brief(dtype)} is not one of {', '.join(DTYPES)}")
    limits.check_limit(len(shape), limits.RANK, "the rank")
    extent = 1
    for length in shape:
        if type(length) not in (int, Size) or smallest(length) < 0:
            raise WgtorchError(f"shape {brief(list(shape))} must hold whole numbers from 0 up")
        extent *= largest(length) or 1
    if extent > limits.TENSOR_ELEMENTS or extent * ITEM_BYTES[dtype] > limits.TENSOR_BYTES:
        tensor = f"{dtype} tensor {brief(list(shape))}"
        limits.check_limit(extent, limits.TENSOR_ELEMENTS, f"the element count of {tensor}")
        limits.check_limit(
            extent * ITEM_BYTES[dtype], limits.TENSOR_BYTES, f"the byte size of {tensor}"
        )


def interchangeable(first: str, second: str) -> bool:
    """Whether two dtypes differ at most in how they are stored."""
    return first == second or any({first, second} <= {*k} for k in (FLOATS, ("int32", "int64")))


def with_defaults(name: str, arguments: Sequence[Any]) -> list[Any]:
    """A sound call's arguments, with defaults for those left off and for nulls that mean them."""
    parameters = find(name).parameters
    given = zip(parameters, arguments, strict=False)
    defaults = [parameter.default for parameter in parameters[len(arguments) :]]
    return [p.bind(None) if argument is None else argument for p, argument in given] + defaults
