"""The second check: the real Plan, with its fusion, layouts and buffer reuse."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wgtorch.errors import WgtorchError
from wgtorch.ops.core.layout import gather
from wgtorch.ops.core.registry import find
from wgtorch.program.messages import describe_call
from wgtorch.reference.distance import gaps
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.traits import traits
from wgtorch.runtime.compiler.plan import Observation
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.runtime.inputs import sizes_of_inputs
from wgtorch.verification.rounding.replay import Evaluator, Replay
from wgtorch.verification.rows import Outcome
from wgtorch.verification.tolerance import Tolerance, half_allowance, kernel_rule


class PlanCheck:
    """Steps through the Plan just as far as the walk along the chain needs.

    `inputs` end with the state, to which the runner goes back before each run. If that is the
    `initial` one, it is the runner's own, so that its upload is checked too.
    """

    def __init__(
        self,
        flow: Flow,
        runner: Runner,
        inputs: Sequence[Array],
        evaluate: Evaluator,
        tolerance: Tolerance,
        initial: bool,
    ) -> None:
        count, names = len(runner.plan.inputs), [port.name for port in runner.plan.state]
        self._flow, self._runner, self._inputs = flow, runner, inputs[:count]
        self._state = None if initial else dict(zip(names, inputs[count:], strict=True))
        self._plan = runner.plan.at(sizes_of_inputs(runner.program, self._inputs))
        wanted = {index for p in range(len(flow.program.chain)) for index in flow.results(p)}
        self._places = {
            seen.value: (at, seen)
            for at, dispatch in enumerate(self._plan.dispatches)
            for seen in dispatch.observations
            if seen.value in wanted
        }
        # A dispatch that stores a value as float16 may go on computing with all of its bits.
        rounded = set(filter(flow.is_half, self._places))
        further = {
            position: rule
            for dispatch in self._plan.dispatches
            for position in dispatch.calls
            if (rule := kernel_rule(dispatch)) and find(flow.program.chain[position].name).terms
        }
        self.replay = Replay("plan", flow, inputs, evaluate, tolerance, rounded, further)
        self._trace = self._observe()
        self._waiting: dict[int, Array] = {}
        self._digests: dict[int, int] = {}
        self._traced_outputs: dict[int, Array] = {}
        self.stopped = False
        """Whether a kernel reported a fault, after which nothing more can be observed."""

    def advance(self, position: int, reference: Mapping[int, Array]) -> dict[int, Array]:
        """The results of the next call that the Plan leaves in memory."""
        results = self._flow.results(position)
        try:
            self.replay.advance(position)
            evaluated = True
        except WgtorchError:
            # Torch accepted this call on the reference's values, so the fault lies earlier.
            for index in results:
                self.replay.adopt(index, reference[index])
            evaluated = False
        observed = {}
        for index in results:
            if index in self._places and not self.stopped:
                self._pull(index)
                observed[index] = self._waiting.pop(index)
        return observed if evaluated else {}

    def judge(self, index: int, actual: Array) -> Outcome:
        expected = self.replay.values[index]
        outcome = self.replay.judge(index, actual, expected, half=self._flow.is_half(index))
        if not outcome.ok and (clash := self._overwritten(index)):
            return outcome.because(f"{clash}. {outcome.reason}")
        return outcome

    def fault(self) -> str | None:
        """Finishes the trace. A float16 overflow does not stop one, but fails every whole run."""
        try:
            deque(self._trace, maxlen=0)
        except WgtorchError as error:
            return str(error)
        return None

    def repeat(self, repeats: int) -> tuple[list[Array], dict[int, str]]:
        """The outputs of an ordinary run, and why any value is not the same on every run.

        A trace waits after each dispatch, which shows where a race is but can also hide one, so
        the Plan is run whole just as often.
        """
        unstable: dict[int, str] = {}
        for _ in range(repeats - 1):
            for index, array in self._observe():
                if _digest(array) != self._digests[index]:
                    unstable[index] = "the same inputs gave different results: there is a race"
                    break  # Whatever follows differs because of this.
        runs = [self._run() for _ in range(repeats)]
        kept = dict(enumerate(self._plan.state, len(self._plan.outputs)))
        for at, index in enumerate(() if unstable else self._flow.program.output_ids):
            first, traced = runs[0][at], self._traced_outputs.get(index)
            if any(gaps(run[at], first).any() for run in runs):
                unstable[index] = "whole runs on the same inputs gave different outputs"
            elif traced is not None:
                allowed = half_allowance(traced) if self._flow.is_half(index) else 0
                if (gaps(first, traced) > allowed).any():
                    unstable[index] = "it is right a dispatch at a time, but not in a whole run"
                    if at in kept:
                        unstable[index] += f", or state '{kept[at].name}' does not get it"
        return runs[0], unstable

    def has_traced(self, output: int) -> bool:
        """Whether each element of an output was judged where it was made."""
        return output in self._traced_outputs

    def dispatch_of(self) -> dict[int, int]:
        """For each call that any dispatch covers, the last that does."""
        dispatches = enumerate(self._plan.dispatches)
        return {position: at for at, dispatch in dispatches for position in dispatch.calls}

    def _run(self) -> list[Array]:
        self._rewind()
        return [*self._runner.run(*self._inputs), *self._runner.state().values()]

    def _rewind(self) -> None:
        if self._plan.state:
            self._runner.reset(self._state)

    def _observe(self) -> Iterator[tuple[int, Array]]:
        self._rewind()
        for _, values in self._runner.trace(*self._inputs):
            yield from sorted(
                ((index, np.asarray(a)) for index, a in values.items() if index in self._places),
                key=lambda item: self._flow.producers[item[0]],
            )

    def _pull(self, wanted: int) -> None:
        while wanted not in self._waiting:
            try:
                index, array = next(self._trace)
            except WgtorchError:
                self.stopped = True
                raise
            self._waiting[index], self._digests[index] = array, _digest(array)
            if index in self._flow.program.output_ids:
                self._traced_outputs[index] = array

    def _overwritten(self, result: int) -> str | None:
        """A reader fails through no fault of its own if its input's memory was given away."""
        program, producers = self._flow.program, self._flow.producers
        read_at = self._places[result][0]
        for leaf in self.replay.segment(result).leaves.keys() & self._places.keys():
            written_at, place = self._places[leaf]
            for other, (at, rival) in self._places.items():
                call = producers[other]
                between = written_at < at <= read_at and rival.buffer == place.buffer
                # A view or a concatenation shares memory with its operand on purpose.
                if between and not traits(program.chain[call]).moves and self._meet(place, rival):
                    return (
                        f"its input, from {describe_call(program, producers[leaf])}, was "
                        f"overwritten by {describe_call(program, call)}: they share a buffer"
                    )
        return None

    def _meet(self, first: Observation, second: Observation) -> bool:
        size = self._plan.buffers[first.buffer].size
        words = [
            gather(np.arange(0, size, np.dtype(seen.storage).itemsize) // 4, seen.layout)
            for seen in (first, second)
        ]
        return bool(np.isin(words[0], words[1]).any())


def _digest(array: Array) -> int:
    return zlib.crc32(array.tobytes())
