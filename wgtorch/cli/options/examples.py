"""The inputs that `wgtorch export` traces a model with, and which of their axes vary."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wgtorch.cli.array_files import holds_arrays, read_arrays
from wgtorch.cli.input_files import is_media, named_file
from wgtorch.cli.options.shapes import Input, Range, parse_input
from wgtorch.errors import require
from wgtorch.exporter.fx.refusals import ExamplesError
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.shapes.symbols import resized
from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.ops.core.value import DTYPES
from wgtorch.program.inference import check_type
from wgtorch.program.messages import located


def shaped(
    model: LoadedModel,
    shapes: Sequence[str],
    ranges: Mapping[str, Range],
    files: Sequence[Path],
    method: str | None,
) -> tuple[LoadedModel, Declared]:
    """The model with examples from --input, or else files, or else its own, and their axes."""
    own = model.axes(method)
    if shapes:
        by_name = {axis.name: axis for axis in own.values() if axis.name}
        inputs = [parse_input(text, [*ranges, *by_name]) for text in shapes]
        model, axes = _from_shapes(model, inputs, ranges, by_name, method)
    elif arrays := _from_files(model, files, method):
        model = model.given(arrays)
        # As in Python, examples alone fix a graph whose shapes vary.
        axes = model.axes(method) if ranges or not model.is_exported else Declared()
    else:
        model, axes = _within(model, own, ranges, method), own
    return model, axes.with_ranges({name: (each.min, each.max) for name, each in ranges.items()})


def with_sized_networks(model: LoadedModel, ranges: Mapping[str, Range]) -> LoadedModel:
    """A range applies to each of its networks that has a size of that name."""
    networks, sizes = {}, list[str | None]()
    for name, network in model.networks.items():
        sizes += (own := [axis.name for axis in network.axes().values()])
        sized, axes = shaped(network, (), {n: r for n, r in ranges.items() if n in own}, (), None)
        networks[name] = replace(sized, default_axes=lambda *_, axes=axes: axes)
    known = ", ".join(dict.fromkeys(filter(None, sizes)))
    for name in ranges:
        require(name in sizes, f"there is no size {name!r} to give a range: the sizes are {known}")
    return replace(model, networks=networks)


@contextlib.contextmanager
def owning_up(model: LoadedModel, shapes: Sequence[str], files: Sequence[Path]) -> Iterator[None]:
    """If the model fails on examples that `shaped` made up, say so, and how to give others."""
    try:
        yield
    except ExamplesError as error:
        arrays = any(holds_arrays(named_file(path)[1]) for path in files)
        if shapes:
            error.advice = (
                "wgtorch made the example inputs by filling the shapes of --input with ones. "
                "Check those shapes and dtypes, or give real inputs in their place with -i FILE."
            )
        elif not (arrays or model.is_exported) and model.real_examples is None:
            error.advice = (
                "wgtorch made up the example inputs, which may not suit this model. Give yours "
                "with -i FILE, or their shapes with --input."
            )
        raise


def _from_shapes(
    model: LoadedModel,
    inputs: Sequence[Input],
    ranges: Mapping[str, Range],
    defaults: Mapping[str, Axis],
    method: str | None,
) -> tuple[LoadedModel, Declared]:
    inputs = sorted(inputs, key=lambda each: bool(each.name))  # As they are passed.
    own = model.examples(method)
    names = list(own) if model.is_exported else model.parameters(method)
    usual = [own.get(each.name or "".join(names[at : at + 1])) for at, each in enumerate(inputs)]
    point: dict[str, int] = {}
    for each, example in zip(inputs, usual, strict=True):
        alike = example is not None and example.dim() == len(each.shape)
        for axis, length in enumerate(each.shape):
            if length.size and length.size not in point:
                value = (example.shape[axis] - length.offset) // length.scale if alike else None  # type: ignore[union-attr]
                if axis == 0 and len(each.shape) > 1:
                    value = value or 1  # A batch.
                span = ranges.get(length.size) or Range(1, 2**31)
                point[length.size] = span.choose(value or (None if length.size in ranges else 2))

    arrays = []
    for each, example in zip(inputs, usual, strict=True):
        # Token ids need no ":int64" where the model says what it takes.
        dtype = str(getattr(example, "dtype", "float32")).removeprefix("torch.")
        dtype = each.dtype or (dtype if dtype in DTYPES else "float32")
        shape = tuple(length.at(point) for length in each.shape)
        with located(f"--input {each.text}"):
            check_type(shape, dtype)
        arrays.append((each.name, np.ones(shape, dtype)))
    model = model.given(arrays)

    axes, positional = Declared(), list(model.examples(method))
    for at, each in enumerate(inputs):
        for axis, length in enumerate(each.shape):
            if length.size:
                named = defaults.get(length.size, Axis(length.size))
                linear = replace(named, scale=length.scale, offset=length.offset, optional=False)
                axes[each.name or positional[at], axis] = linear
    return model, axes


def _from_files(
    model: LoadedModel, files: Sequence[Path], method: str | None
) -> list[tuple[str, Any]]:
    paths = [] if isinstance(model.module, Path) else [named_file(path) for path in files]
    if any(is_media(path) for _, path in paths):
        require(
            model.args or model.kwargs or model.is_exported,
            model.refusal or "an image has to be resized: give --input 1x3x224x224 as well",
        )
        return []
    parameters = model.parameters(method)
    return [
        (name or (key if key in parameters else ""), array)
        for name, path in paths
        for key, array in read_arrays(path).items()
    ]


def _within(
    model: LoadedModel, axes: Declared, ranges: Mapping[str, Range], method: str | None
) -> LoadedModel:
    """The model's own examples, cut or repeated to lie in the ranges."""
    examples = model.examples(method)
    shapes = {name: list(tensor.shape) for name, tensor in examples.items()}
    for (name, position), axis in axes.items():
        if axis.name and axis.name in ranges:
            value = ranges[axis.name].choose((shapes[name][position] - axis.offset) // axis.scale)
            shapes[name][position] = axis.scale * value + axis.offset
    if all(list(tensor.shape) == shapes[name] for name, tensor in examples.items()):
        return model
    return model.holding(map(resized, examples.values(), shapes.values()))
