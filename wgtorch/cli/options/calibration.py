"""Calibration samples, from the files and folders that a command names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from wgtorch.cli.array_files import holds_arrays, read_arrays
from wgtorch.cli.input_files import is_media, sample_inputs
from wgtorch.cli.text_files import read_text
from wgtorch.errors import require
from wgtorch.ops.core.sizes import smallest
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.runtime.inputs import input_ports

_EMPTY = "is empty, so there is nothing to calibrate on"


def read_calibration(
    paths: Sequence[Path], program: Program | Model, metadata: Mapping[str, Any] | None = None
) -> list[list[NDArray[Any]]]:
    """Samples of inputs, one from each file. A folder stands for the images and arrays in it.

    Images fill the program's batch in turn, and the last batch is topped up from the first ones.
    A batch that varies is as small as may be, so that each image keeps its own size.
    """
    from wgtorch.reference.flow import Flow
    from wgtorch.reference.samples import flatten_inputs

    files = _sample_files(paths)
    ports, flow = input_ports(program), Flow(program) if isinstance(program, Program) else None
    images = [file for file in files if is_media(file)]
    batch = max(smallest(ports[0].shape[0]), 1) if ports and len(ports[0].shape) == 4 else 1
    groups = [[file] for file in files if holds_arrays(file)]
    for start in range(0, len(images), batch):
        groups.append([images[(start + offset) % len(images)] for offset in range(batch)])
    samples = []
    for group in groups:
        samples.append(
            sample_inputs(program, group, program.metadata if metadata is None else metadata)
        )
        if flow:
            with located(group[0]):
                flatten_inputs(flow, samples[-1])
    return samples


def check_calibration(paths: Sequence[Path]) -> None:
    """Refuse what is wrong with the files whatever the model, before it is captured."""
    for file in _sample_files(paths):
        require(file.suffix.lower() != ".txt", f"{file}: only --generate calibrates on text")
        require(file.stat().st_size or not file.is_file(), f"{file} {_EMPTY}")
        if holds_arrays(file):
            read_arrays(file)


def read_prompts(paths: Sequence[Path]) -> list[Any]:
    """For a generator. A folder stands for its files, and any but pictures and arrays is a text."""
    prompts: list[Any] = []
    for path in paths:
        if path.is_dir():
            files = sorted(f for f in path.iterdir() if f.is_file() and f.name[0] != ".")
            require(files, f"{path} holds no files")
            prompts += read_prompts(files)
        elif _is_picture(path):
            prompts.append(path)
        elif holds_arrays(path):
            arrays = read_arrays(path).values()
            require(arrays and all(array.size for array in arrays), f"{path} {_EMPTY}")
            prompts += arrays
        else:
            require(text := read_text(path, "calibration").rstrip(), f"{path} {_EMPTY}")
            prompts.append(text)
    return prompts


def _sample_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        require(path.exists(), f"{path}: no such file or folder")
        found = sorted(filter(_is_sample, path.iterdir())) if path.is_dir() else [path]
        require(found, f"{path} holds no images, .npy, .npz or .safetensors files")
        files += found
    return files


def _is_picture(path: Path) -> bool:
    suffix = path.suffix.lower()
    return Image.registered_extensions().get(suffix) in Image.OPEN or suffix in (".heic", ".heif")


def _is_sample(path: Path) -> bool:
    picture = _is_picture(path)
    return path.is_file() and not path.name.startswith(".") and (picture or holds_arrays(path))
