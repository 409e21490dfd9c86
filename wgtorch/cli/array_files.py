"""Reads and writes .npy, .npz and .safetensors."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from wgtorch.environment import utf8_name
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.sizes import largest
from wgtorch.program import limits
from wgtorch.program.messages import brief, located
from wgtorch.runtime.inputs import InputPort
from wgtorch.writing import replacing

_ARCHIVES = (".npz", ".safetensors")
_ARRAYS = (".npy", *_ARCHIVES)


def holds_arrays(path: Path) -> bool:
    require(
        path.suffix.lower() not in (".pt", ".pth", ".pkl"),
        f"{path}: pickles can run code, so they are not read. Save it as .npy or .safetensors",
    )
    return path.suffix.lower() in _ARRAYS


def read_arrays(path: Path, ports: Sequence[InputPort] | None = None) -> dict[str, NDArray[Any]]:
    """A file's arrays: those named as ports if there are any, or else all. Never unpickles."""
    suffix = path.suffix.lower()
    with located(path):
        require(path.is_file(), "no such file")
        require(suffix in _ARRAYS, "expected .npy, .npz or .safetensors (an image needs a shape)")
        try:
            if suffix == ".npz":
                return _read_npz(path, ports)
            if suffix == ".safetensors":
                return _read_safetensors(path, ports)
            with path.open("rb") as file:
                return {"": _read_npy(file)}
        except WgtorchError:
            raise
        except Exception as error:  # numpy, zipfile, zlib and safetensors each have their own.
            raise WgtorchError(f"cannot read it as {suffix}: {error}") from None


def _read_npy(file: IO[bytes]) -> NDArray[Any]:
    """In a type that torch has too: this machine's byte order, and no long double."""
    array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype.type is not np.longdouble:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    require(largest <= np.finfo(np.float64).max, f"it holds {largest!s}, beyond float64")
    return array.astype(np.float64)


def _chosen(keys: Sequence[str], ports: Sequence[InputPort] | None) -> Sequence[str]:
    return [name for name, _, _ in ports or () if name in keys] or keys


def _read_safetensors(path: Path, ports: Sequence[InputPort] | None) -> dict[str, NDArray[Any]]:
    with safetensors.safe_open(utf8_name(path), "numpy") as tensors:
        keys = _chosen(tensors.keys(), ports)
        for key in keys:
            dtype = tensors.get_slice(key).get_dtype()
            require(
                not dtype.startswith(("BF16", "F8", "F6", "F4")),
                f"{brief(key)} is {dtype}, which numpy has no type for. Save it as float32",
            )
        return {key: tensors.get_tensor(key) for key in keys}


def _read_npz(path: Path, ports: Sequence[InputPort] | None) -> dict[str, NDArray[Any]]:
    # A small archive can unpack to anything, so it gets only the room that the inputs could need.
    room = limits.TENSOR_BYTES
    if ports is not None:
        room = 2**26 + sum(8 * math.prod(map(largest, shape)) for _, shape, _ in ports)
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        keys = _chosen(list(members), ports)
        limits.check_limit(sum(members[key].file_size for key in keys), room, "its unpacked size")
        for key in keys:
            with archive.open(members[key]) as file:
                arrays[key] = _read_npy(file)
    return arrays


def check_destination(path: Path, count: int) -> None:
    """Refuse an output file that cannot take `count` arrays, before the work that makes them."""
    suffix = path.suffix.lower()
    require(suffix in _ARRAYS, f"{path}: outputs are written as .npy, .npz or .safetensors")
    problem = f"{path}: .npy holds one array, and there are {count}: use .npz or .safetensors"
    require(suffix in _ARCHIVES or count == 1, problem)


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    check_destination(path, len(arrays))
    suffix = path.suffix.lower()
    with replacing(path) as draft, draft.open("wb") as file:
        if suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
        elif suffix == ".safetensors":
            dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
            file.write(safetensors.numpy.save(dense))
        else:
            # np.savez would take an output called "file" for its own parameter.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array)
