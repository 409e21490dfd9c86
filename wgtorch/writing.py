"""Replacing a file so that no reader, and no crash, ever sees half of it."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wgtorch.errors import WgtorchError, require


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` once it is complete.

    A `durable` one reaches the disk first, so that it survives a power cut too.
    """
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        require(not path.is_dir(), f"cannot write {path}: it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            if durable:
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise WgtorchError(f"cannot write {path}: {error.strerror or error}") from None


def write_file(path: Path, content: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as draft:
        draft.write_bytes(content)
