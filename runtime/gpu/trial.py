"""A trial of matrix units of a kind that the kernels have not been run on.

Their WGSL is a draft, which each of Dawn's backends translates in its own way.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from dataclasses import replace

import numpy as np

from wgtorch.errors import WgtorchError
from wgtorch.ops import matrix_units, quantized
from wgtorch.ops.core.target import Target
from wgtorch.program.builder import Builder
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.loaded import LoadedPlan


def target_of(device: Device) -> Target:
    """The device's own, without matrix units that fail the trial."""
    trusted = device.software or device.target.fragment in (None, matrix_units.NVIDIA)
    return device.target if trusted or _passes(device) else replace(device.target, fragment=None)


@functools.lru_cache(maxsize=4)
def _passes(device: Device) -> bool:
    try:
        fault = None if _multiplies(device) else "a product came out wrong"
    except WgtorchError as error:
        fault = str(error)
    if fault:
        warnings.warn(f"the matrix units of {device.name} are not used: {fault}", stacklevel=4)
    return not fault


def _multiplies(device: Device) -> bool:
    """Two products of small whole numbers, one for each layout of a weight."""
    x, weight = np.random.default_rng(0).integers(-3, 4, (2, 64, 64))
    builder, words = Builder(), (weight + 128).astype("uint8").view("int32")
    given = builder.input("x", x.shape, "float16")
    stored = words, np.ones((64, 1), "float16"), weight.astype("float16")
    levels, scales, floats = map(builder.constant, stored)
    plain = builder.call("aten.linear.default", given, floats, None)
    program = builder.build([plain, builder.call(quantized.LINEAR, given, levels, scales, None, 8)])
    choices = dict.fromkeys(("matmul", "quantized"), matrix_units.USUAL.name)
    plan = compile_program(program, replace(device.target, choices=choices))
    with contextlib.closing(LoadedPlan(plan, program, device)) as loaded:
        loaded.write(plan.inputs[0].buffer, x.astype("float32"))
        loaded.execute(steps=loaded.steps)
        results = [loaded.read(port.buffer, "float32") for port in plan.outputs]
    return all(np.array_equal(result, (x @ weight.T).ravel()) for result in results)
