"""A compiled program as plain data. Python and the browser player replay the same Plan."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from wgtorch.ops.core.layout import Layout

Storage = Literal["float32", "float16", "int32"]


def item_bytes(storage: Storage) -> int:
    return 2 if storage == "float16" else 4


@dataclass(frozen=True)
class Weight:
    """The recipe for part of a weights buffer: a view of a source, padded with zeros to `shape`.

    The source is the index of one of the program's constants, or the bytes of a table that the
    compiler made, already of the storage type.
    """

    offset: int
    storage: Storage
    shape: tuple[int, ...]
    layout: Layout
    source: int | bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape) * item_bytes(self.storage)


@dataclass(frozen=True)
class Buffer:
    """`size` is a positive multiple of 16.

    Scratch and output buffers are reused within a run, at several offsets, so an output's
    buffer may be larger than the output. Inputs are never overwritten.
    """

    role: Literal["input", "output", "weights", "scratch", "status"]
    size: int
    weights: tuple[Weight, ...] = ()


@dataclass(frozen=True)
class Port:
    """A tensor input or output: dense and row-major at the start of a buffer.

    `dtype` is what the program declares. In the buffer every float is an f32, and every
    other dtype an i32.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    buffer: int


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


@dataclass(frozen=True)
class Dispatch:
    """One run of `Plan.shaders[shader]`, whose entry point is `main`.

    `calls` are the positions in the chain whose work it does. `key` identifies its problem for
    tuning, and `kernel` is the one of its `candidates` that it runs.
    """

    shader: int
    bindings: tuple[Binding, ...]
    groups: tuple[int, int, int]
    family: str
    kernel: str
    candidates: tuple[str, ...]
    key: str
    calls: tuple[int, ...]
    observations: tuple[Observation, ...]
    flops: int
    bytes: int


@dataclass(frozen=True)
class Plan:
    """Write the inputs, run the dispatches in order, and read the outputs.

    `features` are those that the shaders use: `shader-f16` and `subgroups`. A browser must put
    `enable subgroups;` before a shader that names a subgroup builtin, since naga rejects it.
    If there are `faults`, one buffer has the role `status`: a first u32 of n > 0 after a run
    means that the run failed with `faults[n - 1]`, and the host must clear it.
    """

    shaders: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    dispatches: tuple[Dispatch, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    faults: tuple[str, ...]
    features: frozenset[str]

    def bytes_of(self, *roles: str) -> int:
        return sum(buffer.size for buffer in self.buffers if buffer.role in roles)

    @property
    def activation_bytes(self) -> int:
        return self.bytes_of("input", "output", "scratch")

    def to_json(self) -> dict[str, Any]:
        """The document that the cache keeps whole, and a bundle in part."""
        document: dict[str, Any] = msgspec.to_builtins(self, order="deterministic")
        return document

    @staticmethod
    def from_json(text: bytes) -> Plan:
        return msgspec.json.decode(text, type=Plan)
