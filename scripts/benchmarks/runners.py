"""Times one prepared subject on one runtime. Each function returns milliseconds, by measure."""

from __future__ import annotations

import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scripts.benchmarks.report import BACKENDS
from wgtorch.runtime.gpu.profiling import milliseconds, profile, resident_runs, warm_up

RUNS, WARM_UP_SECONDS = 3, 0.2
WINDOW_MS = 300
"""A shared host's speed changes from moment to moment, so a measure lasts at least this long."""
Figures = dict[str, Any]


def _inputs(folder: Path) -> list[NDArray[Any]]:
    return list(np.load(folder / "inputs.npz").values())


def _error(folder: Path, outputs: list[NDArray[Any]]) -> float:
    expected = np.load(folder / "expected.npy").astype(np.float64)
    return float(np.linalg.norm(outputs[0] - expected) / np.linalg.norm(expected))


def steady(action: Callable[[], Any], runs: int = RUNS) -> float:
    warm_up(action, WARM_UP_SECONDS)
    times = milliseconds(action, runs)
    while sum(times) < WINDOW_MS:
        times += milliseconds(action, runs)
    return statistics.median(times)


def _measure(
    folder: Path, started: float, run: Callable[[], Any], repeated: Callable[[], Any], burst: int
) -> Figures:
    """`repeated` gives an action that makes `burst` runs on the GPU, with one read-back."""
    first = run()
    load = 1e3 * (time.perf_counter() - started)
    if not burst:
        return {"load": load}
    action = repeated()
    resident = steady(action) / burst
    latency = steady(run)
    error = max(_error(folder, outputs) for outputs in (first, action(), run()))
    return {"load": load, "latency": latency, "resident": resident, "error": error}


def in_python(folder: Path, side: str, burst: int) -> Figures:
    """With a `burst` of 0, only the load is timed."""
    return _peer(folder, burst) if side == "peer" else _ours(folder, side, burst)


def _ours(folder: Path, side: str, burst: int) -> Figures:
    from wgtorch import Runner, load, open_device

    inputs = _inputs(folder)
    started = time.perf_counter()
    device = open_device(backend=BACKENDS[side])
    with Runner(load(folder / "program"), device, choices={}) as runner:
        figures = _measure(
            folder,
            started,
            lambda: runner.run(*inputs),
            lambda: resident_runs(runner, inputs, burst),
            burst,
        )
        if not burst:
            return figures
        return figures | {
            "adapter": f"{runner.device.name}, {runner.device.info.driver}",
            "library": runner.device.info.library,
            "dispatches": runner.dispatch_count,
            "activations": runner.plan.activation_bytes,
            "input_bytes": runner.plan.bytes_of("input"),
            "flops": sum(dispatch.flops for dispatch in runner.plan.dispatches),
            "profile": [vars(row) for row in profile(runner, RUNS)],
        }


def peer_session(path: Path, *, capture: bool) -> Any:
    """ONNX Runtime's WebGPU provider, with validation off."""
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as provider

    if not any(each.ep_name == provider.get_ep_name() for each in ort.get_ep_devices()):
        ort.register_execution_provider_library("webgpu", provider.get_library_path())
    device = next(each for each in ort.get_ep_devices() if each.ep_name == provider.get_ep_name())
    options = ort.SessionOptions()
    options.enable_mem_pattern = not capture
    options.log_severity_level = 3
    settings = {"validationMode": "disabled", "enableInt64": "1"}
    options.add_provider_for_devices([device], settings | {"enableGraphCapture": f"{capture:d}"})
    return ort.InferenceSession(path, sess_options=options)


def _peer(folder: Path, burst: int) -> Figures:
    """With graph capture, its fastest mode, unless it refuses that for the model."""
    import onnxruntime as ort
    import onnxruntime_ep_webgpu  # noqa: F401 - loading it is not timed.
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail

    inputs, expected = _inputs(folder), np.load(folder / "expected.npy")
    started = time.perf_counter()
    try:
        session, captured = peer_session(folder / "model.onnx", capture=True), True
    except Fail:
        started = time.perf_counter()
        session, captured = peer_session(folder / "model.onnx", capture=False), False

    def resident(shape: tuple[int, ...], dtype: Any) -> Any:
        return session.create_ortvalue_from_shape_and_type(list(shape), dtype, "webgpu")

    binding = session.io_binding()
    values = [resident(array.shape, array.dtype.type) for array in inputs]
    for port, value in zip(session.get_inputs(), values, strict=True):
        binding.bind_ortvalue_input(port.name, value)
    (port,) = session.get_outputs()
    output = resident(expected.shape, np.float16 if "float16" in port.type else np.float32)
    binding.bind_ortvalue_output(port.name, output)

    def replay(count: int) -> Any:
        for _ in range(count):
            session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    def run() -> Any:
        for value, array in zip(values, inputs, strict=True):
            value.update_inplace(array)
        return replay(1)

    figures = _measure(folder, started, run, lambda: lambda: replay(burst), burst)
    return figures | {"version": ort.__version__, "captured": captured}


def in_node(folder: Path, side: str, burst: int, node_modules: Path) -> Figures:
    """The player, or onnxruntime-web, in a new Node process."""
    script = Path(__file__).with_name("time_player.mjs")
    command: list[str | Path] = ["node", script, node_modules, folder, side, str(burst)]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode:
        return {"failure": f"status {ended.returncode}: {ended.stderr[-200:]}"}
    figures: Figures = json.loads(ended.stdout.splitlines()[-1])
    return figures


def cuda_graph(name: str, burst: int, samples: Path) -> Figures:
    """The unfused module replayed as a CUDA graph: cuDNN and tensor cores, and no copies."""
    import torch

    from scripts.benchmarks.models import build, halved

    if not torch.cuda.is_available():
        return {}
    module, inputs = halved(*build(name, samples))
    module, inputs = module.cuda(), tuple(x.cuda() for x in inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            module(*inputs)
        with torch.cuda.graph(graph):
            module(*inputs)

    def repeated() -> None:
        for _ in range(burst):
            graph.replay()
        torch.cuda.synchronize()

    return {"resident": steady(repeated) / burst}
