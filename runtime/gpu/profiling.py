"""Measures a program: load time, latency, memory, and where the GPU's time goes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import Point, shape_at
from wgtorch.program import generation, steps
from wgtorch.program.capacity import SNAPSHOTS
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import chosen_sizes
from wgtorch.runtime.compiler.plan import Plan, Port
from wgtorch.runtime.gpu.device import DeviceChoice, open_device
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.runtime.gpu.timing import NoTimestampsError, time_passes
from wgtorch.runtime.inputs import check_inputs, sizes_of_inputs, storage_of

RESIDENT_RUNS = 20
WARM_UP_SECONDS = 0.5
DECODING_PLACE = 128


@dataclass(frozen=True)
class DispatchTime:
    index: int
    kernel: str
    problem: str
    operators: tuple[str, ...]
    module: str
    microseconds: float
    gflops: float
    gigabytes_per_second: float


@dataclass(frozen=True)
class Benchmark:
    """`latency_ms` is by percentile. `dispatches` is empty without working timestamps."""

    adapter: str
    library: str
    runs: int
    load_ms: float
    first_run_ms: float
    latency_ms: dict[str, float]
    resident_ms: float
    memory_bytes: dict[str, int]
    dispatch_count: int
    dispatches: list[DispatchTime]
    sizes: Point


def sample_inputs(ports: Sequence[Port]) -> list[NDArray[Any]]:
    """Seeded noise for floats. Integers are 0, the one index that is always valid; masks are on."""
    random = np.random.default_rng(0)
    return [
        random.standard_normal(port.shape, np.float32)
        if storage_of(port.dtype) == "float32"
        else np.full(port.shape, port.dtype == "bool", port.dtype)
        for port in ports
    ]


def placed(program: Program | Model, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """A generator's tokens get places some way into a text, since attention's work follows them."""
    if not (isinstance(program, Program) and steps.is_packed(program)):
        return arrays
    context = generation.Generation.of(program).context
    past = max(min(DECODING_PLACE - 1, context - arrays[0].size), 0)
    return steps.made_up_inputs(program, arrays, context, past)


def warm_up(action: Callable[[], object], seconds: float = WARM_UP_SECONDS) -> None:
    """An idle GPU runs at a fifth of its clock speed, and takes a moment of work to speed up."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        action()


def milliseconds(
    action: Callable[[], object], runs: int, untimed: Callable[[], object] = lambda: None
) -> list[float]:
    """`untimed` goes before each."""
    times = []
    for _ in range(runs):
        untimed()
        start = time.perf_counter()
        action()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def resident_runs(runner: Runner, arrays: Sequence[Any], count: int) -> Callable[[], object]:
    """An action that makes `count` runs back to back on the GPU, and reads the last back."""
    runner.run(*arrays)
    inputs: list[GpuTensor] = runner.inputs

    def action() -> object:
        for _ in range(count):
            outputs = runner.submit(*inputs)
        return [output.numpy() for output in outputs]

    return action


def benchmark(
    program: Program | Model,
    arrays: Sequence[Any] | None,
    device: DeviceChoice,
    runs: int,
    sizes: Point | None = None,
) -> Benchmark:
    """Without arrays, on made-up inputs of these sizes. One that is not given is the example's.

    A generator is timed on one token, unless its sizes are given. Every run, and every burst of
    resident ones, starts from the initial state: a state may fill up, or grow without limit.
    """
    if generation.generates(program):
        place = min(DECODING_PLACE, generation.Generation.of(program).context)
        one = {steps.LENGTH: 1, steps.ROWS: 1, steps.START: place}
        sizes = {name: one[name] for name in one.keys() & program.sizes} | {**(sizes or {})}
    opened = open_device(device)
    start = time.perf_counter()
    with Runner(program, opened) as runner:
        load_ms = 1e3 * (time.perf_counter() - start)
        point = sizes_of_inputs(program, arrays) if arrays else chosen_sizes(program, sizes or {})
        ports = [Port(n, shape_at(t.shape, point), t.dtype, 0) for n, t in program.inputs.items()]
        inputs = check_inputs(ports, arrays or placed(program, sample_inputs(ports)), {})
        (first_run_ms,) = milliseconds(lambda: runner.run(*inputs), 1)
        plans = [_last_plan(each) for each in _parts(runner).values()]
        rewind = functools.partial(_rewind, runner)
        warm_up(lambda: (rewind(), runner.run(*inputs)))
        latencies = milliseconds(lambda: runner.run(*inputs), runs, rewind)
        burst = _runs_in_a_row(runner, inputs, min(runs, RESIDENT_RUNS))
        rewind()
        # The first burst builds up the stock of encoded commands.
        action = resident_runs(runner, inputs, burst)
        _, *bursts = milliseconds(action, 1 + max(runs // burst, 1), rewind)
        rewind()
        try:
            dispatches = [
                replace(row, module=".".join(filter(None, (name, row.module))))
                for name, each in _parts(runner).items()
                for row in profile(each, min(runs, 9))
            ]
        except NoTimestampsError:
            dispatches = []
        return Benchmark(
            adapter=opened.name,
            library=opened.info.library,
            runs=runs,
            load_ms=load_ms,
            first_run_ms=first_run_ms,
            latency_ms={f"p{p}": float(np.percentile(latencies, p)) for p in (0, 50, 90, 99)},
            resident_ms=float(np.median(bursts)) / burst,
            memory_bytes={
                "weights": sum(plan.bytes_of("weights") for plan in plans),
                "activations": sum(plan.activation_bytes for plan in plans),
                **({"state": sum(p.bytes_of("state") for p in plans)} if _keeps(runner) else {}),
            },
            dispatch_count=sum(len(plan.dispatches) for plan in plans),
            dispatches=dispatches,
            sizes=point,
        )


def _parts(runner: Runner) -> dict[str, Runner]:
    return getattr(runner, "programs", {"": runner})


def _keeps(runner: Runner) -> bool:
    return any(each.plan.state for each in _parts(runner).values())


def _last_plan(runner: Runner) -> Plan:
    return runner.plan.at(runner._fit.point if runner._fit else {})


def _rewind(runner: Runner) -> None:
    if _keeps(runner):
        runner.reset()
        runner.wait()


def _runs_in_a_row(runner: Runner, inputs: Sequence[Any], most: int) -> int:
    """How many runs the state has room for: a counter may come to the end of its cache."""
    _rewind(runner)
    for done in range(most if _keeps(runner) else 0):
        try:
            runner.run(*inputs)
        except WgtorchError:
            if not done:
                raise
            return done
    return most


def profile(runner: Runner, runs: int) -> list[DispatchTime]:
    """Each dispatch's median time, in its place in the run, on the inputs of the last run.

    The runner's state is put back afterwards.
    """
    fit, state = runner._fit, runner.state()
    passes = [[step] for step in runner._loaded.steps_for(fit)]
    try:
        seconds = np.median(time_passes(runner.device, passes * runs).reshape(runs, -1), axis=0)
    finally:
        runner.reset(state)
    rows = []
    for index, dispatch in enumerate(_last_plan(runner).dispatches):
        calls = [runner.program.chain[position] for position in dispatch.calls]
        modules = [call.source.module for call in calls if call.source and call.source.module]
        taken = max(float(seconds[index]), 1e-9)
        row = DispatchTime(
            index=index,
            kernel=f"{dispatch.family} {dispatch.kernel}" if dispatch.key else dispatch.family,
            problem=dispatch.key.partition(" ")[2],
            operators=tuple(call.name for call in calls),
            module=modules[0] if modules else "",
            microseconds=taken * 1e6,
            gflops=dispatch.flops / taken / 1e9,
            gigabytes_per_second=dispatch.bytes / taken / 1e9,
        )
        rows.append(row)
    return rows


def profile_step(
    program: Program,
    device: DeviceChoice = None,
    *,
    rows: int = 1,
    tokens: int = 1,
    past: int = DECODING_PLACE,
    runs: int = 5,
) -> list[DispatchTime]:
    """A generator's step with its sampler: `rows` replies each read `tokens` after `past` others.

    The defaults are decode. Prefill has many tokens, up to the program's chunk.
    """
    require(steps.is_packed(program), "only a step that packs its rows can be profiled alone")
    context = 2 * (past + tokens)
    # Each row has its own copies of a recurrent state.
    table = [steps.Row(n, past, tokens, n * SNAPSHOTS, n * SNAPSHOTS + 1) for n in range(rows)]
    ids = np.random.default_rng(0).integers(generation.vocabulary_of(program), size=rows * tokens)
    names, width = program.input_names, steps.width_of(program)
    arrays = steps.step_inputs(names, ids, table, context, width=width)
    with Runner(generation.with_sampler(program, context, rows), device) as runner:
        for port in runner.plan.inputs[len(arrays) :]:  # All zeros are greedy decoding.
            arrays.append(np.zeros((rows, port.shape[1]), port.dtype))
        warm_up(lambda: runner.run(*arrays), 0 if runner.device.software else WARM_UP_SECONDS)
        runner.run(*arrays)
        return profile(runner, runs)


def chrome_trace(dispatches: Sequence[DispatchTime]) -> dict[str, Any]:
    """The profile as trace events, end to end, for Perfetto or chrome://tracing."""
    events, now = [], 0.0
    for row in dispatches:
        event = {"name": row.module or row.kernel, "cat": row.kernel, "ph": "X", "args": vars(row)}
        events.append({**event, "ts": now, "dur": row.microseconds, "pid": 0, "tid": 0})
        now += row.microseconds
    return {"traceEvents": events, "displayTimeUnit": "ns"}
