"""What a device can do: everything that kernel choice may depend on, besides shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

LOOP_BUDGET = 60_000
"""Loop trips that one invocation may make, all loops together.

Debian 12's lavapipe silently ends every loop once an invocation has made 65,535.
"""
MATRIX_FEATURE = "chromium-experimental-subgroup-matrix"


@dataclass(frozen=True)
class Fragment:
    """What matrix units (tensor cores) do at once: add an m by k times a k by n to sums in f32.

    A subgroup of at most `lanes` invocations holds each matrix. Apple's units sum in f32 only if
    each `operand` is f32 too.
    """

    m: int
    n: int
    k: int
    lanes: int
    operand: str = "f16"


@dataclass(frozen=True)
class Target:
    """The defaults describe any WebGPU device: default limits and no optional features."""

    f16: bool = False
    subgroups: bool = False
    software: bool = False
    cores: int = 16
    """Roughly how many workgroups it takes to occupy the device. WebGPU does not say."""
    storage_buffers: int = 8
    binding_bytes: int = 2**27
    buffer_bytes: int = 2**28
    workgroup_bytes: int = 16_384
    choices: Mapping[str, str] = field(default_factory=dict)
    """Kernel candidates to use in place of the default: by tuning key, or by family."""
    fragment: Fragment | None = None
    """That of its matrix units. It implies `f16` and `subgroups`."""
