"""Which of the files after `-i` fills which input."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.cli.array_files import holds_arrays, read_arrays
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import Point, largest, smallest, symbols_of, value_at, varies
from wgtorch.program.messages import brief, located
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.runtime.inputs import TOKENIZER_DEFAULTS, InputPort, input_ports, require_usual
from wgtorch.tasks.inputs.images import load_image, prepare
from wgtorch.tasks.listening import AudioTask
from wgtorch.tasks.looking import MASK
from wgtorch.tasks.task import Task, is_driven


def program_inputs(
    program: Program | Model,
    paths: Sequence[Path] | None,
    metadata: Mapping[str, Any],
    sizes: Point,
) -> list[NDArray[Any]]:
    """A checked array for each input. Images are brought to `sizes`, and arrays must have them."""
    from wgtorch.reference.flow import Flow
    from wgtorch.reference.samples import flatten_inputs, require_sizes

    def fixed(length: int) -> int:
        given = all(symbol.name in sizes for symbol in symbols_of(length))
        return value_at(length, sizes) if given else length

    ports = [port._replace(shape=tuple(map(fixed, port.shape))) for port in input_ports(program)]
    if isinstance(program, Model):  # Each of its programs checks what it is given.
        own = sample_inputs(program, paths, metadata) if _is_call(program, paths) else None
        return own or read_inputs(paths, ports, metadata)
    arrays = flatten_inputs(flow := Flow(program), read_inputs(paths, ports, metadata))
    require_sizes(flow, arrays, sizes)
    return arrays


def sample_inputs(
    program: Program | Model, paths: Sequence[Path] | None, metadata: Mapping[str, Any]
) -> list[NDArray[Any]]:
    """One array for each input. For a picture, a Model's task makes up what else it needs."""
    if not _is_call(program, paths):
        return read_inputs(paths, input_ports(program), metadata)
    from wgtorch.reference.networks import model_inputs

    assert isinstance(program, Model)
    assert paths is not None
    require(len(paths) == 1, f"-i takes one picture here, not {len(paths)}")
    return list(model_inputs(dataclasses.replace(program, metadata=metadata), paths[0]))


def one_prompt(text: str | None, files: Sequence[Path] | None) -> Any:
    """What a generator is checked on, or None."""
    pictures = [path for path in files or () if is_media(path)]
    arrays = read_inputs([path for path in files or () if path not in pictures], None)
    given = [*([] if text is None else [text]), *pictures, *arrays]
    require(len(given) <= 1, "a generator reads one prompt: --prompt, or -i with ids or features")
    return given[0] if given else None


def _is_call(program: Program | Model, paths: Sequence[Path] | None) -> bool:
    pictures = paths and all(is_media(named_file(path)[1]) for path in paths)
    return bool(pictures) and is_driven(program)


def is_media(path: Path) -> bool:
    """A file that holds no arrays is taken for a picture or a recording."""
    return not holds_arrays(path)


def named_file(path: Path) -> tuple[str, Path]:
    """`NAME=FILE` in its parts. A plain file has an empty name."""
    name, separator, rest = str(path).partition("=")
    return (name, Path(rest)) if separator and not path.exists() else ("", path)


def read_inputs(
    paths: Sequence[Path] | None,
    ports: Sequence[InputPort] | None,
    metadata: Mapping[str, Any] | None = None,
) -> list[NDArray[Any]]:
    """One array for each port, or with `ports=None` every array that the files hold.

    `NAME=FILE` and an archive's keys fill ports by name; other files fill the rest in order.
    Several images make up a batch, of the first one's size. Shapes and dtypes are not checked.
    """
    if ports is None:
        return [array for path in paths or () for array in read_arrays(path).values()]
    names = [name for name, _, _ in ports]
    wanted = ", ".join(f"{name} ({dtype} {list(shape)})" for name, shape, dtype in ports) or "none"
    given: dict[str, Path | NDArray[Any]] = {}
    queue: list[Path | NDArray[Any]] = []

    # A key that the model itself would read cannot be passed over. Others are not even unpacked.
    unread = {*TOKENIZER_DEFAULTS}
    match metadata:
        case {"origin": {"parameters": [*parameters]}}:
            unread.update(map(str, parameters))
    unread -= {*names, "labels"}
    others = [InputPort(name, (), "") for name in sorted(unread)]

    def give(name: str, item: Path | NDArray[Any]) -> None:
        require(name in names, f"there is no input {brief(name)}. The inputs are: {wanted}")
        require(name not in given, f"the input {name} is given twice")
        given[name] = item

    for path in paths or ():
        name, file = named_file(path)
        if file != path and (name in names or file.exists()):
            give(name, file)
        elif is_media(path):
            require(path.exists(), f"{path}: no such file")
            queue.append(path)
        elif (arrays := read_arrays(path, [*ports, *others])).keys() & names:
            for key, array in arrays.items():
                if key in names:
                    give(key, array)
                else:
                    _require_spare(path, key, array)
        elif len(arrays) == len(ports) == 1 or all(re.fullmatch(r"(arr_\d+)?", k) for k in arrays):
            queue.extend(arrays.values())
        else:
            raise WgtorchError(f"{path} holds {brief(list(arrays))}, but the inputs are: {wanted}")

    inputs: list[NDArray[Any]] = []
    items: list[Path | NDArray[Any]] = []
    for port in ports:
        name, shape, _ = port
        pictures = [item for item in items if isinstance(item, Path) and is_media(item)]
        if name == MASK and pictures and name not in given and not queue:
            settings = ImageSettings.from_metadata(metadata)
            masks = [prepare(each, inputs[-1].shape[1:], settings).mask for each in pictures]
            inputs.append(np.stack(masks))
            continue
        require(name in given or queue, f"no file for the input {name}. Give -i for: {wanted}")
        items = [given[name] if name in given else queue.pop(0)]
        batch = largest(shape[0]) if len(shape) == 4 else 1
        if len(shape) == 4 and varies(shape[0]):  # The inputs that remain share the images.
            sharing = [s for n, s, _ in ports[len(inputs) :] if n not in given and len(s) == 4]
            images = sum(isinstance(item, Path) for item in (*items, *queue))
            batch = min(batch, images // max(len(sharing), 1))
        while len(items) < batch and queue and isinstance(items[0], Path):
            if name in given or not isinstance(queue[0], Path):
                break
            items.append(queue.pop(0))
        inputs.append(_read_port(items, port, metadata))
    require(not queue, f"{len(queue)} more inputs came than the program takes: {wanted}")
    return inputs


def _require_spare(path: Path, key: str, array: NDArray[Any]) -> None:
    with located(path):
        problem = f"the model takes {brief(key)}, but was exported without it. Export it with that"
        require(key in TOKENIZER_DEFAULTS, problem)
        require_usual(key, array)


def _read_port(
    items: Sequence[Path | NDArray[Any]], port: InputPort, metadata: Mapping[str, Any] | None
) -> NDArray[Any]:
    first, (name, shape, dtype) = items[0], port
    if not isinstance(first, Path):
        return first
    if holds_arrays(first):
        arrays = read_arrays(first, [port])
        require(len(arrays) == 1, f"{first} holds {brief(list(arrays))}: which one is {name}?")
        return next(iter(arrays.values()))
    if isinstance(task := Task.recorded(metadata), AudioTask) and task.rate:
        return task.first_window(first, tuple(shape))
    if len(shape) != 4:
        return load_image(first, shape, metadata, dtype)
    least, most = smallest(shape[0]), largest(shape[0])
    count = f"{least} to {most}" if least < most else most
    problem = f"the input {name} is a batch of {count} images, but {len(items)} came"
    require(least <= len(items) <= most, problem)
    lead = load_image(first, shape[1:], metadata, dtype)
    return np.stack(
        [lead, *(load_image(str(path), lead.shape, metadata, dtype) for path in items[1:])]
    )
