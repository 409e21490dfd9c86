"""The user's cache folder, and the entries in it that only save time.

An entry that is stale, damaged or missing is made again, and one that cannot be written is not
kept. Entries hold shader text, so none is ever looked for beside a program.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import numpy as np
import platformdirs

from wgtorch.errors import WgtorchError, require
from wgtorch.writing import write_file

DEFAULT_MEGABYTES = 256
_MOST_ENTRIES = 1000
"""Each write looks at every entry, and the size limit alone has room for 100,000 small ones."""
_CODE = ("wgtorch.ops", "wgtorch.program", "wgtorch.runtime.compiler")
"""The packages that decide what an entry holds."""


def folder() -> Path:
    return Path(os.environ.get("WGTORCH_CACHE") or platformdirs.user_cache_dir("wgtorch"))


def key(*parts: bytes) -> str:
    """A name for what this version of the code makes of these parts."""
    digests = (hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(_code_digest() + b"".join(digests)).hexdigest()


def read(name: str) -> bytes | None:
    path = _entries() / name
    try:
        stored = path.read_bytes() if _limit() else b""
    except OSError:
        return None
    seal, content = stored[:32], stored[32:]
    if seal != _seal(name, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def write(name: str, content: bytes) -> None:
    """Keep an entry, and drop those unused for longest until the rest are within the limits."""
    stored, room = _seal(name, content) + content, _limit()
    if len(stored) > room:
        return
    with suppress(OSError, WgtorchError):
        write_file(_entries() / name, stored, durable=False)
        found = []
        for path in _entries().iterdir():
            with suppress(FileNotFoundError):  # Another process may be doing the same.
                status = path.stat()
                found.append((path.name == name, status.st_mtime_ns, status.st_size, path))
        for count, (_, _, size, path) in enumerate(sorted(found, reverse=True), 1):
            if (room := room - size) < 0 or count > _MOST_ENTRIES:
                path.unlink(missing_ok=True)


def _entries() -> Path:
    """A folder of their own, so that the limit cannot remove a tuning file."""
    return folder() / "compiled"


def _limit() -> int:
    text = os.environ.get("WGTORCH_CACHE_MB") or str(DEFAULT_MEGABYTES)
    require(text.isdecimal(), f"WGTORCH_CACHE_MB must be a whole number, not {text!r}")
    return int(text) * 2**20


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


@functools.cache
def _code_digest() -> bytes:
    digest = hashlib.sha256(np.__version__.encode())
    for package in _CODE:
        for file in _files(resources.files(package)):
            digest.update(hashlib.sha256(file.name.encode() + file.read_bytes()).digest())
    return digest.digest()


def _files(parent: Traversable) -> Iterator[Traversable]:
    for child in sorted(parent.iterdir(), key=lambda child: child.name):
        if child.is_file():
            yield child
        elif child.name != "__pycache__":
            yield from _files(child)
