"""Saving a program or a model."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from wgtorch.program import limits
from wgtorch.program.files import ProgramFiles, as_path, file_errors
from wgtorch.program.limits import check_limit


def save(contents: Callable[[BinaryIO], bytes], path: str | os.PathLike[str]) -> Path:
    """Write to a folder or a `program*.json`, and return the path of the JSON file.

    `contents` streams the weights and returns the JSON. A save that fails or is killed leaves
    what was there whole.
    """

    def write(weights: BinaryIO) -> bytes:
        text = contents(weights)
        check_limit(len(text), limits.JSON_BYTES, "the byte size of the program's JSON")
        return text

    with file_errors(f"cannot save to {path}"):
        files = ProgramFiles.destination(as_path(path))
        files.replace(write)
    return files.json
