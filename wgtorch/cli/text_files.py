"""Text files that users write."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from wgtorch.errors import WgtorchError, require


def read_text(path: Path, what: str) -> str:
    """Without a byte order mark, and with every kind of line ending as a newline."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise WgtorchError(f"{path}: cannot read the {what}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise WgtorchError(f"{path}: {what} must be UTF-8 text: {error}") from None
    require("\0" not in text, f"{path}: {what} must be UTF-8 text, which has no null characters")
    return text


def read_json(path: Path, what: str) -> Any:
    try:
        document = json.loads(read_text(path, what))
    except (ValueError, RecursionError) as error:
        raise WgtorchError(f"{path}: the {what} must be JSON: {error}") from None
    require(document is not None, f"{path} holds only null, and no {what}")
    return document
