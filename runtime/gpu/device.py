"""Finds adapters and opens devices. A process shares one device for each adapter."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import wgpu

from wgtorch.environment import variable
from wgtorch.errors import DeviceError, SoftwareAdapterWarning, WgtorchError, require
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler import templates
from wgtorch.runtime.gpu import backends, native, patches, workers

OPTIONAL_FEATURES = ("shader-f16", "subgroup", "subgroup-matrix")
CACHED_PIPELINES = 1024

DEFAULT_LIMITS: dict[str, int] = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffers-per-shader-stage": 12,
    "max-bind-groups": 4,
    "max-compute-workgroup-storage-size": 16_384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-buffer-size": 2**28,
    "max-storage-buffer-binding-size": 2**27,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}
"""What a browser grants. wgpu grants the adapter's best for any limit that is left out."""

_lock = threading.RLock()
_first_process: int | None = None


@dataclass(frozen=True)
class AdapterInfo:
    """`backend` is the system's interface, such as Vulkan, and `library` is wgpu or dawn."""

    name: str
    driver: str
    backend: str
    kind: str
    software: bool
    f16: bool
    subgroups: bool
    binding_bytes: int
    library: str = "wgpu"
    matrix_units: bool = False


class Device:
    """A wgpu device, what the compiler may assume about it, and its compiled pipelines.

    A driver takes a tenth of a second to make a device, so a program can be compiled meanwhile.
    """

    def __init__(
        self,
        adapter: wgpu.GPUAdapter,
        features: Collection[str],
        limits: Mapping[str, int],
        opening: workers.Job[wgpu.GPUDevice],
    ) -> None:
        self._opening, self.backend = opening, backends.of(adapter)
        has = functools.partial(self.backend.has, features)
        self.info = _describe(adapter)
        self.name, self.software = self.info.name, self.info.software
        self.target = Target(
            f16=has("shader-f16"),
            subgroups=has("subgroup"),
            software=self.software,
            # Too much parallelism costs a small card less than too little costs a large one.
            cores=128 if self.info.kind == "DiscreteGPU" else Target.cores,
            storage_buffers=min(limits["max-storage-buffers-per-shader-stage"], 16),
            # Shaders compute addresses in i32.
            binding_bytes=min(limits["max-storage-buffer-binding-size"], 2**31 - 16),
            buffer_bytes=limits["max-buffer-size"],
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            fragment=self.backend.fragment(adapter) if all(map(has, OPTIONAL_FEATURES)) else None,
        )
        self._compiling = functools.lru_cache(CACHED_PIPELINES)(self._start_compiling)
        self.idle_staging: list[native.Staging] = []

    @property
    def gpu(self) -> wgpu.GPUDevice:
        try:
            return self._opening.result()
        except RuntimeError as error:
            _open.cache_clear()  # The next try may succeed.
            raise WgtorchError(f"could not open {self.name}: {error}") from error

    @property
    def lost(self) -> bool:
        return self._opening.succeeded and native.is_lost(self.gpu)

    def prepare(self, source: str) -> None:
        """Start compiling a shader. Drivers compile on the calling thread, so workers do it."""
        self._compiling(source)

    def pipelines(self, sources: Sequence[str]) -> list[wgpu.GPUComputePipeline]:
        try:
            return [job.result() for job in [self._compiling(text) for text in sources]]
        except backends.errors():
            self._compiling.cache_clear()  # Memory may be free next time.
            raise

    def _start_compiling(self, source: str) -> workers.Job[wgpu.GPUComputePipeline]:
        return workers.start(self._compile, source)

    def _compile(self, source: str) -> wgpu.GPUComputePipeline:
        # On a software adapter a stray index would be a stray pointer in this process.
        module = self.backend.shader(self.gpu, source, checked=self.software)
        stage: Any = {"module": module, "entry_point": "main"}
        return self.gpu.create_compute_pipeline(layout="auto", compute=stage)

    @contextlib.contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        """Turn what the driver reports into a `DeviceError`."""
        errors: tuple[type[Exception], ...] = (*backends.errors(), MemoryError)
        try:
            yield
        except errors as error:
            # Python 3.11 crashes if it collects the memoryview that a failed write left there.
            traceback.clear_frames(error.__traceback__)
            reason = str(error).strip() or "out of memory"
            raise DeviceError(f"could not {action} on {self.name}: {reason}") from error

    def __repr__(self) -> str:
        return f"<Device {self.name}>"


DeviceChoice: TypeAlias = str | Device | wgpu.GPUDevice | None


def check_process() -> None:
    """A forked child has the driver's locks but not its threads, and would hang on any call."""
    global _first_process
    if _first_process is None:
        _first_process = os.getpid()
        if sys.platform == "linux":
            os.register_at_fork(after_in_child=patches.disown)
    require(
        not is_forked(),
        "WebGPU cannot be used in a process forked after its parent used it. Start workers with "
        "multiprocessing.get_context('spawn'), pass them the Program, and make a Runner there.",
    )


def is_forked() -> bool:
    return _first_process not in (None, os.getpid())


def list_adapters(backend: str | None = None) -> list[AdapterInfo]:
    check_process()
    with _lock:
        return [_describe(adapter) for adapter in _adapters(backend)]


def open_device(
    choice: DeviceChoice = None,
    *,
    strict: bool = False,
    features: Collection[str] = OPTIONAL_FEATURES,
    backend: str | None = None,
) -> Device:
    """Open a device, to pass as `device=` to a `Runner` or to `verify`.

    Args:
        choice: Part of an adapter's name, `high-performance`, `low-power`, or your own wgpu
            device. By default `WGTORCH_DEVICE` decides, or else `high-performance`.
        strict: Hold the device to WebGPU's default limits, as a browser does.
        features: The optional WebGPU features to use where the adapter has them.
        backend: `wgpu` or `dawn`. By default `WGTORCH_BACKEND` decides. Otherwise it is Dawn if
            that is installed and the adapter has matrix units.
    """
    check_process()
    if isinstance(choice, Device):
        return choice
    with _lock:
        if backends.is_a(choice, "GPUDevice"):
            return _adopt(choice)
        valid = choice is None or isinstance(choice, str)
        require(valid, f"device must be a name or a wgpu device, not {type(choice).__name__}")
        name = choice or variable("WGTORCH_DEVICE") or "high-performance"
        adapter = _choose(name, _adapters(backend))
        if _open(adapter, strict, frozenset(features)).lost:
            _open.cache_clear()
        return _open(adapter, strict, frozenset(features))


def _choose(choice: str, adapters: Sequence[wgpu.GPUAdapter]) -> wgpu.GPUAdapter:
    if not adapters:
        advice = "Update the graphics driver: wgtorch needs Vulkan, Metal or Direct3D 12."
        if sys.platform == "linux":
            advice = (
                "Install your GPU's Vulkan driver or, with no GPU, a software one:\n"
                "  sudo apt-get install --no-install-recommends mesa-vulkan-drivers"
            )
        raise WgtorchError(f"no WebGPU adapter was found. {advice}")
    if choice in ("high-performance", "low-power"):
        kinds = ["DiscreteGPU", "IntegratedGPU"][:: 1 if choice == "high-performance" else -1]
        pace = {kinds[0]: 0, kinds[1]: 1, "CPU": 3}
        return min(adapters, key=lambda adapter: pace.get(adapter.info["adapter_type"], 2))
    names = {adapter: _full_name(_describe(adapter)) for adapter in adapters}
    matches = [adapter for adapter, name in names.items() if choice.lower() in name.lower()]
    require(matches, f"no adapter matches '{choice}'. There are: {'; '.join(names.values())}")
    return matches[0]


def _adapters(backend: str | None) -> list[wgpu.GPUAdapter]:
    backend = backend or variable("WGTORCH_BACKEND") or None
    require(backend in (None, "wgpu", "dawn"), f"the backend must be wgpu or dawn, not {backend!r}")
    if backend == "dawn":
        require(found := _listed(backends.dawn()), "Dawn finds no adapter: use the backend wgpu")
        return found
    if backend or not backends.has_dawn():
        return _listed(backends.WGPU)
    return _preferred()


@functools.cache
def _preferred() -> list[wgpu.GPUAdapter]:
    """wgpu's adapters, but through Dawn those that have matrix units."""
    dawn = backends.dawn()
    better = {_full_name(_describe(each)): each for each in _listed(dawn) if dawn.fragment(each)}
    return [better.get(_full_name(_describe(each)), each) for each in _listed(backends.WGPU)]


@functools.cache
def _listed(backend: backends.Backend) -> list[wgpu.GPUAdapter]:
    workers.start(templates.preload)  # Starting a driver takes longer, and needs no Python.
    return backend.adapters()


@functools.cache
def _open(adapter: wgpu.GPUAdapter, strict: bool, features: frozenset[str]) -> Device:
    backend = backends.of(adapter)
    named = {backend.feature_names.get(name, name) for name in features | {"timestamp-query"}}
    wanted, limits = sorted(named & adapter.features), DEFAULT_LIMITS if strict else {}
    opening = workers.start(backend.open, backend.unused(adapter), wanted, limits)
    device = Device(adapter, wanted, adapter.limits | limits, opening)
    if device.software:
        message = f"{device.name} is a software adapter: it runs on the CPU, and slowly"
        warnings.warn(message, SoftwareAdapterWarning, stacklevel=4)
    return device


@functools.lru_cache(maxsize=4)
def _adopt(gpu: wgpu.GPUDevice) -> Device:
    backends.of(gpu).check_adoptable(gpu)
    return Device(gpu.adapter, gpu.features, gpu.limits, workers.Job(lambda: gpu).run())


def _full_name(info: AdapterInfo) -> str:
    return f"{info.name} ({info.backend})"


def _describe(adapter: wgpu.GPUAdapter) -> AdapterInfo:
    info, backend = adapter.info, backends.of(adapter)
    return AdapterInfo(
        name=info["device"],
        driver=info["description"],
        backend=info["backend_type"],
        kind=info["adapter_type"],
        software=info["adapter_type"] == "CPU",
        f16="shader-f16" in adapter.features,
        subgroups=backend.has(adapter.features, "subgroup"),
        binding_bytes=adapter.limits["max-storage-buffer-binding-size"],
        library=backend.name,
        matrix_units=backend.fragment(adapter) is not None,
    )
