"""Loading a program."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from wgtorch import cache
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.registry import BUILT_IN, OPERATORS
from wgtorch.program import limits
from wgtorch.program.files import ProgramFiles, as_path, file_errors
from wgtorch.program.limits import check_limit
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.reader import Outline, read_outline
from wgtorch.program.validation import validate, vouch_for
from wgtorch.writing import locked

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_ADVICE = "this is a Git LFS pointer, not the file itself: run `git lfs pull`"
_PADDING = 4096
_PIECE_BYTES = 2**22
_MOST_THREADS = 8
_IDENTITIES: weakref.WeakKeyDictionary[Program, bytes] = weakref.WeakKeyDictionary()
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def load(path: str | os.PathLike[str]) -> Program:
    """Read and validate a program, given its folder or its `program*.json`.

    The weights are read once, and the constants are read-only views of those bytes. They are not
    memory-mapped: a file that changed later would change the answers, or crash the process.
    Files that were found sound before, byte for byte, are not validated again.
    """
    with file_errors(f"cannot read {path}"):
        files = ProgramFiles.existing(as_path(path))
        with locked(files.json.parent, exclusive=False):
            with located(files.json):
                outline = read_outline(text := _read_text(files.json))
            with located(files.weights):
                weights = _read_weights(files, outline)
        program = outline.fill(weights)
        # A user's operator can change without notice, so nothing is remembered of its programs.
        if not all(_is_built_in(call.name) for call in program.chain):
            _check(program, files, outline, weights)
            return program
        known = _IDENTITIES[program] = _fingerprint(text, weights)
        if cache.read(name := cache.key(known)) is None:
            _check(program, files, outline, weights)
            cache.write(name, b"")
        else:
            vouch_for(program)
    return program


def identity(program: Program) -> bytes | None:
    """A digest of the files that a program was loaded from, if they alone decide its Plans."""
    return _IDENTITIES.get(program)


def derived(program: Program, source: Program, how: str) -> Program:
    """Note that code of this package, named by `how`, made a program from another alone."""
    if (known := identity(source)) is not None:
        _IDENTITIES[program] = known + how.encode()
    return program


def _is_built_in(name: str) -> bool:
    return name in BUILT_IN and OPERATORS.get(name) is BUILT_IN[name]


def _fingerprint(text: bytes, weights: NDArray[np.uint8]) -> bytes:
    """Unlike the digest in the file, this one is taken on every core."""
    pieces = [memoryview(text), *(weights[piece].data for piece in _pieces(len(weights)))]
    return b"".join(_on_threads(lambda piece: hashlib.sha256(piece).digest(), pieces))


def _check(
    program: Program, files: ProgramFiles, outline: Outline, weights: NDArray[np.uint8]
) -> None:
    """Hashing takes longer than validating, so it goes on beside it."""
    expected = outline.sha256
    with ThreadPoolExecutor(1) as beside:
        digest = beside.submit(hashlib.sha256, weights.data if expected is not None else b"")
        try:
            with located(files.json):
                validate(program)
        finally:
            require(
                expected is None or digest.result().hexdigest() == expected.lower(),
                f"{files.weights}: its SHA-256 is not the 'weightsSha256' of {files.json.name}, "
                "so it is damaged or belongs to another program",
            )


def _pieces(size: int) -> list[slice]:
    return [slice(start, start + _PIECE_BYTES) for start in range(0, size, _PIECE_BYTES)]


def _on_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        return list(threads.map(function, items))


def _read_text(path: Path) -> bytes:
    require(path.is_file(), "this is not a file")
    check_limit(path.stat().st_size, limits.JSON_BYTES, "the file's byte size")
    text = path.read_bytes()
    require(not text.startswith(_LFS_POINTER), _LFS_ADVICE)
    return text


def _read_weights(files: ProgramFiles, outline: Outline) -> NDArray[np.uint8]:
    path, program = files.current_weights(), files.json.name
    end = max((span.stop for span in outline.ranges.values()), default=0)
    if not end and not path.exists():
        return np.empty(0, np.uint8)
    require(path.is_file(), f"no such file, and {program} needs {end:,} bytes of weights from it")
    with path.open("rb") as file:
        size = (status := os.fstat(file.fileno())).st_size
        check_limit(size, limits.TOTAL_BYTES, "the file's byte size")
        require(file.read(len(_LFS_POINTER)) != _LFS_POINTER, _LFS_ADVICE)
        if size < end:
            index, span = next(item for item in outline.ranges.items() if item[1].stop > size)
            raise WgtorchError(
                f"it has {size:,} bytes, but values[{index}] of {program} ends at byte "
                f"{span.stop:,}: the file is truncated or belongs to another program"
            )
        # With no digest to go by, a surplus is the only sign of, say, fp32 weights under an
        # fp16 program, which would otherwise run and give nonsense.
        file.seek(end)
        padded = size - end < _PADDING and not any(file.read())
        require(
            padded or outline.sha256 is not None,
            f"it has {size:,} bytes, but {program} uses {end:,}: it belongs to another program",
        )
    weights = np.empty(size, np.uint8)

    def read(piece: slice) -> None:
        with path.open("rb") as file:
            file.seek(piece.start)
            whole = file.readinto(weights[piece].data) == len(weights[piece])
            same = os.path.samestat(status, os.fstat(file.fileno()))
        require(whole and same, "the file changed while it was being read")

    _on_threads(read, _pieces(size))
    weights.flags.writeable = False
    return weights
