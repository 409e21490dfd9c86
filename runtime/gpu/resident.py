"""Tensors that stay on the GPU between programs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import wgpu
from numpy.typing import DTypeLike, NDArray

from wgtorch.errors import require
from wgtorch.ops.core.value import DTYPES
from wgtorch.runtime.compiler.plan import Port
from wgtorch.runtime.gpu import backends, native
from wgtorch.runtime.gpu.device import DeviceChoice, check_process, open_device
from wgtorch.runtime.gpu.faults import history_of
from wgtorch.runtime.gpu.loaded import USAGE, download
from wgtorch.runtime.inputs import as_array, as_numbers, result_dtype, storage_of


class GpuTensor:
    """A dense, row-major tensor at the start of a wgpu buffer.

    The buffer holds an f32 for each float element, whatever the float dtype, and an i32 for
    each element of any other dtype. It needs `COPY_SRC` to be read, and `COPY_DST` to be written.
    """

    def __init__(
        self, buffer: wgpu.GPUBuffer, shape: Sequence[int], dtype: str = "float32"
    ) -> None:
        require(backends.is_a(buffer, "GPUBuffer"), f"expected a wgpu buffer, got {buffer!r:.60}")
        require(dtype in DTYPES, f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        whole = isinstance(shape, Sequence) and all(isinstance(n, Integral) for n in shape)
        require(whole and min(shape, default=0) >= 0, f"{shape!r:.60} is not a shape")
        self._wrap(buffer, shape, dtype)
        problem = f"a tensor of shape {list(shape)} takes {self.nbytes:,} bytes"
        require(self.nbytes <= buffer.size, f"{problem}, and the buffer has {buffer.size:,}")
        self._history.exposed = True

    def _wrap(self, buffer: wgpu.GPUBuffer, shape: Sequence[int], dtype: str) -> None:
        self._buffer, self.shape, self.dtype = buffer, tuple(shape), dtype
        self._in_runner = False
        self._check_current: Callable[[], None] = check_process
        self._history = history_of(buffer)

    @staticmethod
    def _of_our_own(buffer: wgpu.GPUBuffer, shape: Sequence[int], dtype: str) -> GpuTensor:
        """Around a buffer that did not come from the caller, and so needs no checks."""
        tensor = GpuTensor.__new__(GpuTensor)
        tensor._wrap(buffer, shape, dtype)
        return tensor

    @staticmethod
    def from_numpy(array: NDArray[Any], device: DeviceChoice = None) -> GpuTensor:
        """Copy an array to a new buffer."""
        opened, array = open_device(device), as_numbers(array, "the array")
        dtype = array.dtype.name if array.dtype.name in DTYPES else "int64"
        data = as_array(Port("array", array.shape, dtype, 0), array)
        with opened.reporting(f"upload {data.nbytes:,} bytes"):
            buffer = opened.gpu.create_buffer(size=max(data.nbytes, 4), usage=USAGE)
            if data.size:
                opened.gpu.queue.write_buffer(buffer, 0, data.reshape(-1))
                native.submit(opened.gpu, [])
        return GpuTensor._of_our_own(buffer, array.shape, dtype)

    @property
    def buffer(self) -> wgpu.GPUBuffer:
        """The buffer, for use in your own shaders."""
        self._check_current()
        self._history.exposed = True
        return self._buffer

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in its buffer: 4 for each element."""
        return 4 * math.prod(self.shape)

    def numpy(self) -> NDArray[Any]:
        """Wait for the work that makes this tensor, and copy it to a new array."""
        buffer, before = self._idle_buffer(), self._history.verdicts
        if log := next(filter(None, (verdict.log for verdict in before)), None):
            data = log.settle_and_read((buffer, 0, self.nbytes))
        else:
            data = download(open_device(native.owner(buffer)), buffer, self.nbytes)
        verdicts = before | self._history.verdicts  # Another thread may have written meanwhile.
        self._check_current()
        for verdict in verdicts:
            verdict.check()
        stored = data.view(storage_of(self.dtype)).reshape(self.shape)
        return stored.astype(result_dtype(self.dtype), copy=False)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a GpuTensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def _idle_buffer(self) -> wgpu.GPUBuffer:
        """Submitting a mapped or destroyed buffer aborts the process."""
        self._check_current()
        buffer = self._buffer
        require(buffer.map_state == "unmapped", "the tensor's buffer is mapped: unmap it first")
        usable = self._in_runner or not native.is_destroyed(buffer)
        require(usable, "the tensor's buffer has been destroyed")
        return buffer

    def __repr__(self) -> str:
        return f"<GpuTensor {list(self.shape)} {self.dtype}>"
