"""Finds where a text can be padded without changing a model's answer, for any model of text.

A model with no mask reads its padding, and so does a head that takes the last token.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, refusing
from wgtorch.exporter.check.answers.reference import difference
from wgtorch.exporter.check.answers.text import own_words
from wgtorch.exporter.fx.patches import quietly
from wgtorch.exporter.trace.flat_call import FlatCall
from wgtorch.exporter.trace.tracing import TRACING
from wgtorch.program.generation import Tokenizing
from wgtorch.program.model import Program
from wgtorch.reference.evaluation import evaluate_call
from wgtorch.reference.flow import Flow
from wgtorch.tasks.inputs.lengths import holding, lengths_of
from wgtorch.tasks.task import KEY, Task
from wgtorch.tasks.text import Tokenizer
from wgtorch.tasks.text_task import Row, TextTask

_TRIALS = ((11, 29), (4, 1), (24, 2))
"""The tokens of a text, and of the padding after it."""
_TOLERANCE = 1e-4


def with_padding(program: Program, call: Callable[[], FlatCall] | None) -> Program:
    """With the task's `padding` set, unless the user has. A graph has no module to `call`."""
    try:
        task = Task.recorded(program.metadata)
        if not isinstance(task, TextTask) or not task.tokenizer or task.padding or program.state:
            return program
        task.check(program)
        tokenizer = Tokenizer(Tokenizing(task.tokenizer))
    except WgtorchError:  # Whoever uses a task that does not fit is told so.
        return program
    with TRACING, quietly(), warnings.catch_warnings(action="ignore"), torch.no_grad():
        side = _Trials(program, task, tokenizer, call() if call else None).side()
    lengths = lengths_of(next(iter(program.input_shapes.values())))[1]
    if side == "none" and len(lengths) == 1:
        warnings.warn(
            f"padding changes this model's answer, so only a text of exactly {lengths[0]} tokens "
            "gets one. Let the length vary, as with --input 1xlength:int64 --size length=1..512. "
            "If it was trained on padded texts, give its task padding=right",
            stacklevel=3,
        )
    if side is None or (side == "right" and len(lengths) == 1):
        return program
    return replace(
        program, metadata={**program.metadata, KEY: program.metadata[KEY] | {"padding": side}}
    )


class _Trials:
    def __init__(
        self, program: Program, task: TextTask, tokenizer: Tokenizer, call: FlatCall | None
    ) -> None:
        self.program, self.task, self.tokenizer, self.call = program, task, tokenizer, call
        self.batches, self.lengths = lengths_of(next(iter(program.input_shapes.values())))[:2]
        self.tolerance = _TOLERANCE

    def side(self) -> str | None:
        """None for a module that runs only at its padded length, and so has no other answer."""
        trials = list(self._trials())
        if not trials:
            return None
        # A graph of fixed length cannot show that padding on the left moves no position.
        sides: Any = ("right", "left") if self.call or len(self.lengths) > 1 else ("right",)
        for side in sides:
            task = replace(self.task, padding=side)
            pairs = ((self._output(task, row, length), alone) for row, length, alone in trials)
            if not any(difference(found, alone, self.tolerance) for found, alone in pairs):
                return str(side)
        return "none"

    def _trials(self) -> Iterator[tuple[Row, int, NDArray[Any]]]:
        """A text, a padded length, and the output that it should have there."""
        text, least = own_words(self.tokenizer.backend, 40), self.tokenizer.encode("")
        for count, spare in _TRIALS:
            count = min(max(count, len(least) + 1), self.lengths[-1] - 1)
            if count <= len(least):
                continue
            encoding = self.tokenizer.truncated((text,), count, "right")
            row = Row(np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int8))
            length = holding(self.lengths, len(row.ids) + spare)
            if self.call or len(row.ids) in self.lengths:
                alone = self._output(self.task, row, len(row.ids))
            else:  # It runs at no other length, but what the padding holds must not matter.
                other = next((int(each) for each in row.ids if each != self.task.pad_token), 0)
                alone = self._output(replace(self.task, pad_token=other), row, length)
            if alone is not None:
                yield row, length, alone

    def _output(self, task: TextTask, row: Row, length: int) -> NDArray[Any] | None:
        inputs = task.inputs(self.program, row, length)
        arrays = [np.stack([each] * self.batches[0]) for each in inputs]
        try:
            with refusing(str):
                output = self._of_module(arrays) if self.call else self._of_program(arrays)
        except WgtorchError:
            return None
        return task.unpadded(output[0], row)

    def _of_module(self, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        assert self.call is not None
        pairs = zip(arrays, self.call.examples.values(), strict=True)
        outputs, _ = self.call(torch.tensor(array).to(like.dtype) for array, like in pairs)
        first = next(iter(outputs.values()))
        self.tolerance = max(_TOLERANCE, 8 * torch.finfo(first.dtype).eps)
        return first.detach().float().numpy()

    def _of_program(self, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        flow = Flow(self.program).at(arrays)
        program, values = flow.program, flow.start(arrays)
        for position, call in enumerate(program.chain):
            results = evaluate_call(program, position, values)
            values.update(zip(program.writes(call), results, strict=True))
            for index in set(flow.expiring[position]) - set(program.output_ids):
                values.pop(index, None)
        return values[program.output_ids[0]]
