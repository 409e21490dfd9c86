"""Reference activations in a safetensors file, for verifying where there is no torch."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import Point
from wgtorch.program.model import Program
from wgtorch.program.validation import validate
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import (
    flatten_inputs,
    require_sizes,
    split_arguments,
    synthetic_inputs,
)
from wgtorch.verification.isolation import save_tensors

VERSION = "1"


@dataclass(frozen=True, eq=False, repr=False)
class References:
    """What eager torch gives for a program's inputs and each result, by index in its values.

    `drift` is the relative L2 error that a value may have accumulated in a whole run, for checkers
    that see nothing else. It leaves out values that follow a decision which rounding could change.
    `element_drift` is the same for a float's worst element. Older files have none.
    """

    fingerprint: str
    inputs: list[Array]
    values: Mapping[int, Array]
    drift: Mapping[int, float]
    module_outputs: list[Array] | None = None
    element_drift: Mapping[int, float] | None = None

    def require_match(self, program: Program) -> None:
        problem = "the references were recorded for another program, or another precision of it"
        require(self.fingerprint == fingerprint(program), problem)

    def save(self, path: str | os.PathLike[str]) -> Path:
        tensors = {f"value.{index}": array for index, array in self.values.items()}
        tensors.update((f"output.{n}", array) for n, array in enumerate(self.module_outputs or ()))
        metadata = {
            "wgtorch_references": VERSION,
            "fingerprint": self.fingerprint,
            "drift": json.dumps(self.drift),
        }
        if self.element_drift is not None:
            metadata["element_drift"] = json.dumps(self.element_drift)
        save_tensors(Path(path), tensors, metadata)
        return Path(path)


def record_references(
    program: Program,
    inputs: Any = None,
    *,
    module: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    sizes: Point | None = None,
) -> References:
    """Run the program in eager torch and keep every result. This needs torch, but no GPU.

    With `module`, its outputs are kept as well, and are what the program's are compared with.
    References hold one size: that of the inputs, or else `sizes`, or else the example's.
    """
    from wgtorch.verification.calling import Original, module_arguments
    from wgtorch.verification.drift import record
    from wgtorch.verification.weight_rounding import judge_output

    validate(program)
    flow = Flow(program)
    given = synthetic_inputs(program, sizes=sizes) if inputs is None and not kwargs else inputs
    arguments = split_arguments(given, kwargs)
    if module is not None:
        arguments = module_arguments(flow, module, arguments)
    arrays = [array.copy() for array in flatten_inputs(flow, *arguments)]
    require_sizes(flow, arrays, sizes)
    outputs = None if module is None else Original(flow, module).outputs(arguments)
    values, drift, element_drift = record(flow.at(arrays), arrays)
    # Without torch, nothing could tell the rounding of quantised weights from wrong ones.
    for index, output in zip(program.output_ids, outputs or (), strict=False):
        if program.is_quantized and flow.is_float(index) and index in values:
            outcome = judge_output(flow.at(arrays), arrays, index, values[index], output, 1.0)
            require(outcome.ok, f"an output differs from the module's: {outcome.reason}")
    return References(fingerprint(program), arrays, values, drift, outputs, element_drift)


def load_references(path: str | os.PathLike[str], program: Program) -> References:
    """Open saved references. Each activation is read from the file when it is asked for."""
    flow = Flow(program)
    try:
        file: Any = safetensors.safe_open(path, "numpy")
        metadata = file.metadata() or {}
        version = metadata.get("wgtorch_references", "")
        require(version, "it holds no references: `wgtorch verify --save-references` writes them")
        require(version == VERSION, f"its version is {version[:20]!r}, and only {VERSION} is known")
        drift = _limits(metadata["drift"])
        elements = _limits(metadata["element_drift"]) if "element_drift" in metadata else None
        values = _Stored(file, _kept(flow))
        references = References(metadata["fingerprint"], [], values, drift)
        references.require_match(program)
        inputs = [values[index] for index in flow.inputs]
        program = flow.at(inputs).program
        shapes = {f"value.{index}": program.tensor(index).shape for index in values}
        if "output.0" in file.keys():  # noqa: SIM118 (it is no mapping)
            shapes |= {
                f"output.{n}": program.tensor(i).shape for n, i in enumerate(program.output_ids)
            }
        for key, shape in shapes.items():
            require(tuple(file.get_slice(key).get_shape()) == shape, f"{key} has the wrong shape")
        outputs = [file.get_tensor(key) for key in shapes if key.startswith("output.")]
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
    return References(references.fingerprint, inputs, values, drift, outputs or None, elements)


def _limits(text: str) -> dict[int, float]:
    return {int(index): float(limit) for index, limit in json.loads(text).items()}


def fingerprint(program: Program) -> str:
    """Covers the calls and their tensors. Weights and options are left for the checks to blame."""
    flow = Flow(program)
    tensors = [(i, program.tensor(i).shape, program.tensor(i).dtype) for i in _kept(flow)]
    calls = [call.name for call in program.chain]
    return hashlib.sha256(json.dumps([calls, tensors], default=repr).encode()).hexdigest()


def _kept(flow: Flow) -> list[int]:
    return [*flow.inputs, *(i for p in range(len(flow.program.chain)) for i in flow.results(p))]


class _Stored(Mapping[int, Array]):
    def __init__(self, file: Any, indices: Sequence[int]) -> None:
        self._file, self._keys = file, {index: f"value.{index}" for index in indices}

    def __getitem__(self, index: int) -> Array:
        array: Array = self._file.get_tensor(self._keys[index])
        return array

    def __contains__(self, index: object) -> bool:
        return index in self._keys

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
