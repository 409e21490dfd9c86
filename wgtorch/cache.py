"""The user's cache folder, and the entries in it that only save time.

An entry that is stale, damaged or missing is made again, and one that cannot be written is not
kept. Entries hold shader text, so none is ever looked for beside a program. The folder may
hold anyone's files, so an entry's name ends in a checksum, and no other file is ever touched.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import numpy as np
import platformdirs

from wgtorch.environment import variable
from wgtorch.errors import WgtorchError, require
from wgtorch.writing import write_file

DEFAULT_MEGABYTES = 256
_MOST_ENTRIES = 1000
"""Each write looks at every entry, and the size limit alone has room for 100,000 small ones."""
_CODE = ("wgtorch.ops", "wgtorch.program", "wgtorch.runtime.compiler")
"""The packages that decide what an entry holds."""
_ENTRY_OR_DRAFT = re.compile(r"\.?((\w+)-[0-9a-f]{16})(\.[0-9a-f]{8}\.partial)?")


def folder() -> Path:
    if text := variable("WGTORCH_CACHE"):
        expanded = os.path.expanduser(os.path.expandvars(text))
        problem = f"WGTORCH_CACHE is {text!r}, which starts with an unknown user or variable"
        require(not expanded.startswith(("~", "$", "%")), problem)
        return Path(expanded)
    with suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("wgtorch")).is_absolute():
            return usual
    return Path(os.devnull)  # A user with no home, as in some containers, has no cache.


def key(*parts: bytes) -> str:
    """A name for what this version of the code makes of these parts."""
    digests = (hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(_code_digest() + b"".join(digests)).hexdigest()


def read(name: str) -> bytes | None:
    path = _entries() / _file_name(name)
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
        write_file(newest := _entries() / _file_name(name), stored, durable=False)
        found = []
        for path in filter(_is_ours, _entries().iterdir()):
            with suppress(FileNotFoundError):  # Another process may be doing the same.
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append((path == newest, status.st_mtime_ns, status.st_size, path))
        for count, (_, _, size, path) in enumerate(sorted(found, reverse=True), 1):
            if (room := room - size) < 0 or count > _MOST_ENTRIES:
                path.unlink(missing_ok=True)


def _entries() -> Path:
    return folder() / "compiled"


def _file_name(name: str) -> str:
    return f"{name}-{hashlib.sha256(f'wgtorch cache {name}'.encode()).hexdigest()[:16]}"


def _is_ours(path: Path) -> bool:
    """An entry, or the draft of one that a killed process left."""
    match = _ENTRY_OR_DRAFT.fullmatch(path.name)
    return match is not None and match[1] == _file_name(match[2])


def _limit() -> int:
    text = variable("WGTORCH_CACHE_MB") or str(DEFAULT_MEGABYTES)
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
