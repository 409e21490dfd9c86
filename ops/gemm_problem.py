"""The sizes of a matrix product, and what all the tiles that cut it up have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.target import Fragment

MOST_MEMORY = 32_768
"""Bytes for a workgroup. More would leave a laptop's GPU one workgroup to a core."""


@dataclass(frozen=True)
class Problem:
    """`gathers` says that each load of A has a convolution's index arithmetic before it.

    With `row_bits`, B is a weight that has a row for each column, in elements of that many bits.
    With a `fragment`, matrix units may take the operands, and if it `packs`, so may packed f16.
    """

    batch: int
    m: int
    n: int
    k: int
    gathers: bool = False
    row_bits: int = 0
    fragment: Fragment | None = None
    packs: bool = False

    @property
    def is_quantized(self) -> bool:
        return self.row_bits in (4, 8)

    @property
    def constants(self) -> dict[str, Any]:
        sides = {"M": self.m, "K": self.k, "QUADS": self.quads, "VECTORS": self.vectors}
        return {**sides, "problem": self}

    @property
    def quads(self) -> int:
        return ceil_div(self.k, 4)

    @property
    def vectors(self) -> int:
        return ceil_div(self.n, 4)

    @property
    def lift(self) -> int:
        """The power of two that packed f16 multiplies B by: about the square root of K."""
        return 1 << (self.k.bit_length() - 1) // 2

    @property
    def rereads(self) -> int:
        """About how often each element of A is loaded: once for each tile across."""
        return ceil_div(self.n, 32)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


class Tiling(ABC):
    """A workgroup has `height` rows of `width` vectors, and takes `quads` of K in each step."""

    @property
    @abstractmethod
    def height(self) -> int: ...

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def quads(self) -> int: ...

    def groups(self, problem: Problem) -> int:
        tiles = ceil_div(problem.m, self.height) * ceil_div(problem.vectors, self.width)
        return problem.batch * tiles

    def steps(self, problem: Problem) -> int:
        return ceil_div(problem.quads, self.quads)


class InRegisters(Tiling):
    """Each of `down` x `across` x `slices` invocations keeps `rows` x `vectors` sums."""

    rows: int
    vectors: int
    down: int
    across: int
    slices: int
    depth: int

    @property
    def sizes(self) -> str:
        lanes = f"{self.down}x{self.across}x{self.slices}"
        return f"{self.rows}x{4 * self.vectors}-{lanes}-k{4 * self.depth}"

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.vectors * self.across

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def quads(self) -> int:
        return self.slices * self.depth
