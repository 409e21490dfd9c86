"""Runs a Model: its programs share a device, and their tensors never leave it in between."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.runtime.compiler.plan import Port
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.inputs import match_inputs


class ModelRunner:
    """What `Runner(model)` gives. `programs` has a Runner for each program, by name."""

    def __init__(self, model: Model, device: Device, load: Callable[[str, Program], Any]) -> None:
        self.model, self.device = model, device
        self.programs: dict[str, Any] = {}
        self._ports = [Port(name, t.shape, t.dtype, 0) for name, t in model.inputs.items()]
        self._lock = threading.RLock()
        with contextlib.ExitStack() as loaded:
            for name, program in model.programs.items():
                with located(f"program '{name}'"):
                    self.programs[name] = loaded.enter_context(load(name, program))
            self._loaded = loaded.pop_all()

    @property
    def dispatch_count(self) -> int:
        """Dispatches in one run."""
        return sum(runner.dispatch_count for runner in self.programs.values())

    @property
    def inputs(self) -> list[GpuTensor]:
        """The programs' own buffers for the model's inputs."""
        own = {
            f"{name}.{port}": tensor
            for name, runner in self.programs.items()
            for port, tensor in zip(runner.program.inputs, runner.inputs, strict=True)
        }
        return [own[port.name] for port in self._ports]

    def run(self, /, *args: Any, **kwargs: Any) -> list[NDArray[Any]]:
        """Run on arrays, given by position, by name or in a dict. The results are new arrays."""
        with self._lock:
            return [output.numpy() for output in self.submit(*args, **kwargs)]

    def submit(self, /, *args: Any, **kwargs: Any) -> list[GpuTensor]:
        """Start every program in turn, without waiting. The results last until the next run."""
        if len(args) == 1 and not kwargs and isinstance(by_name := args[0], Mapping):
            args, kwargs = (), dict(by_name)
        given = match_inputs(self._ports, args, kwargs)
        with self._lock:
            return self.model.follow(given, lambda name, own: self.programs[name].submit(*own))

    def wait(self) -> None:
        """Block until submitted runs have finished, and raise if one of them failed."""
        for runner in self.programs.values():
            runner.wait()

    def reset(self) -> None:
        """Put every program back in its initial state."""
        with self._lock:
            for runner in self.programs.values():
                runner.reset()

    def close(self) -> None:
        """Free the GPU memory. Closing twice is harmless."""
        self._loaded.close()

    def __enter__(self) -> ModelRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
