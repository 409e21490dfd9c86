"""Variables and paths that no shell has read: those of a `.env` file, or after `--output=`."""

from __future__ import annotations

import os
from pathlib import Path


def variable(name: str) -> str:
    """Empty if it is not set. Docker's `--env-file` and cmd's `set` keep quotes and spaces."""
    text = os.environ.get(name, "").strip()
    return text[1:-1].strip() if text[:1] in ("'", '"') and text[0] == text[-1] else text


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. `./~` is a name like any other, and stays one if read again."""
    path = Path(os.path.expanduser(text))
    return path.absolute() if path.parts[:1] == ("~",) else path
