"""The recurrent state of a step: what a hybrid model's scans and convolutions keep of the past."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from wgtorch.exporter.fx.patches import patched
from wgtorch.exporter.generation.stand_ins import STAND_INS, Run

_run: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)


class Recurrence(torch.nn.Module):
    """A buffer for each scan and causal convolution, in the order that the model calls them.

    The first call of the model makes them, so that one must not be traced. They are float32, and
    have `slots` states each: ops/slots.py explains those, and `rows`.
    """

    def __init__(self, model: torch.nn.Module, slots: int) -> None:
        super().__init__()
        self._slots = slots
        files = {type(module).__module__ for module in model.modules()}
        own = (name for name in files if name.startswith("transformers.models."))
        self._files = ("transformers.cache_utils", "transformers.masking_utils", *sorted(own))

    @property
    def used(self) -> bool:
        return bool(self._buffers)

    @contextlib.contextmanager
    def over(self, rows: torch.Tensor) -> Iterator[None]:
        """For one call of the model, whose own functions for such layers then use these buffers."""
        run = Run(rows, functools.partial(self._state, itertools.count(), rows.device))
        with contextlib.ExitStack() as stack:
            stack.callback(_run.reset, _run.set(run))
            for file, (path, stand_in) in itertools.product(self._files, STAND_INS.items()):
                *classes, name = path.split(".")
                owner: Any = sys.modules[file]
                owner = getattr(owner, classes[0], None) if classes else owner
                if original := getattr(owner, name, None):
                    stack.enter_context(patched(owner, name, _hooked(original, stand_in)))
            yield

    def _state(
        self, numbers: Iterator[int], device: torch.device, shape: Sequence[int]
    ) -> torch.Tensor:
        name = f"state{next(numbers)}"
        if name not in self._buffers:
            zeros = torch.zeros(self._slots, *shape, dtype=torch.float32, device=device)
            self.register_buffer(name, zeros)
        state: torch.Tensor = getattr(self, name)
        return state


def _hooked(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """A model that another thread runs meanwhile still gets transformers' own."""

    def function(*args: Any, **kwargs: Any) -> Any:
        run = _run.get()
        return stand_in(run, original, *args, **kwargs) if run else original(*args, **kwargs)

    return function
