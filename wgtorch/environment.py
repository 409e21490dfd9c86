"""Variables and file names as they come: unread by any shell, or in another encoding."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def variable(name: str) -> str:
    """Empty if it is not set. Docker's `--env-file` and cmd's `set` keep quotes and spaces."""
    text = os.environ.get(name, "").strip()
    return text[1:-1].strip() if text[:1] in ("'", '"') and text[0] == text[-1] else text


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. `./~` is a name like any other, and stays one if read again."""
    path = Path(os.path.expanduser(text))
    return path.absolute() if path.parts[:1] == ("~",) else path


def readable(name: str) -> str:
    """A file's name as text that can be stored: bytes that are not UTF-8 become question marks."""
    return name.encode(errors="replace").decode()


def utf8_name(path: str | os.PathLike[str]) -> str:
    """A name that safetensors and torch accept: the path, or else a link that lasts until exit."""
    if readable(text := os.fspath(path)) == text:
        return text
    target = Path(text).absolute()
    atexit.register(shutil.rmtree, links := tempfile.mkdtemp(), ignore_errors=True)
    link = Path(links, readable(target.name))
    if link.name == target.name:  # The folder is linked, so that a writer can rename in it.
        (folder := Path(links, "folder")).symlink_to(target.parent)
        return str(folder / target.name)
    link.symlink_to(target)
    return str(link)
