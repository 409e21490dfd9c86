"""The two libraries that run WebGPU from Python, and everything in which they differ.

wgpu is required. Dawn is optional, has the same interface, and alone reaches the matrix units.
Like native.py, this file uses their private names, so pyproject.toml pins both.
"""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Collection, Mapping
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import _api

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.target import MATRIX_FEATURE, Fragment
from wgtorch.runtime.gpu import patches

_THREAD_SAFE = "implicit-device-synchronization"


class Backend:
    """wgpu. `checked` has the functions of `lib`, raising what the device reports."""

    name = "wgpu"
    feature_names: Mapping[str, str] = {}
    """Its own, where they are not those that `open_device` takes."""
    translates_at_submit = False
    """Whether the driver's commands are written as they are submitted, and not in `finish`."""

    def __init__(self, package: Any, api: Any) -> None:
        self.package, self.api = package, api
        self.ffi, self.lib, self.checked = api.ffi, api.lib, api.libf
        self._nothing = self.ffi.new("char[]", 4)

    def adapters(self) -> list[wgpu.GPUAdapter]:
        with patches.quiet_without_a_desktop():
            patches.leave_out_opengl()
            adapters = wgpu.gpu.enumerate_adapters_sync()
        # Without a Vulkan driver, wgpu would silently settle for llvmpipe on OpenGL.
        return [adapter for adapter in adapters if adapter.info["backend_type"] != "OpenGL"]

    def has(self, features: Collection[str], name: str) -> bool:
        return self.feature_names.get(name, name) in features

    def fragment(self, adapter: wgpu.GPUAdapter) -> Fragment | None:
        """What its matrix units multiply, if it has any that sum in f32."""
        return None

    def unused(self, adapter: wgpu.GPUAdapter) -> wgpu.GPUAdapter:
        """This adapter, or its twin if it can give only one device and has done so."""
        return adapter

    def open(self, adapter: wgpu.GPUAdapter, features: Any, limits: Any) -> wgpu.GPUDevice:
        return adapter.request_device_sync(required_features=features, required_limits=limits)

    def check_adoptable(self, device: wgpu.GPUDevice) -> None:
        """Raise if a device of the caller's will not do."""

    def shader(self, device: wgpu.GPUDevice, code: str, *, checked: bool) -> wgpu.GPUShaderModule:
        """If not `checked`, it has no index clamps, nor the counters that keep loops rolled."""
        if checked:
            return device.create_shader_module(code=code)
        ffi = self.ffi
        text = ffi.new("char[]", encoded := code.encode())
        chain = {"sType": self.lib.WGPUSType_ShaderSourceWGSL}
        source = ffi.new("WGPUShaderSourceWGSL *", {"chain": chain, "code": [text, len(encoded)]})
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
        handle = self.checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
        return _api.GPUShaderModule("", handle, device)

    def timestamp_period(self, device: wgpu.GPUDevice) -> float:
        """Nanoseconds in one tick of a timestamp query."""
        return float(self.lib.wgpuQueueGetTimestampPeriod(device.queue._internal))

    def check_submitted(self) -> None:
        """Raise if this thread has just submitted invalid commands. wgpu has aborted by now."""

    def poll(self, device: wgpu.GPUDevice, block: bool) -> bool:
        """Run the callbacks that are due. False if the queue is known to have more to do."""
        return bool(self.lib.wgpuDevicePoll(device._internal, block, self.ffi.NULL))

    def is_alive(self, device: wgpu.GPUDevice, probe: wgpu.GPUBuffer) -> bool:
        """An empty write raises on a lost device, and never reaches the driver."""
        queue = device.queue._internal
        try:
            self.checked.wgpuQueueWriteBuffer(queue, probe._internal, 0, self._nothing, 0)
        except wgpu.GPUError:
            return False
        return True


class _Dawn(Backend):
    name = "dawn"
    feature_names = {"subgroup": "subgroups", "subgroup-matrix": MATRIX_FEATURE}  # noqa: RUF012
    translates_at_submit = True

    def __init__(self) -> None:
        import wgpudawn
        from wgpudawn.backends import dawn
        from wgpudawn.backends.dawn import extras

        super().__init__(wgpudawn, dawn._api)
        patches.keep_errors_in_their_threads(dawn._api)
        self._extras = extras
        self._used: set[wgpu.GPUAdapter] = set()

    def adapters(self) -> list[wgpu.GPUAdapter]:
        with patches.quiet_without_a_desktop(), patches.without_native_warnings():
            patches.allow_experiments(self._extras)
            adapters = self.package.gpu.enumerate_adapters_sync()
        return [adapter for adapter in adapters if _THREAD_SAFE in adapter.features]

    def fragment(self, adapter: wgpu.GPUAdapter) -> Fragment | None:
        if not {MATRIX_FEATURE, "shader-f16", "subgroups"} <= adapter.features:
            return None
        offered = [
            Fragment(c["m"], c["n"], c["k"], c["max_subgroup_size"], c["component_type"])
            for c in self._extras.get_adapter_properties(adapter)["subgroup_matrix_configs"]
            if c["result_component_type"] == "f32" and not (c["m"] % 8 or c["n"] % 8 or c["k"] % 8)
        ]
        return max(offered, key=lambda f: (f.operand == "f16", f.m * f.n * f.k), default=None)

    def unused(self, adapter: wgpu.GPUAdapter) -> wgpu.GPUAdapter:
        if adapter not in self._used:
            self._used.add(adapter)
            return adapter
        return next((each for each in self.adapters() if each.info == adapter.info), adapter)

    def open(self, adapter: wgpu.GPUAdapter, features: Any, limits: Any) -> wgpu.GPUDevice:
        # Dawn checks indices for a whole device or not at all.
        return self._extras.request_device_sync(
            adapter,
            required_features=[*features, _THREAD_SAFE],
            required_limits=limits,
            enable_toggles=["disable_robustness"] * (adapter.info["adapter_type"] != "CPU"),
            disable_toggles=["timestamp_quantization"],
        )

    def check_adoptable(self, device: wgpu.GPUDevice) -> None:
        problem = f"a Dawn device needs the feature '{_THREAD_SAFE}': wgtorch uses threads"
        require(_THREAD_SAFE in device.features, problem)

    def shader(self, device: wgpu.GPUDevice, code: str, *, checked: bool) -> wgpu.GPUShaderModule:
        directive = "enable subgroups;" * ("subgroups" in device.features)  # wgpu rejects it.
        return device.create_shader_module(code=directive + code)

    def timestamp_period(self, device: wgpu.GPUDevice) -> float:
        return 1.0

    def check_submitted(self) -> None:
        self.api.error_handler.raise_pending()

    def poll(self, device: wgpu.GPUDevice, block: bool) -> bool:
        if block:
            time.sleep(1e-4)
        self.lib.wgpuInstanceProcessEvents(self.api.get_wgpu_instance())
        return True

    def is_alive(self, device: wgpu.GPUDevice, probe: wgpu.GPUBuffer) -> bool:
        return bool(device._lost_promise._state == "pending")


WGPU = Backend(wgpu, _api)
patches.parse_types_quickly(WGPU.ffi)
_loaded = [WGPU]


def has_dawn() -> bool:
    return importlib.util.find_spec("wgpudawn") is not None


@functools.cache
def dawn() -> Backend:
    try:
        _loaded.append(_Dawn())
    except ImportError as error:
        advice = 'run `pip install ".[dawn]"` in a checkout of wgtorch, or set WGTORCH_BACKEND=wgpu'
        raise WgtorchError(f"cannot load Dawn ({error}): {advice}") from error
    return _loaded[-1]


def of(handle: object) -> Backend:
    """The one that made an adapter, a device or a buffer."""
    return dawn() if type(handle).__module__.startswith("wgpudawn.") else WGPU


def is_a(handle: object, kind: str) -> bool:
    """Whether it is of this class, such as `GPUBuffer`, in either library."""
    return isinstance(handle, getattr(of(handle).package, kind))


def errors() -> tuple[type[Exception], ...]:
    """What a device's complaints are raised as."""
    return tuple(backend.package.GPUError for backend in _loaded)
