"""Loading a program."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.program import limits
from wgtorch.program.files import ProgramFiles, as_path, file_errors
from wgtorch.program.limits import check_limit
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.reader import Outline, read_outline
from wgtorch.program.validation import validate
from wgtorch.writing import locked

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_ADVICE = "this is a Git LFS pointer, not the file itself: run `git lfs pull`"
_PADDING = 4096
_PIECE_BYTES = 2**23


def load(path: str | os.PathLike[str]) -> Program:
    """Read and validate a program, given its folder or its `program*.json`.

    The weights are read once, and the constants are read-only views of those bytes. They are not
    memory-mapped: a file that changed later would change the answers, or crash the process.
    """
    digest = hashlib.sha256()
    # Hashing takes longer than reading and validating together, so it goes on beside them.
    with file_errors(f"cannot read {path}"), ThreadPoolExecutor(1) as beside:

        def note(piece: memoryview) -> None:
            if outline.sha256 is not None:
                beside.submit(digest.update, piece)

        files = ProgramFiles.existing(as_path(path))
        with locked(files.json.parent, exclusive=False):
            with located(files.json):
                outline = read_outline(_read_text(files.json))
            with located(files.weights):
                weights = _read_weights(files, outline, note)
        program = outline.fill(weights)
        try:
            with located(files.json):
                validate(program)
        finally:
            require(
                outline.sha256 is None
                or beside.submit(digest.hexdigest).result() == outline.sha256.lower(),
                f"{files.weights}: its SHA-256 is not the 'weightsSha256' of {files.json.name}, "
                "so it is damaged or belongs to another program",
            )
    return program


def _read_text(path: Path) -> bytes:
    require(path.is_file(), "this is not a file")
    check_limit(path.stat().st_size, limits.JSON_BYTES, "the file's byte size")
    text = path.read_bytes()
    require(not text.startswith(_LFS_POINTER), _LFS_ADVICE)
    return text


def _read_weights(
    files: ProgramFiles, outline: Outline, note: Callable[[memoryview], None]
) -> NDArray[np.uint8]:
    path, program = files.current_weights(), files.json.name
    end = max((span.stop for span in outline.ranges.values()), default=0)
    if not end and not path.exists():
        return np.empty(0, np.uint8)
    require(path.is_file(), f"no such file, and {program} needs {end:,} bytes of weights from it")
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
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
        file.seek(0)
        weights = np.empty(size, np.uint8)
        for start in range(0, size, _PIECE_BYTES):
            piece = weights[start : start + _PIECE_BYTES].data
            require(file.readinto(piece) == len(piece), "the file shrank while it was being read")
            note(piece)
    weights.flags.writeable = False
    return weights
