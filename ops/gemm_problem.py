"""The sizes of a matrix product, by which its tiles are fitted and ranked."""

from __future__ import annotations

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
