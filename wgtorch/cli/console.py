"""Where the commands print, and how text and sizes are shown."""

from __future__ import annotations

import json
import re
from typing import Any

from rich.console import Console
from rich.text import Text

console = Console(highlight=False, emoji=False)
"""For results. Wrap text from a file or a model in `plain`, or it is read as markup."""
messages = Console(stderr=True, highlight=False, emoji=False)
"""For progress, warnings and errors, so that standard output can be piped."""


def plain(text: object, style: str = "") -> Text:
    """Text to be shown as it is: no markup, and no escape codes for the terminal to obey."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return Text(re.sub(unsafe, lambda match: ascii(match[0])[1:-1], str(text)), style)


def say(text: object, style: str = "") -> None:
    """A result. Its lines are not broken, so paths and commands in it can be copied."""
    console.print(plain(text, style), soft_wrap=True)


def remark(text: object, style: str = "dim") -> None:
    """The same, on standard error."""
    messages.print(plain(text, style), soft_wrap=True)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
