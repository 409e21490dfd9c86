"""Runs a program: compiled once, then replayed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import Sizing, example_sizes
from wgtorch.runtime.compiler.caching import plan_for
from wgtorch.runtime.compiler.plan import Dispatch, Port
from wgtorch.runtime.gpu import backends, native, tuning_file
from wgtorch.runtime.gpu.commands import Commands, SizedCommands
from wgtorch.runtime.gpu.device import DeviceChoice, check_process, is_forked, open_device
from wgtorch.runtime.gpu.faults import FaultLog, history_of, outstanding
from wgtorch.runtime.gpu.fitting import Fit
from wgtorch.runtime.gpu.loaded import LoadedPlan
from wgtorch.runtime.gpu.model_runner import ModelRunner
from wgtorch.runtime.gpu.pacing import Pacer
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.gpu.transfer import RoundTrip
from wgtorch.runtime.gpu.trial import target_of
from wgtorch.runtime.inputs import (
    as_array,
    as_numbers,
    check_inputs,
    check_shape,
    check_state,
    inputs_of_call,
    match_inputs,
    result_dtype,
    storage_of,
)

POISON = 0x7FFF7FFF
"""NaN as one f32 and as two f16s."""
MAX_IN_FLIGHT = 256
"""Submits that may be outstanding. Each holds its command buffer until the device is polled."""

_abandoned: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


class Runner:
    """A program loaded on a device. Threads may share one: their runs take turns.

    `device` is part of an adapter's name, `high-performance`, `low-power`, or your own wgpu
    device. `fuse` and `choices` are for diagnosis: they turn off fusion, and force kernel
    candidates by family or tuning key in place of those that `wgtorch tune` has saved.

    Given a `Model`, it loads every program on one device. `run` and `submit` then follow the
    model's connections on the GPU, and `programs` has each program's own Runner.
    """

    def __new__(cls, program: Any = None, device: DeviceChoice = None, **options: Any) -> Any:
        if not isinstance(program, Model):
            return super().__new__(cls)
        opened = open_device(device)
        return ModelRunner(program, opened, lambda _, each: cls(each, opened, **options))

    def __init__(
        self,
        program: Program | Model,
        device: DeviceChoice = None,
        *,
        fuse: bool = True,
        choices: Mapping[str, str] | None = None,
    ) -> None:
        hint = "use wgtorch.load or wgtorch.export to get one"
        problem = f"expected a Program, got {type(program).__name__}: {hint}"
        if not isinstance(program, Program):
            raise WgtorchError(problem)
        require(isinstance(choices, Mapping | None), "choices must be a dict")
        self.program = program
        self.device = open_device(device)
        choices = tuning_file.load(self.device.info) if choices is None else choices
        target = dataclasses.replace(target_of(self.device), choices=choices)
        self.plan = plan_for(program, target, fuse=fuse, on_shader=self.device.prepare)
        with contextlib.suppress(queue.Empty):
            while True:
                _abandoned.get_nowait()()
        self._loaded = LoadedPlan(self.plan, program, self.device)
        self._lock, self._pacer = threading.RLock(), Pacer(self._loaded)
        self._closed, self._faults = False, FaultLog(self._loaded, self._lock)
        self._input_histories, self._output_histories = (
            [history_of(self._loaded.buffers[port.buffer]) for port in ports]
            for ports in (self.plan.inputs, self.plan.outputs)
        )
        for history in self._output_histories:
            history.is_result = True
        self._round_trips: dict[tuple[int, ...], RoundTrip] = {}
        self._sizing, loaded = Sizing(program.input_shapes), self._loaded
        self._resident: Commands | SizedCommands
        self._fit: Fit | None = None
        """That of the last run, if the sizes vary."""
        if self.plan.sizes:
            self._fit = loaded.fitter.fit(example_sizes(program))
            self._resident = self._sized_commands()
        else:
            recording = native.Recording(self.device.gpu, (), loaded.steps + self._faults.steps)
            self._resident = Commands(self.device, recording)
        self._runs = 0
        self._free = functools.partial(
            _free, self._faults, self._loaded, self._resident, self._round_trips
        )
        # Spare command buffers keep memory alive. A collection can come in the middle of any
        # driver call, so what it finds is freed when the next Runner is made.
        self._finalizer = weakref.finalize(self, _abandoned.put, self._free)

    @property
    def dispatch_count(self) -> int:
        """Dispatches in one run."""
        return len(self.plan.dispatches)

    def run(self, /, *args: Any, **kwargs: Any) -> list[NDArray[Any]]:
        """Run on arrays, given by position, by name or in a dict. The results are new arrays."""
        given, fit = self._fitted(inputs_of_call(self.program, self.plan.inputs, args, kwargs))
        pairs = zip((fit or self.plan).inputs, given, strict=True)
        arrays = [as_array(port, argument, keep_half=not fit) for port, argument in pairs]
        widths = tuple(array.itemsize for array in arrays)
        with self._turn():
            self._faults.begin(self._runs)
            self._begin_on_arrays(fit)
            if widths not in self._round_trips:
                self._round_trips[widths] = RoundTrip(self._loaded, self._pacer, widths)
            outputs, status = self._round_trips[widths].run(arrays, fit)
            self._loaded.check_status(status)
            self._faults.next_run = self._runs
        return outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on torch tensors, and return them in the module's own result structure."""
        from wgtorch.runtime.gpu.torch_bridge import call

        return call(self.program, [port.name for port in self.plan.inputs], self.run, args, kwargs)

    @property
    def inputs(self) -> list[GpuTensor]:
        """The runner's own input buffers. Fill them and pass them to `submit`: nothing moves.

        Where sizes vary, they have the shapes of the last run, or at first the example's.
        """
        with self._turn():
            return [self._tensor(port, lasting=True) for port in (self._fit or self.plan).inputs]

    def submit(
        self, /, *args: Any, out: Sequence[GpuTensor] | None = None, **kwargs: Any
    ) -> list[GpuTensor]:
        """Start a run on `GpuTensor`s or arrays, and return without waiting for it.

        The results lie in the runner's own buffers, and using one after the next run is an
        error. To keep them longer, pass tensors of your own as `out`.
        """
        given, fit = self._fitted(inputs_of_call(self.program, self.plan.inputs, args, kwargs))
        ports = fit or self.plan
        with self._turn():
            loaded, gpu = self._loaded, self.device.gpu
            before, arrays = self._copies(ports.inputs, given)
            after = self._copies_out(ports.outputs, out) if out is not None else []
            commands = [native.Recording(gpu, before).encode()] if before else []
            verdict = self._faults.record(self._runs)
            last = [native.Recording(gpu, after).encode()] if after else []
            # Reading a result raises any fault of the runs that led to it.
            earlier = [
                frozenset(each._history.inherited() if isinstance(each, GpuTensor) else ())
                for each in given
            ]
            for history, inherited in zip(self._input_histories, earlier, strict=True):
                history.verdicts = inherited
            verdicts = outstanding(itertools.chain([verdict], *earlier))
            for history in (*self._output_histories, *(tensor._history for tensor in out or ())):
                history.verdicts = verdicts
            for port, array in arrays:
                loaded.write(port.buffer, array)
            if fit:
                loaded.write_sizes(fit)
            self._runs, self._fit = self._runs + 1, fit
            if self._pacer.is_long(fit):
                native.submit(gpu, commands)
                steps = [*loaded.steps_for(fit), *self._faults.steps]
                commands = [self._pacer.last_commands(fit, (), steps)]
            else:
                commands.append(self._resident.take(fit))
            native.submit(gpu, commands + last)
            self._faults.next_run = self._runs
            self._resident.prepare()
            if self._runs % MAX_IN_FLIGHT == 0:
                native.wait(gpu)
            return list(out or (self._tensor(port) for port in ports.outputs))

    def wait(self) -> None:
        """Block until submitted runs have finished, and raise if one of them failed."""
        with self._turn():
            native.wait(self.device.gpu)
            self._faults.check()

    def state(self) -> dict[str, NDArray[Any]]:
        """Copies of what the program keeps between runs, by name."""
        with self._turn():
            return {
                port.name: self._loaded.read(port.buffer, port.storage)[: math.prod(port.shape)]
                .reshape(port.shape)
                .astype(result_dtype(port.dtype))
                for port in self.plan.state
            }

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Go back to the initial state, or to one that `state()` gave."""
        arrays = [] if state is None else check_state(self.plan.state, state)
        with self._turn():
            if state is None:
                self._loaded.reset_state()
            for port, array in zip(self.plan.state, arrays, strict=False):
                self._loaded.write(port.buffer, array)

    def trace(
        self, /, *args: Any, poison: bool = True
    ) -> Iterator[tuple[Dispatch, dict[int, NDArray[Any]]]]:
        """Run a dispatch at a time, yielding each with the program's values that it completes.

        With `poison`, scratch and output memory is first filled with NaN, so that reading what
        was never written shows. So is the room that inputs have for larger sizes. A fault is
        raised at once, but a float16 overflow only at the end, since the values show it.
        """
        given, fit = self._fitted(match_inputs(self.plan.inputs, args, {}))
        plan, loaded = self.plan.at(fit.point if fit else {}), self._loaded
        arrays = check_inputs(plan.inputs, given, {})
        with self._turn():
            self._begin_on_arrays(fit)
            run, steps = self._runs, loaded.steps_for(fit)
            if fit:
                loaded.write_sizes(fit)
            loaded.execute(before=loaded.clear_status)
            for index, buffer in enumerate(plan.buffers):
                spare = buffer.role in ("scratch", "output") or (fit and buffer.role == "input")
                if poison and spare:
                    loaded.write(index, np.full(buffer.size // 4, POISON, np.uint32))
            for port, array in zip(plan.inputs, arrays, strict=True):
                loaded.write(port.buffer, array)
        for position, dispatch in enumerate(plan.dispatches):
            with self._turn():
                require(run == self._runs, "the runner was used for another run during this trace")
                loaded.execute(steps=[steps[position]])
                stored = {seen: loaded.observe(seen) for seen in dispatch.observations}
                loaded.check_status(ignored=plan.overflows)
            values = {
                seen.value: array.astype(
                    self.program.tensor(seen.value).dtype if seen.storage == "int32" else "float32"
                )
                for seen, array in stored.items()
            }
            yield dispatch, values
        with self._turn():
            loaded.check_status(None if run == self._runs else 0)

    def close(self) -> None:
        """Free the GPU memory. Closing twice is harmless."""
        if is_forked():
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._finalizer.detach()
                self._free()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        require(False, "a Runner cannot be pickled: send its Program, and make a Runner there")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        check_process()
        with self._lock, self.device.reporting("run the program"):
            require(not self._closed, "this Runner is closed")
            yield

    def _sized_commands(self) -> SizedCommands:
        return SizedCommands(self._loaded, lambda fit: ((), ()), last=self._faults.steps)

    def _fitted(self, given: Sequence[Any]) -> tuple[Sequence[Any], Fit | None]:
        """The inputs as things with shapes, and the numbers that follow from those."""
        if (last := self._fit) is None:
            return given, None
        given = [
            each if isinstance(each, GpuTensor) else as_numbers(each, f"input '{port.name}'")
            for port, each in zip(self.plan.inputs, given, strict=True)
        ]
        point = self._sizing.solve([each.shape for each in given])
        return given, last if point == last.point else self._loaded.fitter.fit(point)

    def _begin_on_arrays(self, fit: Fit | None) -> None:
        """Count a run that overwrites every input, and with it any fault that the input held."""
        self._runs, self._fit = self._runs + 1, fit
        for history in self._input_histories:
            history.verdicts = frozenset()

    def _tensor(self, port: Port, *, lasting: bool = False) -> GpuTensor:
        def check_current() -> None:
            check_process()
            require(not self._closed, f"the Runner that holds '{port.name}' is closed")
            if not lasting and run != self._runs:
                advice = "read it first, or pass tensors of your own as out="
                require(False, f"output '{port.name}' was overwritten by a later run: {advice}")

        run = self._runs
        tensor = GpuTensor._of_our_own(self._loaded.buffers[port.buffer], port.shape, port.dtype)
        tensor._check_current, tensor._in_runner = check_current, True
        return tensor

    def _buffer_for(
        self, port: Port, tensor: GpuTensor, *, written: bool = False
    ) -> wgpu.GPUBuffer:
        check_shape(port, tensor.shape)
        floats = storage_of(tensor.dtype) == storage_of(port.dtype) == "float32"
        source, target = (port.dtype, tensor.dtype) if written else (tensor.dtype, port.dtype)
        integers = storage_of(target) == "int32" and np.can_cast(source, target)
        require(floats or integers, f"'{port.name}' must be {port.dtype}, not {tensor.dtype}")
        buffer = tensor._idle_buffer()
        require(native.owner(buffer) is self.device.gpu, f"'{port.name}' is on another device")
        return buffer

    def _copies(
        self, ports: Sequence[Port], given: Sequence[Any]
    ) -> tuple[list[native.Copy], list[tuple[Port, NDArray[Any]]]]:
        """What must be copied on the GPU, and what must be uploaded."""
        copies: list[native.Copy] = []
        arrays = []
        own = [self._loaded.buffers[port.buffer] for port in ports]
        for port, argument, destination in zip(ports, given, own, strict=True):
            if not isinstance(argument, GpuTensor):
                arrays.append((port, as_array(port, argument)))
            elif (source := self._buffer_for(port, argument)) is not destination:
                require(source not in own, f"'{port.name}' was given another input's own buffer")
                copies.append((source, 0, destination, 0, argument.nbytes))
        return copies, arrays

    def _copies_out(self, ports: Sequence[Port], out: Sequence[GpuTensor]) -> list[native.Copy]:
        valid = isinstance(out, Sequence) and all(isinstance(t, GpuTensor) for t in out)
        require(valid and len(out) == len(ports), f"out= must be a list of {len(ports)} GpuTensors")
        copies: list[native.Copy] = []
        for port, tensor in zip(ports, out, strict=True):
            source = self._loaded.buffers[port.buffer]
            destination = self._buffer_for(port, tensor, written=True)
            require(destination is not source, "out= takes tensors of your own, not past results")
            copies.append((source, 0, destination, 0, tensor.nbytes))
        return copies


def _free(
    faults: FaultLog,
    loaded: LoadedPlan,
    resident: Commands | SizedCommands,
    round_trips: dict[Any, RoundTrip],
) -> None:
    faults.close()
    # Closing runs the spare commands: keep them short.
    with contextlib.suppress(*backends.errors()):
        for fit in loaded.fitter.least() if loaded.plan.sizes else ():
            loaded.write_sizes(fit)
    resident.close()
    while round_trips:
        round_trips.popitem()[1].close()
    loaded.close()
