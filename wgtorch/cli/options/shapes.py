"""Shapes and sizes, as in `--input ids=1xlength:int64 --size length=1..512`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.size_text import check_symbol
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import chosen_sizes

SizesOption = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=N...", help="The value of a size that varies."),
]


def given_sizes(program: Program | Model, texts: Sequence[str] | None) -> dict[str, int]:
    """The sizes that `--size` names, each within its range."""
    sizes: dict[str, int] = {}
    for text in texts or ():
        if (match := re.fullmatch(r"(\w+)=(-?\d{1,18})", text, re.ASCII)) is None:
            raise WgtorchError(f"--size takes a name and a number, as in length=128, not {text!r}")
        require(match[1] not in sizes, f"--size gives '{match[1]}' twice")
        sizes[match[1]] = int(match[2])
    chosen_sizes(program, sizes)
    return sizes


@dataclass(frozen=True)
class Range:
    """What `--size` says of one size."""

    min: int
    max: int
    example: int | None = None

    def choose(self, usual: int | None) -> int:
        """The example's value: as stated, or near the model's own, or a round one in the middle."""
        middle = 2 ** round(math.log2(self.min * self.max) / 2)
        return self.example or min(max(usual or middle, self.min), self.max)


@dataclass(frozen=True)
class Length:
    """`scale * size + offset`. Without a size it is the offset alone."""

    size: str | None
    scale: int
    offset: int

    def at(self, point: Mapping[str, int]) -> int:
        return self.offset + (self.scale * point[self.size] if self.size else 0)


@dataclass(frozen=True)
class Input:
    """What `--input` says of one input. A name or dtype that is left out is empty."""

    name: str
    shape: tuple[Length, ...]
    dtype: str
    text: str


def parse_ranges(texts: Sequence[str]) -> dict[str, Range]:
    """`NAME=MIN..MAX[@EXAMPLE]`, or `NAME=NUMBER` for a size that is to be fixed."""
    ranges: dict[str, Range] = {}
    for text in texts:
        match = re.fullmatch(r"(\w+)=(\d{1,10})(?:\.\.(\d{1,10})(?:@(\d{1,10}))?)?", text, re.ASCII)
        if match is None:
            raise WgtorchError(f"--size takes a range such as length=1..512, not {text!r}")
        name, low, high = match[1], int(match[2]), int(match[3] or match[2])
        require(name not in ranges, f"--size gives '{name}' twice")
        example = int(match[4]) if match[4] else None
        with located(f"--size {text}"):
            if low == high == (example or low) > 0:  # A symbol has to vary, and this need not.
                check_symbol(Symbol(name, 1, 2, 1))
            else:
                check_symbol(Symbol(name, low, high, low if example is None else example))
        ranges[name] = Range(low, high, example)
    return ranges


def parse_input(text: str, sizes: Iterable[str]) -> Input:
    """`[NAME=]SHAPE[:DTYPE]`. A size's name may hold an x, so the names have to be known."""
    match = re.fullmatch(r"(?:(\w+)=)?([\w*+,-]+)(?::(\w+))?", text, re.ASCII)
    known = "|".join([*sorted(sizes, key=len, reverse=True), "(?!)"])
    shape = _lengths(match[2], known) if match else None
    if match and shape is not None:
        return Input(match[1] or "", shape, match[3] or "", text)
    # An x in a name cannot be told from a separator here, unless it is at the end or before a t.
    guessed = _lengths(match[2], rf"{known}|(?!\d)(?:[^\Wx]|x(?=t|$))+") if match else None
    for size in (length.size for length in guessed or () if length.size):
        advice = f"give '{size}' a range, as in --size {size}=1..512"
        require(re.fullmatch(known, size), f"--input {text}: {advice}")
    raise WgtorchError(
        "--input takes a shape such as 1x3x224x224, ids=1xlength:int64 or 1x3x8*hx8*w, "
        f"not {text!r}. For a file, use -i."
    )


def _lengths(text: str, name: str) -> tuple[Length, ...] | None:
    if text == "scalar":
        return ()
    axis = rf"(?:(?:([1-9]\d{{0,9}})\*)?({name})([+-]\d{{1,10}})?|(\d{{1,19}}))(?:[x,](?!$)|$)"
    lengths, position = [], 0
    while position < len(text):
        if (match := re.compile(axis, re.ASCII).match(text, position)) is None:
            return None
        scale, size, offset, number = match.groups()
        lengths.append(Length(size, int(scale or 1), int(offset or number or 0)))
        position = match.end()
    return tuple(lengths)
