"""Loading a program or a model."""

from __future__ import annotations

import hashlib
import json
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wgtorch import cache
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.registry import BUILT_IN, OPERATORS
from wgtorch.program import limits
from wgtorch.program.digests import PIECE_BYTES, tree_of
from wgtorch.program.files import ProgramFiles, as_path, file_errors
from wgtorch.program.limits import check_limit
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.reader import Document, read_document
from wgtorch.program.validation import validate, vouch_for
from wgtorch.writing import locked

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_ADVICE = "this is a Git LFS pointer, not the file itself: run `git lfs pull`"
_PADDING = 4096
_MOST_THREADS = 16
_IDENTITIES: weakref.WeakKeyDictionary[Program, bytes] = weakref.WeakKeyDictionary()


class _Weights(NamedTuple):
    array: NDArray[np.uint8]
    digests: bytes
    """Of each piece."""


def load(path: str | os.PathLike[str]) -> Program | Model:
    """Read and validate a program or a model, given its folder or its `program*.json`.

    The weights are read once, and the constants are read-only views of those bytes. They are not
    memory-mapped: a file that changed later would change the answers, or crash the process.
    Files that were found sound before, byte for byte, are not validated again.
    """
    with file_errors(f"cannot read {path}"):
        files = ProgramFiles.existing(as_path(path))
        with locked(files.json.parent, exclusive=False):
            with located(files.json):
                document = read_document(text := _read_text(files.json))
            with located(files.weights):
                weights = _read_weights(files, document)
        programs = {name: each.fill(weights.array) for name, each in document.outlines.items()}
        # A user's operator can change without notice, so nothing is remembered of its programs.
        if not all(_is_built_in(call.name) for each in programs.values() for call in each.chain):
            return _checked(programs, files, document, weights)
        known = hashlib.sha256(text).digest() + weights.digests
        for name, program in programs.items():
            _IDENTITIES[program] = known + json.dumps(name).encode()
        if cache.read(entry := cache.key(known)) is None:
            loaded = _checked(programs, files, document, weights)
            cache.write(entry, b"")
            return loaded
        for program in programs.values():
            vouch_for(program)
        return _whole(programs, document)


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


def _whole(programs: dict[str, Program], document: Document) -> Program | Model:
    if document.model is not None:
        return Model(programs, **document.model)
    validate(programs[""])
    return programs[""]


def _checked(
    programs: dict[str, Program], files: ProgramFiles, document: Document, weights: _Weights
) -> Program | Model:
    """Hashing the whole takes longer than validating, so it goes on beside it."""
    expected = document.sha256
    if expected is not None and document.tree_sha256 == tree_of(expected, weights.digests):
        expected = None
    with ThreadPoolExecutor(1) as beside:
        digest = beside.submit(hashlib.sha256, weights.array.data if expected is not None else b"")
        try:
            with located(files.json):
                return _whole(programs, document)
        finally:
            require(
                expected is None or digest.result().hexdigest() == expected.lower(),
                f"{files.weights}: its SHA-256 is not the 'weightsSha256' of {files.json.name}, "
                "so it is damaged or belongs to another program",
            )


def _read_text(path: Path) -> bytes:
    require(path.is_file(), "this is not a file")
    check_limit(path.stat().st_size, limits.JSON_BYTES, "the file's byte size")
    text = path.read_bytes()
    require(not text.startswith(_LFS_POINTER), _LFS_ADVICE)
    return text


def _read_weights(files: ProgramFiles, document: Document) -> _Weights:
    path, program = files.current_weights(), files.json.name
    ranges = [item for each in document.outlines.values() for item in each.ranges.items()]
    end = max((span.stop for _, span in ranges), default=0)
    if not end and not path.exists():
        return _Weights(np.empty(0, np.uint8), b"")
    require(path.is_file(), f"no such file, and {program} needs {end:,} bytes of weights from it")
    with path.open("rb") as file:
        size = (status := os.fstat(file.fileno())).st_size
        check_limit(size, limits.TOTAL_BYTES, "the file's byte size")
        require(file.read(len(_LFS_POINTER)) != _LFS_POINTER, _LFS_ADVICE)
        if size < end:
            index, span = next(item for item in ranges if item[1].stop > size)
            raise WgtorchError(
                f"it has {size:,} bytes, but values[{index}] of {program} ends at byte "
                f"{span.stop:,}: the file is truncated or belongs to another program"
            )
        # With no digest to go by, a surplus is the only sign of, say, fp32 weights under an
        # fp16 program, which would otherwise run and give nonsense.
        file.seek(end)
        padded = size - end < _PADDING and not any(file.read())
        require(
            padded or document.sha256 is not None,
            f"it has {size:,} bytes, but {program} uses {end:,}: it belongs to another program",
        )
    weights = np.empty(size, np.uint8)

    def read(start: int) -> bytes:
        piece = weights[start : start + PIECE_BYTES].data
        with path.open("rb") as file:
            file.seek(start)
            whole = file.readinto(piece) == len(piece)
            same = os.path.samestat(status, os.fstat(file.fileno()))
        require(whole and same, "the file changed while it was being read")
        return hashlib.sha256(piece).digest()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        digests = b"".join(threads.map(read, range(0, size, PIECE_BYTES)))
    weights.flags.writeable = False
    return _Weights(weights, digests)
