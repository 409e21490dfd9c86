"""A compiled program as plain data. Python and the browser player replay the same Plan."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import msgspec

from wgtorch.ops import cache, cached_attention
from wgtorch.ops.core import size_text
from wgtorch.ops.core.layout import Layout, Strided
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Length, Point, ceil_div, shape_at, value_at

Storage = Literal["float32", "float16", "int32"]
MAX_GROUPS = 65_535
"""Along one axis of a dispatch."""
OPERATIONS_FOR_A_BYTE = 10


def item_bytes(storage: Storage) -> int:
    return 2 if storage == "float16" else 4


@dataclass(frozen=True)
class Weight:
    """The recipe for part of a weights buffer: a view of a source, padded with zeros to `shape`.

    The source is the index of one of the program's constants, several whose rows are joined, or
    the bytes of a table that the compiler made, already of the storage type.
    """

    offset: int
    storage: Storage
    shape: tuple[int, ...]
    layout: Layout
    source: int | tuple[int, ...] | bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape) * item_bytes(self.storage)


@dataclass(frozen=True)
class Buffer:
    """`size` is a positive multiple of 16.

    Scratch and output buffers are reused within a run, at several offsets, so an output's
    buffer may be larger than the output. Inputs are never overwritten. A state buffer starts
    with its `weights`, or as zeros, and a reset makes it so again.
    """

    role: Literal["input", "output", "weights", "scratch", "state", "status"]
    size: int
    weights: tuple[Weight, ...] = ()


@dataclass(frozen=True)
class Port:
    """A tensor input or output: dense and row-major at the start of a buffer.

    `dtype` is what the program declares. In the buffer every float is an f32, and every
    other dtype an i32.
    """

    name: str
    shape: tuple[Length, ...]
    dtype: str
    buffer: int


@dataclass(frozen=True)
class StatePort(Port):
    """Unlike an input or output, it may be stored in half precision."""

    storage: Storage


class Binding(NamedTuple):
    """A storage buffer range, bound in group 0 at its position in `Dispatch.bindings`."""

    buffer: int
    offset: int
    size: int
    writable: bool
    storage: Storage


@dataclass(frozen=True)
class Observation:
    """Where entry `value` of the program can be read, straight after the dispatch that lists it."""

    value: int
    buffer: int
    storage: Storage
    layout: Layout

    def window(self) -> tuple[int, int, Layout]:
        """The start and size in bytes of the whole words that hold it, and its layout in them."""
        *outer, last = self.layout
        if self.layout[0].size == 0:
            return 0, 0, (Strided.dense(self.layout[0].shape),)
        width = item_bytes(self.storage)
        steps = [(n - 1) * stride for n, stride in zip(last.shape, last.strides, strict=True)]
        start = (last.offset + sum(min(step, 0) for step in steps)) * width // 4 * 4
        end = ceil_div((last.offset + sum(max(step, 0) for step in steps) + 1) * width, 4) * 4
        return start, end - start, (*outer, replace(last, offset=last.offset - start // width))


@dataclass(frozen=True)
class Dispatch:
    """One run of `Plan.shaders[shader]`, whose entry point is `main`.

    `calls` are the positions in the chain whose work it does. `key` identifies its problem for
    tuning, and `kernel` is the one of its `candidates` that it runs. If it has `sizes`, they are
    the i32s of a uniform buffer that is bound after `bindings`.
    """

    shader: int
    bindings: tuple[Binding, ...]
    groups: tuple[Length, int, int]
    family: str
    kernel: str
    candidates: tuple[str, ...]
    key: str
    calls: tuple[int, ...]
    observations: tuple[Observation, ...]
    flops: Length
    bytes: Length
    sizes: tuple[Length, ...] = ()

    @property
    def is_per_key(self) -> bool:
        """Whether `work` is for each key that its tokens attend to, which only the host knows."""
        return self.family == cached_attention.FAMILY

    @property
    def work(self) -> Length:
        """In operations, to which its time is roughly proportional. Little of a cache is moved."""
        moved = 0 if self.is_per_key or self.family == cache.FAMILY else self.bytes
        return self.flops + OPERATIONS_FOR_A_BYTE * moved

    def at(self, point: Point) -> Dispatch:
        return replace(
            self,
            groups=(value_at(self.groups[0], point), *self.groups[1:]),
            observations=tuple(
                replace(seen, layout=tuple(level.at(point) for level in seen.layout))
                for seen in self.observations
            ),
            flops=value_at(self.flops, point),
            bytes=value_at(self.bytes, point),
            sizes=shape_at(self.sizes, point),
        )


@dataclass(frozen=True)
class Tier:
    """The dispatches for runs whose load is at most `limit`."""

    limit: int
    dispatches: tuple[Dispatch, ...]


@dataclass(frozen=True)
class Plan:
    """Write the inputs, run the dispatches in order, and read the outputs.

    `features` are those that the shaders use: `shader-f16` and `subgroups`. A browser must put
    `enable subgroups;` before a shader that names a subgroup builtin, since naga rejects it.
    If there are `faults`, one buffer has the role `status`: a first u32 of n > 0 after a run
    means that the run failed with `faults[n - 1]`, and the host must clear it. The first
    `overflows` of them are float16 stores that were given a finite value beyond their range.

    Where `sizes` vary, the buffers have room for the largest, and `dispatches` are right at any.
    Each of the `smaller` tiers does the same work with kernels that are faster for its sizes.
    A run's load is the product of the sizes that `load` names.

    The first `held` dispatches of every tier depend only on the program's held inputs. Their
    results are kept, so a host that has not changed those inputs since may skip them.
    """

    shaders: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    dispatches: tuple[Dispatch, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    faults: tuple[str, ...]
    features: frozenset[str]
    sizes: tuple[Symbol, ...] = ()
    smaller: tuple[Tier, ...] = ()
    load: tuple[str, ...] = ()
    state: tuple[StatePort, ...] = ()
    held: int = 0
    overflows: int = 0

    @property
    def tiers(self) -> tuple[Tier, ...]:
        most = math.prod(symbol.max for symbol in self.sizes if symbol.name in self.load)
        return (*self.smaller, Tier(most, self.dispatches))

    def tier_at(self, point: Point) -> int:
        product = math.prod(point[name] for name in self.load)
        return sum(tier.limit < product for tier in self.smaller)

    def at(self, point: Point) -> Plan:
        """What a run at these sizes does, in plain numbers: the same shaders and buffers."""
        if not self.sizes:
            return self
        dispatches = self.tiers[self.tier_at(point)].dispatches
        used = {old: new for new, old in enumerate(sorted({each.shader for each in dispatches}))}
        return replace(
            self,
            shaders=tuple(self.shaders[old] for old in used),
            dispatches=tuple(replace(d.at(point), shader=used[d.shader]) for d in dispatches),
            inputs=tuple(replace(p, shape=shape_at(p.shape, point)) for p in self.inputs),
            outputs=tuple(replace(p, shape=shape_at(p.shape, point)) for p in self.outputs),
            sizes=(),
            smaller=(),
            load=(),
        )

    def bytes_of(self, *roles: str) -> int:
        return sum(buffer.size for buffer in self.buffers if buffer.role in roles)

    @property
    def activation_bytes(self) -> int:
        return self.bytes_of("input", "output", "scratch")

    def to_json(self) -> dict[str, Any]:
        """The document that the cache keeps whole, and a bundle in part."""
        document: dict[str, Any] = msgspec.to_builtins(self, order="deterministic", enc_hook=repr)
        return document

    @staticmethod
    def from_json(text: bytes, sizes: Iterable[Symbol] = ()) -> Plan:
        read = size_text.reader(sizes)

        def length(kind: type, written: int | str) -> int:
            return read(written) if isinstance(written, str) else written

        return msgspec.json.decode(text, type=Plan, dec_hook=length)
