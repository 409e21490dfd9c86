"""Writing so that no reader, no other writer and no crash ever meets half of the work."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from wgtorch.environment import readable
from wgtorch.errors import WgtorchError, require


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` once it is complete.

    A `durable` one reaches the disk first, so that it survives a power cut too. A device or
    a pipe is not replaced: the draft is written to it.
    """
    draft = path.with_name(f".{readable(path.name)}.{secrets.token_hex(4)}.partial")
    try:
        require(not path.is_dir(), f"cannot write {path}: it is a folder")
        if _is_stream(path):
            # Writers may seek in their draft, or rename over it, so they still get a real file.
            with tempfile.TemporaryDirectory() as folder:
                yield (draft := Path(folder, readable(path.name)))
                with draft.open("rb") as source, path.open("ab") as target:
                    shutil.copyfileobj(source, target)
            return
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


def _is_stream(path: Path) -> bool:
    """/dev/stdout and /dev/fd/1 count even while they lead to an ordinary file."""
    descriptor = path.is_symlink() and path.parent.resolve().match("/proc/*/fd")
    standard = path.absolute().parent in (Path("/dev"), Path("/dev/fd"))
    return path.exists() and (descriptor or standard or not path.is_file())


def require_writable(path: Path, *, folder: bool = False) -> None:
    """Refuse a destination before the work that fills it. Nothing is written."""
    problem = f"cannot write {path}"
    if os.path.exists(path):
        kinds = "a file, not a folder" if folder else "a folder"
        require(path.is_dir() == folder, f"{problem}: it is {kinds}")
        if not folder and _is_stream(path):
            return
    places = [path, *path.parents] if folder else path.parents
    nearest = next(filter(os.path.lexists, places), Path())
    require(nearest.is_dir(), f"{problem}: {nearest} is not a folder")
    require(os.access(nearest, os.W_OK | os.X_OK), f"{problem}: {nearest} is not writable")


def write_file(path: Path, content: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as draft:
        draft.write_bytes(content)


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Keep other threads' and processes' writes out of a folder, where the file system has locks.

    Nothing is put in the folder, and the system lets go if the holder is killed.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform == "win32":
                from filelock import FileLock

                # Windows locks only files, so one in the user's temporary folder stands for it.
                name = hashlib.sha256(os.fsencode(os.path.normcase(folder.resolve()))).hexdigest()
                stack.enter_context(FileLock(Path(tempfile.gettempdir(), f"wgtorch-{name}.lock")))
            else:
                import fcntl

                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
