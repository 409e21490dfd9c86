"""A program with state as a plain function, which takes its state and returns the next."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.program.contents import AnyProgram, Contents, State, Tensor


def initial_state(program: Contents) -> dict[str, NDArray[Any]]:
    """Read-only arrays, by name."""
    return {
        each.name: np.broadcast_to(
            np.asarray(program.tensor(each.initial).data), program.tensor(each.read).shape
        )
        for each in program.state
    }


def opened(program: AnyProgram) -> AnyProgram:
    """The state as last inputs, and its new values as last outputs. Everything keeps its index."""
    if not program.state:
        return program
    return replace(
        program,
        input_ids=program.given_ids,
        input_names=(*program.input_names, *(f"state {each.name}" for each in program.state)),
        output_ids=(*program.output_ids, *(each.write for each in program.state)),
        output_names=(*program.output_names, *(f"next {each.name}" for each in program.state)),
        structure=None,
        state=(),
    )


def closed(rewritten: AnyProgram, original: Contents) -> AnyProgram:
    """Undo `opened(original)`, after any rewriting that kept the inputs and outputs."""
    inputs, outputs = len(original.input_ids), len(original.output_ids)
    values, state = list(rewritten.values), []
    ports = rewritten.input_ids[inputs:], rewritten.output_ids[outputs:]
    for each, read, write in zip(original.state, *ports, strict=True):
        data = np.asarray(original.tensor(each.initial).data, rewritten.tensor(read).dtype)
        state.append(State(each.name, read, write, len(values)))
        values.append(Tensor.constant(data))
    return replace(
        rewritten,
        values=tuple(values),
        input_ids=rewritten.input_ids[:inputs],
        input_names=original.input_names,
        output_ids=rewritten.output_ids[:outputs],
        output_names=original.output_names,
        structure=original.structure,
        state=tuple(state),
    )
