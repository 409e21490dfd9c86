"""What each kind of input provides for the check: awkward samples, and the library's answers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.program.messages import brief
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import KEY, Task

TOLERANCE = 1e-3
"""Of the largest expected magnitude. Both sides run one module, so only rounding is allowed for."""


@dataclass(frozen=True)
class Sample:
    """`name` completes "the answer for ...". The rest is as a `Pipeline` takes it."""

    name: str
    given: Any
    options: Mapping[str, Any] = field(default_factory=dict)


class Reference:
    """A model's own library, beside a session that runs the same module in torch."""

    keys: ClassVar[tuple[str, ...]] = (KEY,)
    """The entries of the metadata that are on trial."""

    def __init__(self, model: LoadedModel, session: Session) -> None:
        assert model.checkpoint is not None
        self.checkpoint, self.session = model.checkpoint, session
        self.module = model.module if self.checkpoint.module is None else self.checkpoint.module
        self.task = Task.recorded(session.program.metadata)

    def samples(self) -> Iterable[Sample]:
        """Inputs on which a wrong preparation shows. With none, nothing is checked."""
        return ()

    def padded(self) -> Iterable[Sample]:
        """Inputs that the program would pad. If one comes out wrong, the task refuses them all."""
        return ()

    def expected(self, sample: Sample) -> Any:
        """The library's answer, with none of our code in it."""
        raise NotImplementedError

    def found(self, sample: Sample) -> Any:
        """Ours, in the same form. A `WgtorchError` is a refusal, which is no wrong answer."""
        assert self.task is not None
        return self.task.run(self.session, sample.given, **sample.options)

    def difference(self, found: Any, expected: Any) -> str | None:
        return difference(found, expected)


def difference(found: Any, expected: Any, tolerance: float = TOLERANCE) -> str | None:
    """How two answers differ, if they do: arrays, numbers, text, and lists or records of them."""
    if dataclasses.is_dataclass(found):
        found = vars(found)
    if isinstance(expected, Mapping):  # The library may say less than we do.
        found, expected = [found.get(key) for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        if len(found) != len(expected):
            return f"{len(found)} items, not {len(expected)}"
        pairs = zip(found, expected, strict=True)
        return next(filter(None, (difference(*pair, tolerance) for pair in pairs)), None)
    found_array, expected_array = np.asarray(found), np.asarray(expected)
    if found_array.shape != expected_array.shape:
        return f"the shape {list(found_array.shape)}, not {list(expected_array.shape)}"
    if expected_array.dtype.kind != "f" or found_array.dtype.kind not in "fiu":
        same = np.array_equal(found_array, expected_array)
        return None if same else f"{brief(found)}, not {brief(expected)}"
    limit = tolerance * np.abs(expected_array).max(initial=0) + 1e-6
    gaps = np.abs(found_array - expected_array)
    if (gaps <= limit).all():
        return None
    worst = gaps.argmax()
    return f"{found_array.flat[worst]:.4g}, not {expected_array.flat[worst]:.4g}"
