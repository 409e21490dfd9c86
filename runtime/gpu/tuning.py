"""Times every kernel candidate on this device, and keeps those that are faster and still right."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.core.sizes import Point
from wgtorch.ops.packed_tiles import PREFIX, ROUNDINGS
from wgtorch.program.model import Program
from wgtorch.program.sizing import chosen_sizes
from wgtorch.runtime.compiler.compilation import Compilation
from wgtorch.runtime.compiler.plan import Plan
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.loaded import LoadedPlan
from wgtorch.runtime.gpu.profiling import placed, sample_inputs
from wgtorch.runtime.gpu.timing import time_passes
from wgtorch.runtime.gpu.trial import target_of
from wgtorch.runtime.inputs import check_inputs, sizes_of_inputs

MARGIN = 0.97
"""A candidate must beat the default by more than timing noise."""
AGREEMENT = {"float32": 1e-4, "float16": 2e-3, "int32": 0.0}
"""How far two kernels may differ, as a share of the largest value: they add in different orders."""


@dataclass(frozen=True)
class Tuned:
    """`rejected` are candidates that were faster than the choice, but gave another answer."""

    key: str
    uses: int
    default: str
    choice: str
    microseconds: dict[str, float]
    rejected: tuple[str, ...]


def tune(
    program: Program,
    device: Device,
    arrays: Sequence[Any] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    sizes: Point | None = None,
) -> list[Tuned]:
    """Walk through one run, trying the candidates of each distinct problem on its real data.

    Where sizes vary there is a run for each tier, and the arrays serve the one that they fall in.
    With `sizes` there is only one, at those or the arrays'.
    """
    compilation = Compilation(program, target_of(device), fuse=True, on_shader=device.prepare)
    plan = compilation.plan()
    runs: list[tuple[Point, Sequence[Any] | None]] = [
        (point, None) for _, point in compilation.tiers
    ]
    point = sizes_of_inputs(program, arrays) if arrays else chosen_sizes(program, sizes or {})
    if sizes:
        runs = [(point, arrays)]
    elif arrays:
        runs[plan.tier_at(point)] = point, arrays
    results: dict[str, Tuned] = {}
    steps = (
        step
        for point, given in runs
        for step in _walk(program, compilation, plan, device, point, given, results)
    )
    total = sum(len(plan.tiers[plan.tier_at(point)].dispatches) for point, _ in runs)
    for done, _ in enumerate(steps, 1):
        progress(done, total)
    return list(results.values())


def _walk(
    program: Program,
    compilation: Compilation,
    whole: Plan,
    device: Device,
    point: Point,
    arrays: Sequence[Any] | None,
    results: dict[str, Tuned],
) -> Iterator[None]:
    """Add to the results, and yield after each dispatch."""
    plan, tier = whole.at(point), whole.tier_at(point)
    inputs = check_inputs(plan.inputs, arrays or placed(program, sample_inputs(plan.inputs)), {})
    keys = [dispatch.key for dispatch in plan.dispatches]
    loaded = LoadedPlan(plan, program, device)
    with contextlib.closing(loaded), device.reporting("tune the program"):
        for port, array in zip(plan.inputs, inputs, strict=True):
            loaded.write(port.buffer, array)
        for position, dispatch in enumerate(plan.dispatches):
            if len(dispatch.candidates) > 1 and dispatch.key not in results:
                variants = [compilation.dispatch(position, n, tier) for n in dispatch.candidates]
                shaders = compilation.shaders
                pipelines = device.pipelines([shaders[variant.shader] for variant in variants])
                steps = {
                    variant.kernel: loaded.bind(variant.at(point), pipeline)
                    for variant, pipeline in zip(variants, pipelines, strict=True)
                }
                results[dispatch.key] = _contest(loaded, position, steps, keys.count(dispatch.key))
            loaded.execute(steps=[loaded.steps[position]])
            yield
        loaded.check_status()


def _contest(loaded: LoadedPlan, position: int, steps: dict[str, native.Step], uses: int) -> Tuned:
    # Candidates of attention split its keys in their own ways, and agree only once joined.
    dispatch, *following = loaded.plan.dispatches[position : position + 2]
    joins = [each for each in following if each.family == "join"]
    joining = loaded.steps[position + 1 :][: len(joins)]
    written = [b for each in (dispatch, *joins) for b in each.bindings if b.writable]
    results = [b for b in (dispatch, *joins)[-1].bindings if b.writable]
    before = [loaded.read(binding.buffer, "uint32") for binding in written]

    def rewind() -> None:
        for binding, contents in zip(written, before, strict=True):
            loaded.write(binding.buffer, contents)

    def answer(name: str) -> list[NDArray[Any]]:
        rewind()
        loaded.execute(steps=[steps[name], *joining])
        return [
            loaded.read(b.buffer, "uint8")[b.offset :][: b.size].view(b.storage) for b in results
        ]

    seconds = dict(zip(steps, measure(loaded.device, list(steps.values())), strict=True))
    expected, choice, rejected = answer(dispatch.kernel), dispatch.kernel, []
    for name in sorted(seconds, key=seconds.__getitem__):
        if seconds[name] > MARGIN * seconds[dispatch.kernel]:
            break
        packed = any(each.startswith(PREFIX) for each in (name, dispatch.kernel))
        if all(_agree(*pair, packed) for pair in zip(answer(name), expected, strict=True)):
            choice = name
            break
        rejected.append(name)
    rewind()
    microseconds = {name: 1e6 * taken for name, taken in seconds.items()}
    return Tuned(dispatch.key, uses, dispatch.kernel, choice, microseconds, tuple(rejected))


def measure(device: Device, steps: Sequence[native.Step]) -> list[float]:
    """Each dispatch's best time, repeated enough that the cost of a pass does not count."""
    rough = time_passes(device, [[step] for step in steps])
    repeats = [int(np.clip(2e-4 / max(taken, 1e-6), 1, 10)) for taken in rough]
    passes = [[step] * count for step, count in zip(steps, repeats, strict=True)]
    best = time_passes(device, passes * 3).reshape(3, -1).min(axis=0)
    return [float(taken) / count for taken, count in zip(best, repeats, strict=True)]


def _agree(actual: NDArray[Any], expected: NDArray[Any], packed: bool) -> bool:
    # Identical elements include what neither kernel wrote, which may be anything.
    differs = actual.view(f"u{actual.itemsize}") != expected.view(f"u{actual.itemsize}")
    got, wanted = actual[differs].astype(np.float64), expected[differs].astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    share = AGREEMENT[expected.dtype.name]
    if packed and share:  # Its sums are rounded to f16, however the result is stored.
        share = ROUNDINGS * AGREEMENT["float16"]
    return np.allclose(got, wanted, 0, share * scale, equal_nan=True)
