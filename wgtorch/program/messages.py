"""Saying where in a program a problem lies."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from wgtorch.errors import WgtorchError
from wgtorch.program.contents import Contents

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlist, _BRIEF.maxlevel = 100, 12, 2


def brief(value: object) -> str:
    """Something from a file, short enough for a message and with control characters escaped."""
    return _BRIEF.repr(value)


def first_few(names: Sequence[str], most: int) -> str:
    """As in `a, b and 3 more`."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def describe_call(program: Contents, position: int) -> str:
    if position < 0:
        return "the copy to an output"
    call = program.chain[position]
    module = f" in {brief(call.source.module)[1:-1]}" if call.source and call.source.module else ""
    return f"call {position} ({brief(call.name)[1:-1]}{module})"


def describe_value(program: Contents, index: int) -> str:
    """A tensor by what a user knows it as. It searches the chain, so it is only for errors."""
    if index in program.input_ids:
        return f"input {brief(program.input_names[program.input_ids.index(index)])}"
    for position, call in enumerate(program.chain):
        for role, indices in (("the result", program.writes), ("a constant", program.reads)):
            if index in indices(call):
                return f"{role} of {describe_call(program, position)}"
    return f"values[{index}]"


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a place in front of the message of any `WgtorchError` raised inside."""
    try:
        yield
    except WgtorchError as error:
        raise WgtorchError(f"{place}: {error}") from error.__cause__
