"""Cuts calls out of a program, to run them alone or to attach them to a bug report."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from wgtorch.environment import utf8_name
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import Size
from wgtorch.program.contents import renumbered, with_items
from wgtorch.program.files import as_path
from wgtorch.program.memory import plan_memory
from wgtorch.program.model import Entry, Program, Tensor
from wgtorch.reference.flow import Array, Flow
from wgtorch.writing import replacing


def extract(
    flow: Flow, positions: Sequence[int], tensors: Mapping[int, Array], results: Sequence[int]
) -> tuple[Program, list[int]]:
    """A program of just these calls, and the indices in the original of its inputs.

    What depends on no input stays a constant, so that weights are packed as they really are.
    Inputs and results are float32, so that nothing is rounded on the way in or out. Where sizes
    vary, an input that nothing reads follows for each, as the others may not show its value.
    """
    program = flow.program
    calls = [program.chain[position] for position in positions]
    written = {index for call in calls for index in program.writes(call)}
    values: list[Entry] = []
    moved: dict[int, int] = {}
    inputs: list[int] = []

    def place(index: int) -> int:
        for each in with_items(program.values, index):
            if each not in moved:
                add(each)
        return moved[index]

    def add(index: int) -> None:
        entry = renumbered(program.values[index], moved)
        if isinstance(entry, Tensor) and entry.data is None:
            wide = Tensor(entry.shape, "float32" if flow.is_float(index) else entry.dtype)
            if index in written:
                entry = wide if index in results else entry
            elif index in flow.fixed and index not in flow.sized:
                entry = _constant(tensors[index], entry.dtype)
            else:
                entry = wide
                inputs.append(index)
        moved[index] = len(values)
        values.append(entry)

    chain = tuple(replace(call, args=tuple(map(place, call.args))) for call in calls)
    rulers = [Tensor((Size.of(symbol),), "float32") for symbol in program.sizes.values()]
    part = Program(
        chain,
        (*values, *rulers),
        input_ids=(*map(moved.__getitem__, inputs), *range(len(values), len(values) + len(rulers))),
        output_ids=tuple(moved[index] for index in results),
        input_names=(
            *(f"input{n}" for n in range(len(inputs))),
            *(f"size.{s}" for s in program.sizes),
        ),
        output_names=tuple(f"output{n}" for n in range(len(results))),
    )
    return plan_memory(part), inputs


def _constant(array: Array, dtype: str) -> Tensor:
    with np.errstate(over="ignore"):
        declared = array.astype(dtype)
    data = declared if np.array_equal(declared, array) else array
    return Tensor(data.shape, data.dtype.name, data)


@dataclass(frozen=True)
class Reproduction:
    """A failure on its own: the calls, what went in, and what should have come out."""

    program: Program
    inputs: Sequence[Array]
    expected: Array

    def save(self, folder: str | os.PathLike[str]) -> Path:
        folder = as_path(folder)
        names = "program.json", "inputs.safetensors", "expected.safetensors"
        found = [name for name in names if (folder / name).exists()]
        problem = f"{folder} has its own {' and '.join(found)}: save the failure in a new folder"
        require(len(found) in (0, len(names)), problem)  # All three are an earlier failure.
        self.program.save(folder)
        inputs = dict(zip(self.program.input_names, self.inputs, strict=True))
        save_tensors(folder / "inputs.safetensors", inputs)
        save_tensors(folder / "expected.safetensors", {"output0": self.expected})
        return folder


def save_tensors(
    path: Path, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file, which replaces an earlier one only once it is complete."""
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    try:
        with replacing(path) as draft:
            safetensors.numpy.save_file(dense, utf8_name(draft), metadata)
    except safetensors.SafetensorError as error:
        raise WgtorchError(f"cannot write {path}: {error}") from None
