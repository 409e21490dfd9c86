"""A program on a device, as a task uses it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.model import Program
from wgtorch.tasks.inputs.lengths import holding, lengths_of

if TYPE_CHECKING:
    from wgtorch.runtime.gpu.device import DeviceChoice


class Session:
    def __init__(self, program: Program, device: DeviceChoice) -> None:
        # Bundling reads tasks too, and must start no GPU driver.
        from wgtorch.runtime.gpu.runner import Runner
        from wgtorch.tasks.generation import Generator

        self.program = program
        self.labels: Sequence[str] = program.metadata.get("labels") or ()
        self.input = next(iter(program.inputs.values()))
        generates = generation.generates(program)
        self.engine: Any = (Generator if generates else Runner)(program, device)
        self._kept: dict[Callable[..., Any], Any] = {}

    def kept(self, make: Callable[..., Any], *args: Any) -> Any:
        """What `make` gave the first time, such as a tokenizer."""
        if make not in self._kept:
            self._kept[make] = make(*args)
        return self._kept[make]

    def run(self, *items: NDArray[Any], count: int = 1, scores: bool = True) -> list[NDArray[Any]]:
        """The first `count` results for one item. A batch that must be larger is filled with it."""
        batch = holding(lengths_of(self.input.shape)[0], 1)
        outputs = self.engine.run(*(np.stack([item] * batch) for item in items))
        used = [output[0] for output in outputs[:count]]
        require(
            # Minus infinity is how a model rules a class out.
            all(np.isfinite(each.max(-1) if scores else each).all() for each in used),
            "the model's output holds NaN or infinity. `wgtorch verify` finds where it starts",
        )
        return used

    def close(self) -> None:
        self.engine.close()
