"""What conversion must allow for when sizes vary: the samples show only a few of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from wgtorch.ops.core.sizes import shape_at, symbols_of
from wgtorch.precision.simulation import Sample
from wgtorch.program.capacity import RECURRENT
from wgtorch.program.model import Program, Scalar
from wgtorch.program.steps import (
    GRID,
    LENGTH,
    PLACES,
    ROWS,
    SHIFTS,
    TOTAL,
    is_packed,
    reads_squares,
)
from wgtorch.reference.flow import Flow
from wgtorch.reference.traits import aten_name, traits

FEW_WEIGHTS = 4096
"""So many cost nothing in float32, even where they are most of a tiny model."""


def computed_from_sizes(flow: Flow) -> set[int]:
    """The tensors that a fixed program's export would have used, unrounded, to fold a constant.

    An angle of 500 is off by 0.1 in float16, and no short sample shows it. Slicing a table is no
    arithmetic, so the table is left out. So is a large weight that the inputs meet too.
    """
    program, counted, found = flow.program, set(flow.sized), set[int]()
    fixed = set(flow.fixed)
    # A generator's positions are data, and so are those of its pictures' patches.
    if is_packed(program) or reads_squares(program):
        ports = dict(zip(program.input_names, program.input_ids, strict=True))
        counted.add(program.input_ids[1])
        fixed.update(ports[name] for name in (PLACES, SHIFTS, TOTAL, GRID) if name in ports)
    for call in program.chain:  # A specialised program has no sizes left, but still counts.
        if fixed.issuperset(program.reads(call)):
            fixed.update(program.writes(call))
        if aten_name(call) == "arange" or counted.intersection(program.reads(call)):
            counted.update(fixed.intersection(program.writes(call)))
    for call in reversed(program.chain):
        written = set(program.writes(call))
        if written & found or (written & counted and not traits(call).moves):
            own = (i for i in program.reads(call) if not _is_shared(flow, fixed, i))
            found.update(written, own)
    return found


def _is_shared(flow: Flow, fixed: set[int], index: int) -> bool:
    program = flow.program
    results = (i for reader in flow.readers[index] for i in program.writes(program.chain[reader]))
    large = index in flow.constants and program.tensor(index).size > FEW_WEIGHTS
    return large and not fixed.issuperset(results)


def stretched(flow: Flow, samples: Sequence[Sample]) -> Iterator[Sample]:
    """A sample, repeated along its axes out to sizes that no sample reaches. Sums grow with those.

    Every size at its largest at once would be slow, and shows more only if they multiply.
    """
    if reads_squares(flow.program):  # It only averages over them, and its largest takes minutes.
        return
    symbols, points = flow.program.sizes, [flow.sizes_of(sample) for sample in samples]
    usable = [(point, s) for point, s in zip(points, samples, strict=True) if all(point.values())]
    apart = (LENGTH, ROWS) if _repeats_alike(flow.program) else ()
    for group in _multiplying(flow) if usable else ():
        most = {name: symbols[name].max for name in group if name not in apart}
        if not any(most.items() <= point.items() for point in points):
            point, sample = min(usable, key=lambda pair: np.prod([*(pair[0] | most).values()]))
            shapes = (shape_at(shape, point | most) for shape in flow.program.input_shapes.values())
            yield [
                array[np.ix_(*(np.arange(n) % m for n, m in zip(shape, array.shape, strict=True)))]
                for array, shape in zip(sample, shapes, strict=True)
            ]


def _repeats_alike(program: Program) -> bool:
    """Whether it is a step whose tokens meet only by their places in a KV cache.

    A repeated token then has the same place, and gives the same values again.
    """
    recurrent = any(RECURRENT in name for name in program.input_names)
    return is_packed(program) and ROWS in program.sizes and not recurrent


def _multiplying(flow: Flow) -> list[list[str]]:
    """Groups of sizes that have all been summed over, or computed with, on the way to a tensor."""
    program = flow.program
    absorbed: dict[int, frozenset[str]] = defaultdict(frozenset)

    def names(*lengths: object) -> set[str]:
        return {symbol.name for symbol in symbols_of(*lengths)}

    for call in program.chain if program.sizes else ():
        reads = program.reads(call)
        inherited = frozenset().union(*(absorbed[index] for index in reads))
        axes = names(*(length for index in reads for length in program.tensor(index).shape))
        numbers = names(*(e.value for i in call.args if isinstance(e := program.values[i], Scalar)))
        for index in program.writes(call):
            computes = flow.is_float(index) and not traits(call).moves
            own = (axes - names(*program.tensor(index).shape)) | numbers if computes else set()
            absorbed[index] = inherited | own
    groups = {*absorbed.values(), *(frozenset([name]) for name in program.sizes)}
    return sorted(sorted(g) for g in groups if g and not any(g < other for other in groups))
