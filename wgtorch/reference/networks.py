"""What each program of a Model is given, when the model is given some inputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wgtorch.ops.core.sizes import Point
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, sizes_for
from wgtorch.program.sizing import chosen_sizes
from wgtorch.program.state import initial_state, opened
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import flatten_inputs, split_arguments, synthetic_inputs
from wgtorch.runtime.inputs import input_ports, match_inputs
from wgtorch.tasks.rehearsal import made_up_item, rehearsed_inputs
from wgtorch.tasks.task import Task, is_driven


def model_inputs(
    model: Model, inputs: Any, kwargs: Mapping[str, Any] | None = None, sizes: Point | None = None
) -> Sequence[Any]:
    """One for each of the model's. If none is given they are made up, at `sizes`.

    Where a task drives it, `inputs` may be a picture or a text, and `kwargs` the call's options.
    """
    if inputs is None and not kwargs:
        return made_up_inputs(model, 0, sizes)
    is_item = isinstance(inputs, str | os.PathLike) or hasattr(inputs, "getbands")
    if is_item and is_driven(model):
        return _of_task(model, inputs, kwargs or {})
    return match_inputs(input_ports(model), *split_arguments(inputs, kwargs))


def made_up_inputs(
    model: Program | Model, seed: int = 0, sizes: Point | None = None
) -> list[Array]:
    if isinstance(model, Program):
        return synthetic_inputs(model, seed, sizes)
    if is_driven(model) and not sizes:
        return _of_task(model, None, {}, seed)
    point, arrays = chosen_sizes(model, sizes or {}), dict[str, Array]()
    for name, program in model.programs.items():
        ports = [f"{name}.{port}" for port in program.inputs]
        if model.inputs.keys() & ports:
            made = synthetic_inputs(program, seed, sizes_for(program, point))
            arrays |= zip(ports, made, strict=True)
    return [arrays[port] for port in model.inputs]


def _of_task(model: Model, given: Any, options: Mapping[str, Any], seed: int = 0) -> list[Array]:
    task = Task.recorded(model.metadata)
    assert task is not None
    given = made_up_item(task, seed) if given is None else given
    return rehearsed_inputs(model, task, in_torch, given, options)


def inputs_by_program(
    model: Model,
    inputs: Sequence[Any],
    run: Callable[[str, list[Array]], Sequence[Array]] | None = None,
) -> dict[str, list[Array]]:
    """Checked arrays. `run(name, arrays)` gives a program's outputs: by default, eager torch's."""
    found: dict[str, list[Array]] = {}

    def note(name: str, given: list[Any]) -> Sequence[Array]:
        found[name] = arrays = flatten_inputs(Flow(model.programs[name]), given)
        return run(name, arrays) if run else in_torch(model.programs[name], arrays)

    model.follow(inputs, note)
    return found


def in_torch(program: Program, inputs: Sequence[Array]) -> list[Array]:
    from wgtorch.reference.evaluation import evaluate_call

    flow = Flow(opened(program)).at(given := [*inputs, *initial_state(program).values()])
    values = flow.start(given)
    for position, call in enumerate(flow.program.chain):
        results = evaluate_call(flow.program, position, values)
        values |= zip(flow.program.writes(call), results, strict=False)
        for index in {*flow.expiring[position]} - {*program.output_ids}:
            values.pop(index, None)
    return [values[index] for index in program.output_ids]
