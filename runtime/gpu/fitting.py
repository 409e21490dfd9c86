"""Turns a Plan whose sizes vary into the numbers of one run. It takes some tens of microseconds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.sizes import Point
from wgtorch.runtime.compiler.plan import Plan, Port
from wgtorch.runtime.compiler.size_table import SizeTable, lay_out_uniforms


@dataclass(frozen=True, eq=False)
class Fit:
    """`uniforms` go at `offset` in the sizes buffer.

    `demands` are the elements of each input and output, and then each dispatch's workgroups
    along x. Commands that were encoded for greater demands will do as well.
    """

    point: Point
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    tier: int
    offset: int
    uniforms: NDArray[np.int32]
    demands: NDArray[np.int32]
    work: NDArray[np.float64]
    """Of each dispatch."""

    @property
    def lengths(self) -> list[int]:
        return list(map(int, self.demands[: len(self.inputs) + len(self.outputs)]))

    @property
    def groups(self) -> NDArray[np.int32]:
        return self.demands[len(self.inputs) + len(self.outputs) :]


class Fitter:
    """Each tier has its own part of the sizes buffer, so none ever reads another's numbers."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._table = plan, SizeTable(plan.sizes)
        row = self._table.row
        self._ports = [
            [(port, [row(length) for length in port.shape]) for port in ports]
            for ports in (plan.inputs, plan.outputs)
        ]
        self.places = [lay_out_uniforms(tier.dispatches) for tier in plan.tiers]
        *self.starts, self.size = itertools.accumulate((n for _, n in self.places), initial=0)
        lengths = [row(math.prod(port.shape)) for port in (*plan.inputs, *plan.outputs)]
        self._demands = [
            np.array(lengths + [row(each.groups[0]) for each in tier.dispatches], int)
            for tier in plan.tiers
        ]
        self._work = [np.array([row(d.work) for d in tier.dispatches], int) for tier in plan.tiers]
        self._words = [np.zeros(size // 4, int) for _, size in self.places]
        for words, (offsets, _) in zip(self._words, self.places, strict=True):
            for sizes, offset in offsets.items():
                words[offset // 4 :][: len(sizes)] = [row(size) for size in sizes]

    def fit(self, point: Point, tier: int | None = None) -> Fit:
        tier = self._plan.tier_at(point) if tier is None else tier
        values = self._table.evaluate([point[symbol.name] for symbol in self._plan.sizes])
        inputs, outputs = (
            [Port(p.name, tuple([values[n] for n in rows]), p.dtype, p.buffer) for p, rows in ports]
            for ports in self._ports
        )
        # Only a step on the way to a size can be too large for 32 bits.
        wide = np.array(values, np.int64)
        numbers, work = wide.astype(np.int32), wide[self._work[tier]].astype(float)
        uniforms, demands = numbers[self._words[tier]], numbers[self._demands[tier]]
        return Fit(point, inputs, outputs, tier, self.starts[tier], uniforms, demands, work)

    def least(self) -> list[Fit]:
        """One for each tier. Closing runs spare commands, even of a tier that no run has used."""
        point = {symbol.name: symbol.min for symbol in self._plan.sizes}
        return [self.fit(point, tier) for tier in range(len(self._demands))]
