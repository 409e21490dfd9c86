"""The first check's side of the comparison: each call, run on the device by itself."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from wgtorch.reference.flow import Array, Flow
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.verification.isolation import extract


class SingleCalls:
    """An `Evaluator` on the device. Unused results come back empty, as no kernel makes them."""

    def __init__(self, flow: Flow, device: Device) -> None:
        self._flow, self._device = flow, device
        self._position = -1
        self._runner: Runner | None = None
        self._inputs: list[int] = []

    def load(self, position: int, tensors: Mapping[int, Array]) -> Runner:
        """Compile a call. The latest is kept, since a call is often run several times in a row."""
        if self._runner is None or position != self._position:
            self.close()
            part, self._inputs = extract(
                self._flow, [position], tensors, self._flow.results(position)
            )
            self._runner, self._position = Runner(part, self._device), position
        return self._runner

    def __call__(self, position: int, tensors: Mapping[int, Array]) -> list[Array]:
        outputs = self.load(position, tensors).run(*(tensors[index] for index in self._inputs))
        results = dict(zip(self._flow.results(position), outputs, strict=True))
        written = self._flow.program.writes(self._flow.program.chain[position])
        return [results.get(index, np.empty(0, np.float32)) for index in written]

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None
