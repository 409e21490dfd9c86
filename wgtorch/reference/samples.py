"""Inputs for verification and calibration: the user's, flattened, or else made up."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops import quantized
from wgtorch.ops.core.sizes import Point
from wgtorch.program.model import Program
from wgtorch.program.sizing import chosen_sizes, specialised
from wgtorch.program.steps import KEY, is_packed, made_up_inputs
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.traits import aten_name, traits
from wgtorch.runtime.inputs import (
    argument_name,
    as_numbers,
    check_inputs,
    input_ports,
    match_inputs,
)

MADE_UP = "The inputs were made up. Real ones can reach ranges that these do not."


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def split_arguments(
    inputs: Any, kwargs: Mapping[str, Any] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments, from one tensor, a sequence or a mapping by name."""
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(kwargs or {})}
    args = () if inputs is None else inputs if type(inputs) in (list, tuple) else (inputs,)
    return tuple(args), dict(kwargs or {})


def flatten_inputs(flow: Flow, inputs: Any, kwargs: Mapping[str, Any] | None = None) -> list[Array]:
    """One checked array for each input of the program.

    Arguments may be nested as the module takes them. Those that hold no tensor were fixed at
    export, so they are skipped.
    """
    inputs, kwargs = split_arguments(inputs, kwargs)
    ports = input_ports(flow.program)
    positional: list[Any] = []
    for argument in inputs:
        # Inputs are named by their paths, so a dict's keys may come in any order.
        leaves = dict(_leaves(argument, ""))
        names = [port.name for port in ports[len(positional) :][: len(leaves)]]
        root = argument_name(names[0], leaves) if names else ""
        paths = [name.removeprefix(root) for name in names]
        positional += map(leaves.get, paths if set(paths) == set(leaves) else leaves)
    named = {name: a for key, value in kwargs.items() for name, a in _leaves(value, key)}
    given = zip(ports, match_inputs(ports, positional, named), strict=True)
    arrays = [as_numbers(argument, f"input '{port.name}'") for port, argument in given]
    arrays = check_inputs(input_ports(flow.at(arrays).program), arrays, {})
    return [
        array if array.dtype.kind == "f" else array.astype(port.dtype)
        for array, port in zip(arrays, ports, strict=True)
    ]


def require_sizes(flow: Flow, inputs: Sequence[Array], sizes: Point | None) -> None:
    """Refuse inputs that are not of the sizes that were asked for."""
    found = flow.sizes_of(inputs)
    for name, value in chosen_sizes(flow.program, found | {**(sizes or {})}).items():
        problem = f"size '{name}' is given as {value}, but the inputs make it {found[name]}"
        require(value == found[name], problem)


def calibration_inputs(flow: Flow, samples: Iterable[Any]) -> list[list[Array]]:
    """Each sample's checked arrays, with a warning if they cannot show what real inputs do."""
    require(
        isinstance(samples, Iterable) and not isinstance(samples, str | Mapping),
        "calibration takes a list of samples, each a tensor, a tuple or a dict, and not a "
        f"{type(samples).__name__}. wgtorch.load_image reads a picture.",
    )
    inputs = [flatten_inputs(flow, sample) for sample in samples]
    require(inputs, "fp16 conversion needs at least one sample of inputs")
    finite = [x[np.isfinite(x)] for sample in inputs for x in sample if x.size > 1]
    if finite and not any(x.size and x.min() < x.max() for x in finite):
        warnings.warn(
            "every sample is constant, so it does not show which tensors would overflow in fp16. "
            "Give real example inputs or calibration samples.",
            stacklevel=3,
        )
    return inputs


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        yield path, (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    elif hasattr(value, "shape"):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}")
    elif dataclasses.is_dataclass(value):
        yield from _leaves(
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path
        )
    elif isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        yield from _leaves(dict(zip(keys, value, strict=True)), path)


def synthetic_inputs(program: Program, seed: int = 0, sizes: Point | None = None) -> list[Array]:
    """Seeded inputs that any program accepts. They stand in for real ones, and not well.

    Floats are unit noise, over broad patches for images: noise alone averages out in the first
    layers, and leaves the rest far cooler than a photograph does. Token ids span their table,
    masks hide the end of each row, and other integers are ones, which index almost anything.
    A size that is not given is the example's.
    """
    program = specialised(program, chosen_sizes(program, sizes or {}))
    flow, generator = Flow(program), np.random.default_rng(seed)
    arrays = []
    for index, (name, shape, dtype) in zip(flow.inputs, input_ports(program), strict=True):
        if dtype == "bool" or (name.lower().endswith("mask") and not _table_rows(flow, index)):
            mask = _padding_mask(name, shape, generator)
            arrays.append(mask.astype("float32" if flow.is_float(index) else dtype))
        elif flow.is_float(index):
            array = generator.standard_normal(shape)
            if len(shape) == 4 and min(shape[2:]) >= 16:
                patches = generator.standard_normal((*shape[:2], 8, 8))
                rows, columns = (np.arange(length) * 8 // length for length in shape[2:])
                array = patches[:, :, rows][..., columns] + 0.3 * array
            arrays.append(np.asarray(array, "float32", order="C"))
        elif choices := _table_rows(flow, index):
            highest = min(choices - 1, np.iinfo(dtype).max)
            arrays.append(generator.integers(0, highest, shape, endpoint=True).astype(dtype))
        else:
            arrays.append(np.ones(shape, dtype))
    if is_packed(program):
        return made_up_inputs(program, arrays, program.metadata[KEY]["context"])
    return arrays


def _padding_mask(name: str, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    """Each row keeps at least its first half, and hides at least its last position."""
    if not shape or shape[-1] < 2:
        kept = np.ones(shape, bool)
    else:
        lengths = generator.integers((shape[-1] + 1) // 2, shape[-1], (*shape[:-1], 1))
        kept = np.arange(shape[-1]) < lengths
    # torch's own layers take a `key_padding_mask`, which is true where a position is hidden.
    return np.asarray(~kept if "padding" in name else kept)


def _table_rows(flow: Flow, index: int) -> int | None:
    """The size of the smallest embedding table that an input indexes directly."""
    program, rows, pending = flow.program, [], [index]
    while pending:
        for position in flow.readers[pending.pop()]:
            call = program.chain[position]
            if aten_name(call) == "embedding" or call.name == quantized.EMBEDDING:
                rows.append(program.tensor(call.args[0]).shape[0])
            elif traits(call).view:
                pending += program.writes(call)
    return min(rows, default=None)
