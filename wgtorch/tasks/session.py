"""A program on a device, as a task uses it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, programs_of
from wgtorch.tasks.inputs.lengths import holding, lengths_of

if TYPE_CHECKING:
    from wgtorch.runtime.gpu.device import DeviceChoice


NOT_FINITE = "the model's output holds NaN or infinity. `wgtorch verify` finds where it starts"
_BATCH_BYTES = 2**26
"""Of inputs in one run."""


class Session:
    """`engine` is a `Runner` or a `Generator`. For the check of answers, torch stands in.

    It then also gives the outputs of any other program, with `evaluate(program, inputs)`.
    """

    def __init__(
        self, program: Program | Model, engine: Any, evaluate: Callable[..., Any] | None = None
    ) -> None:
        self.program, self.engine, self._evaluate = program, engine, evaluate
        self.labels: Sequence[str] = program.metadata.get("labels") or ()
        self.input = next(iter(program.inputs.values()))
        self.truncated = 0
        """How many texts have been cut to the model's length."""
        self.tokens_read = 0
        self.forms: dict[str, Program] = {}
        """Of a Model on a device: each program, in the form in which it was loaded."""
        self._kept: dict[Callable[..., Any], Any] = {}
        self._beside = contextlib.ExitStack()
        self._tensors: dict[str, Any] = {}
        """Of a Model: the latest inputs and outputs of its programs, where they lie."""

    @functools.cached_property
    def programs(self) -> dict[str, Session]:
        """A session for each program of a Model, by name, with the Model's metadata."""
        named = programs_of(self.program).items() if isinstance(self.program, Model) else ()
        return {
            name: Session(replace(each, metadata=self.program.metadata), self.engine.programs[name])
            for name, each in named
        }

    def submit(self, name: str, *given: Any) -> list[Any]:
        """Start one program of a Model, given the inputs that no connection fills.

        The others come from the latest runs of their programs, without leaving the GPU. The
        results stay there too, until `np.asarray` reads them.
        """
        assert isinstance(self.program, Model)
        return self.program.step(name, given, self._tensors, self.engine.programs[name].submit)

    def carry(self, result: str, earlier: str) -> None:
        """Close a loop: whatever is connected to the `earlier` tensor now reads this `result`."""
        self._tensors[earlier] = self._tensors[result]

    @staticmethod
    def open(
        program: Program | Model,
        device: DeviceChoice,
        forms: Callable[[str, Program], Iterable[Program]],
    ) -> Session:
        # Bundling reads tasks too, and must start no GPU driver.
        from wgtorch.runtime.compiler.memory import TooLargeError
        from wgtorch.runtime.gpu.device import open_device
        from wgtorch.runtime.gpu.model_runner import ModelRunner
        from wgtorch.runtime.gpu.runner import Runner
        from wgtorch.tasks.generation.generator import Generator

        if generation.generates(program):
            return Session(program, Generator(program, device))
        if isinstance(program, Program):
            return Session(program, Runner(program, device))
        opened = open_device(device)

        def first_that_fits(name: str, stored: Program) -> Runner:
            *larger, smallest = forms(name, stored)
            for form in larger:
                with contextlib.suppress(TooLargeError):
                    return Runner(form, opened)
            return Runner(smallest, opened)

        session = Session(program, ModelRunner(program, opened, first_that_fits))
        session.forms = {name: each.program for name, each in session.engine.programs.items()}
        return session

    def beside(self, program: Program) -> Any:
        """A Runner on the same device, until this closes, for a program of `Task.beside`."""
        if evaluate := self._evaluate:
            return standing_in(lambda *inputs: evaluate(program, inputs))
        from wgtorch.runtime.gpu.runner import Runner

        return self._beside.enter_context(Runner(program, self.engine.device))

    def kept(self, make: Callable[..., Any], *args: Any) -> Any:
        """What `make` gave the first time, such as a tokenizer."""
        if make not in self._kept:
            self._kept[make] = make(*args)
        return self._kept[make]

    def run(self, *items: NDArray[Any], count: int = 1, scores: bool = True) -> list[NDArray[Any]]:
        """The first `count` results for one item, which has an array for each input."""
        return next(self.run_each([items], count=count, scores=scores))

    def run_each(
        self, items: Iterable[Sequence[NDArray[Any]]], *, count: int = 1, scores: bool = True
    ) -> Iterator[list[NDArray[Any]]]:
        """As `run`, for each item in turn."""
        for rows, inputs in self.batches(items):
            outputs = self.engine.run(*inputs)[:count]
            require_finite(outputs, scores=scores)
            yield from ([output[row] for output in outputs] for row in range(rows))

    def batches(
        self, items: Iterable[Sequence[NDArray[Any]]]
    ) -> Iterator[tuple[int, list[NDArray[Any]]]]:
        """How many items each run holds, and its inputs. Neighbours of the same shapes share one.

        Items are drawn a batch at a time. A batch that must be larger is filled with its first.
        """
        sizes = lengths_of(self.input.shape)[0]
        for _, group in itertools.groupby(items, lambda item: [each.shape for each in item]):
            alike = iter(group)
            for first in alike:
                fitting = _BATCH_BYTES // max(sum(each.nbytes for each in first), 1)
                rows = [first, *itertools.islice(alike, holding(sizes, max(fitting, 1)) - 1)]
                filled = rows + [first] * (holding(sizes, len(rows)) - len(rows))
                yield len(rows), [np.stack(each) for each in zip(*filled, strict=True)]

    def close(self) -> None:
        self._beside.close()
        self.engine.close()


def standing_in(run: Callable[..., Any]) -> Any:
    """For a Runner."""
    return SimpleNamespace(run=run, submit=run)


def require_finite(outputs: Iterable[NDArray[Any]], *, scores: bool) -> None:
    require(
        # Minus infinity is how a model rules a class out.
        all(np.isfinite(each.max(-1) if scores else each).all() for each in outputs),
        NOT_FINITE,
    )
