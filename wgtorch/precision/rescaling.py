"""Moves tensors into float16's range by powers of two, without changing the program's function.

ReLU, pooling, views and sums commute with a positive factor, so the tensors that they join form a
group with one exponent. A layer with constant weights can put any factor between the group that
it reads and the one that it writes. Every other operator, and each input and output, pins its
group where it is. A power of two changes no mantissa, so in float32 the result is the same bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from wgtorch.ops import convolution
from wgtorch.ops.core.sizes import varies
from wgtorch.precision.ranges import Range
from wgtorch.program.contents import with_items
from wgtorch.program.model import Call, Null, Program, Scalar, Tensor
from wgtorch.reference.flow import Flow
from wgtorch.reference.traits import aten_name, traits

_COMFORT = 3
"""Doublings to spare beyond which a smaller shift is preferred."""


class _Role(Enum):
    SAME = auto()
    """Takes the result's factor: an operand of a sum, a bias, a clamp bound."""
    INPUT = auto()
    """Has a factor of its own."""
    WEIGHT = auto()
    """A constant that takes the result's factor over the input's."""


@dataclass(frozen=True)
class _Use:
    """A constant argument whose exponent is that of `result`, less that of `input`."""

    position: int
    slot: int
    result: int
    input: int | None


@dataclass(frozen=True)
class Rescaled:
    """`exponents` holds the computed tensors that changed, and `groups` sorts them by factor."""

    program: Program
    ranges: dict[int, Range]
    exponents: dict[int, int]
    groups: list[list[int]]


def rescale(flow: Flow, ranges: Mapping[int, Range], pinned: set[int]) -> Rescaled:
    """Shift each group that is out of range, if that brings it and its weights into range."""
    return _Groups(flow, ranges, pinned).rescaled()


class _Groups:
    def __init__(self, flow: Flow, ranges: Mapping[int, Range], pinned: set[int]) -> None:
        self._flow, self._program, self._ranges = flow, flow.program, ranges
        self._parents: dict[int, int] = {}
        self._uses: list[_Use] = []
        pinned = {*pinned, *flow.inputs, *flow.program.output_ids}
        pinned.update(index for index, known in ranges.items() if known.mask)
        for position in range(len(flow.program.chain)):
            pinned.update(self._link(position))
        self._members: dict[int, list[int]] = defaultdict(list)
        for index in flow.producers:
            if index in ranges and self._constant(index) is None:
                self._members[self._root(index)].append(index)
        for index in pinned:
            self._members.pop(self._root(index), None)
        self._touching: dict[int, list[_Use]] = defaultdict(list)
        for use in self._uses:
            self._touching[self._root(use.result)].append(use)
            if use.input is not None:
                self._touching[self._root(use.input)].append(use)
        self._shifts: dict[int, int] = defaultdict(int)

    def rescaled(self) -> Rescaled:
        troubled = [group for group in self._members if self._spare(group, 0) < 0]
        # Neighbouring groups share a weight, so each is placed alone before they are adjusted.
        for with_weights in (False, True, True):
            for group in troubled:
                self._shifts[group] = max(
                    sorted(range(-100, 101), key=abs),
                    key=lambda shift: min(self._spare(group, shift, with_weights), _COMFORT),
                )
        while failed := [g for g in troubled if self._spare(g, self._shifts[g]) < 0]:
            self._shifts[failed[0]] = 0
            troubled.remove(failed[0])
        return self._rewrite()

    def _link(self, position: int) -> Iterator[int]:
        """Join a call's tensors to their groups, and yield those that it pins."""
        program, call = self._program, self._program.chain[position]
        results = [index for index in program.writes(call) if self._flow.is_float(index)]
        if results and self._constant(results[0]) is not None:
            return
        roles = self._roles(call) if results else {}
        if not roles:
            yield from results
        source = next((call.args[s] for s, role in roles.items() if role is _Role.INPUT), None)
        for slot, argument in enumerate(call.args[:-1]):
            entry, role = program.values[argument], roles.get(slot)
            if role is _Role.SAME and isinstance(entry, Scalar) and varies(entry.value):
                yield results[0]  # A size is a whole number, which cannot take a factor.
            if role and self._is_fixed(argument):
                is_weight = role is _Role.WEIGHT
                self._uses.append(_Use(position, slot, results[0], source if is_weight else None))
                continue
            for index in with_items(program.values, argument):
                if not isinstance(program.values[index], Tensor) or role is _Role.INPUT:
                    continue
                if role is _Role.SAME:
                    self._join(index, results[0])
                if role is None or index not in self._ranges or self._constant(index) is not None:
                    yield index
        for index in results[1:]:
            self._join(index, results[0])

    def _roles(self, call: Call) -> dict[int, _Role]:
        same, source, weight = _Role.SAME, _Role.INPUT, _Role.WEIGHT
        name, entries = aten_name(call), [self._program.values[index] for index in call.args[:-1]]
        if call.name in convolution.NAMES or name == "linear":
            roles = {0: source, 1: weight, 2: same, 9: same, 10: same}
        elif name == "addmm":
            roles = {0: same, 1: source, 2: weight}
        elif name in ("mm", "bmm", "mul"):
            roles = (
                {1: source, 0: weight} if self._is_fixed(call.args[0]) else {0: source, 1: weight}
            )
        elif name in ("add", "sub", "maximum", "minimum"):
            return {0: same, 1: same}
        elif name == "clamp" or (
            name == "hardtanh" and len(entries) == 3 and Null() not in entries
        ):
            return {0: same, 1: same, 2: same}
        elif name == "constant_pad_nd":
            return {0: same, 2: same}
        else:
            return {0: same} if traits(call).homogeneous else {}
        slots = {role: slot for slot, role in roles.items()}
        factors = [call.args[slots[source]], call.args[slots[weight]]]
        if self._is_fixed(factors[1]) and not self._is_fixed(factors[0]):
            return roles
        # In a product of two activations, such as a gate, the larger one carries the factor.
        larger = max(factors, key=lambda index: self._ranges.get(index, Range()).peak)
        roles = {slot: role for slot, role in roles.items() if role is same}
        return {**roles, slots[source if larger == factors[0] else weight]: same}

    def _is_fixed(self, index: int) -> bool:
        if isinstance(entry := self._program.values[index], Scalar):
            return not varies(entry.value)
        return self._constant(index) is not None

    def _constant(self, index: int) -> int | None:
        """The float constant that a value is, directly or as the only use of a prepack."""
        flow = self._flow
        if index in flow.producers and len(flow.readers[index]) == 1:
            call = self._program.chain[flow.producers[index]]
            index = call.args[0] if call.name == "et_vk.prepack.default" else index
        return index if index in flow.constants and flow.is_float(index) else None

    def _root(self, index: int) -> int:
        while (parent := self._parents.get(index, index)) != index:
            self._parents[index] = index = self._parents.get(parent, parent)
        return index

    def _join(self, first: int, second: int) -> None:
        self._parents[self._root(second)] = self._root(first)

    def _exponent(self, use: _Use) -> int:
        below = 0 if use.input is None else self._shifts[self._root(use.input)]
        return self._shifts[self._root(use.result)] - below

    def _spare(self, group: int, shift: int, with_weights: bool = True) -> float:
        """The fewest doublings that any tensor of the group, or constant next to it, has spare."""
        before, self._shifts[group] = self._shifts[group], shift
        spare = [self._ranges[index].spare(shift) for index in self._members[group]]
        for use in self._touching[group] if with_weights else ():
            constant = self._constant(self._program.chain[use.position].args[use.slot])
            if constant is not None and constant in self._ranges:
                known, exponent = self._ranges[constant], self._exponent(use)
                # A bias that vanishes was negligible beside the result that it is added to.
                spare.append((known.spare_above if use.input is None else known.spare)(exponent))
        self._shifts[group] = before
        return min(spare)

    def _rewrite(self) -> Rescaled:
        program, ranges = self._program, dict(self._ranges)
        values, chain = list(program.values), list(program.chain)
        for use in self._uses:
            if not (exponent := self._exponent(use)):
                continue
            position, slot = use.position, use.slot
            index = chain[position].args[slot]
            if index in self._flow.producers:
                ranges[index] = ranges[index].scaled(exponent)
                position, slot = self._flow.producers[index], 0
                index = chain[position].args[slot]
            # Other calls may share the entry, so the scaled one is a copy.
            match values[index]:
                case Scalar(int() | float() as number):
                    values.append(Scalar(number * 2.0**exponent))
                case Tensor(shape, _, data) if data is not None:
                    scaled = np.asarray(np.ldexp(data.astype("float32"), exponent))
                    ranges[len(values)] = ranges.get(index, Range()).scaled(exponent)
                    values.append(Tensor(shape, "float32", scaled))
            args = chain[position].args
            args = (*args[:slot], len(values) - 1, *args[slot + 1 :])
            chain[position] = replace(chain[position], args=args)
        groups = [members for group, members in self._members.items() if self._shifts[group]]
        exponents = {i: self._shifts[self._root(i)] for members in groups for i in members}
        ranges.update({index: ranges[index].scaled(shift) for index, shift in exponents.items()})
        program = replace(program, chain=tuple(chain), values=tuple(values))
        return Rescaled(program, ranges, exponents, groups)
