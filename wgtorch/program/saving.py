"""Saving a program."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

from wgtorch.program import limits
from wgtorch.program.contents import Contents
from wgtorch.program.files import ProgramFiles, as_path, file_errors
from wgtorch.program.limits import check_limit
from wgtorch.program.validation import validate
from wgtorch.program.writer import write_program


def save(program: Contents, path: str | os.PathLike[str]) -> Path:
    """Write a program to a folder or a `program*.json`, and return the path of the JSON file.

    A save that fails or is killed leaves the earlier program whole.
    """
    validate(program)

    def write(weights: BinaryIO) -> bytes:
        text = write_program(program, weights)
        check_limit(len(text), limits.JSON_BYTES, "the byte size of the program's JSON")
        return text

    with file_errors(f"cannot save to {path}"):
        files = ProgramFiles.destination(as_path(path))
        files.replace(write)
    return files.json
