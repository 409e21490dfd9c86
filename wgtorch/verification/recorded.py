"""Reference activations in a safetensors file, for verifying where there is no torch."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors

from wgtorch.environment import utf8_name
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import Point
from wgtorch.program.files import as_path
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, programs_of
from wgtorch.program.state import opened
from wgtorch.program.validation import validate
from wgtorch.program.vision import VISION, sees
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.networks import in_torch, inputs_by_program, model_inputs
from wgtorch.verification.isolation import save_tensors
from wgtorch.verification.picture_chat import modules_of, question_runs
from wgtorch.verification.runs import (
    Steps,
    as_state,
    chosen_arguments,
    modules_by_program,
    prepared,
)

VERSION = "1"


@dataclass(frozen=True, eq=False, repr=False)
class References:
    """What eager torch gives for a program's inputs and each result, by index in its values.

    `drift` is the relative L2 error that a value may have accumulated in a whole run, for checkers
    that see nothing else. It leaves out values that follow a decision which rounding could change.
    `element_drift` is the same for a float's worst element. Older files have none.

    With state, these are the first step's, `values` has the state too, and `later` steps follow.
    Those of a `Model` hold nothing but its `programs`' own, by name.
    """

    fingerprint: str
    inputs: list[Array]
    values: Mapping[int, Array]
    drift: Mapping[int, float]
    module_outputs: list[Array] | None = None
    element_drift: Mapping[int, float] | None = None
    later: Sequence[References] = ()
    programs: Mapping[str, References] | None = None

    def require_match(self, program: Program | Model) -> None:
        problem = "the references were recorded for another program, or another precision of it"
        require(self.fingerprint == fingerprint(program), problem)

    def save(self, path: str | os.PathLike[str]) -> Path:
        tensors: dict[str, Array] = {}
        metadata = {"wgtorch_references": VERSION, "fingerprint": self.fingerprint}
        steps = {
            _prefix(name, number): step
            for name, first in (self.programs or {"": self}).items()
            for number, step in enumerate((first, *first.later))
        }
        for at, step in steps.items():
            outputs = step.module_outputs or ()
            tensors |= {f"{at}value.{index}": array for index, array in step.values.items()}
            tensors |= {f"{at}output.{n}": array for n, array in enumerate(outputs)}
            metadata[f"{at}drift"] = json.dumps(step.drift)
            if step.element_drift is not None:
                metadata[f"{at}element_drift"] = json.dumps(step.element_drift)
        save_tensors(file := as_path(path), tensors, metadata)
        return file


def record_references(
    program: Program | Model,
    inputs: Any = None,
    *,
    module: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    sizes: Point | None = None,
    steps: Steps = None,
) -> References:
    """Run the program in eager torch and keep every result. This needs torch, but no GPU.

    With `module`, its outputs are kept as well, and are what the program's are compared with.
    References hold one size: that of the inputs, or else `sizes`, or else the example's. With
    state they hold several `steps`, as `verify` takes them.
    """
    from wgtorch.verification.rounding.drift import record
    from wgtorch.verification.rounding.weight_rounding import judge_output

    if isinstance(program, Model):
        require(steps is None, "a Model takes no steps: verify one of its programs")
        if sees(program):
            require(not (kwargs or sizes), "a chat about pictures takes a message, and no sizes")
            asked = question_runs(program, inputs, partial(in_torch, program.programs[VISION]))
            return _record_model(program, asked, modules_of(module))
        given = inputs_by_program(program, model_inputs(program, inputs, kwargs, sizes))
        each_run = ((name, {"inputs": arrays}) for name, arrays in given.items())
        return _record_model(program, each_run, module)
    validate(program)
    whole, state, recorded = Flow(opened(program)), as_state(program), []
    arguments = chosen_arguments(program, inputs, kwargs, sizes, steps, every_size=False)
    with prepared(Flow(program), module, arguments, sizes) as (runs, original):
        for run in runs:
            own = [array.copy() for array in run.arrays]
            flow = whole.at(arrays := [*own, *state])
            outputs = original.outputs(run.arguments, state) if original else None
            values, drift, elements = record(flow, arrays)
            # Without torch, nothing could tell the rounding of quantised weights from wrong ones.
            for index, output in zip(program.output_ids, outputs or (), strict=False):
                if program.is_quantized and flow.is_float(index) and index in values:
                    outcome = judge_output(flow, arrays, index, values[index], output, 1.0)
                    require(outcome.ok, f"an output differs from the module's: {outcome.reason}")
            recorded.append(References(fingerprint(program), own, values, drift, outputs, elements))
            known = flow.constants | values
            state = as_state(program, [known[each.write] for each in program.state])
    return replace(recorded[0], later=tuple(recorded[1:]))


def _record_model(model: Model, runs: Iterable[tuple[str, Any]], module: Any) -> References:
    modules, programs = modules_by_program(model, module), {}
    for name, given in runs:
        programs[name] = record_references(model.programs[name], module=modules.get(name), **given)
    return References(fingerprint(model), [], {}, {}, programs=programs)


def load_references(path: str | os.PathLike[str], program: Program | Model) -> References:
    """Open saved references. Each activation is read from the file when it is asked for."""
    try:
        file: Any = safetensors.safe_open(utf8_name(as_path(path)), "numpy")
        metadata = file.metadata() or {}
        version = metadata.get("wgtorch_references", "")
        require(version, "it holds no references: `wgtorch verify --save-references` writes them")
        require(version == VERSION, f"its version is {version[:20]!r}, and only {VERSION} is known")
        References(metadata["fingerprint"], [], {}, {}).require_match(program)
        found = {name: _read_steps(file, name, each) for name, each in programs_of(program).items()}
    except WgtorchError as error:
        raise WgtorchError(f"{path}: {error}") from None
    except (
        OSError,
        safetensors.SafetensorError,
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        raise WgtorchError(f"{path}: cannot read it as references: {error}") from None
    return found.get("") or References(metadata["fingerprint"], [], {}, {}, programs=found)


def _read_steps(file: Any, name: str, program: Program) -> References:
    steps = [_read_step(file, program, _prefix(name, 0))]
    while f"{_prefix(name, len(steps))}drift" in file.metadata():
        steps.append(_read_step(file, program, _prefix(name, len(steps))))
    return replace(steps[0], later=tuple(steps[1:]))


def _read_step(file: Any, program: Program, at: str) -> References:
    flow, metadata = Flow(opened(program)), file.metadata()
    drift, key = _limits(metadata[f"{at}drift"]), f"{at}element_drift"
    elements = _limits(metadata[key]) if key in metadata else None
    values = _Stored(file, {index: f"{at}value.{index}" for index in _kept(flow)})
    given = [values[index] for index in flow.inputs]
    fixed = flow.at(given).program
    places = {f"{at}value.{index}": index for index in values}
    if f"{at}output.0" in file.keys():  # noqa: SIM118 (it is no mapping)
        places |= {f"{at}output.{n}": index for n, index in enumerate(fixed.output_ids)}
    for key, index in places.items():
        shape = tuple(file.get_slice(key).get_shape())
        require(shape == fixed.tensor(index).shape, f"{key} has the wrong shape")
    outputs = [file.get_tensor(key) for key in places if key.startswith(f"{at}output.")]
    inputs = given[: len(given) - len(program.state)]
    return References(fingerprint(program), inputs, values, drift, outputs or None, elements)


def _prefix(program: str, earlier_steps: int) -> str:
    return f"{program}/" * bool(program) + f"step{earlier_steps + 1}." * bool(earlier_steps)


def _limits(text: str) -> dict[int, float]:
    return {int(index): float(limit) for index, limit in json.loads(text).items()}


def fingerprint(program: Program | Model) -> str:
    """Covers the calls and their tensors. Weights and options are left for the checks to blame."""
    if isinstance(program, Model):
        return " ".join(f"{name}:{fingerprint(each)}" for name, each in program.programs.items())
    flow = Flow(opened(program))
    tensors = [(i, program.tensor(i).shape, program.tensor(i).dtype) for i in _kept(flow)]
    calls = [call.name for call in program.chain]
    return hashlib.sha256(json.dumps([calls, tensors], default=repr).encode()).hexdigest()


def _kept(flow: Flow) -> list[int]:
    return [*flow.inputs, *(i for p in range(len(flow.program.chain)) for i in flow.results(p))]


class _Stored(Mapping[int, Array]):
    def __init__(self, file: Any, keys: Mapping[int, str]) -> None:
        self._file, self._keys = file, keys

    def __getitem__(self, index: int) -> Array:
        array: Array = self._file.get_tensor(self._keys[index])
        return array

    def __contains__(self, index: object) -> bool:
        return index in self._keys

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
