"""Warnings and errors: how they are shown, and whose are."""

from __future__ import annotations

import inspect
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO, cast

from wgtorch.cli.console import messages, plain


def report(label: str, message: object, style: str = "bold red") -> None:
    messages.print(plain(f"{label}:", style), plain(message), soft_wrap=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Each is a sentence, without the line of source that gave it."""
    log, handler = logging.getLogger("wgtorch"), _Warner(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        log.removeHandler(handler)


@contextmanager
def only_ours() -> Iterator[None]:
    """Hide other libraries' warnings, logs and progress bars."""

    def show(message: Warning | str, category: type[Warning], *origin: Any, **named: Any) -> None:
        # A warning's own file is that of a caller, so the stack has to say who gave it.
        stack = traceback.walk_stack(inspect.currentframe())
        modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
        giver = next(name for name in modules if name not in (__name__, "warnings", "_py_warnings"))
        if giver.partition(".")[0] == "wgtorch" and issubclass(category, UserWarning):
            _show_warning(message)

    muted, messages.file = _Muted(sys.stderr), messages.file
    try:
        with warnings.catch_warnings(), redirect_stderr(cast(TextIO, muted)):
            warnings.showwarning = show
            yield
    finally:
        muted.silent, messages.file = False, cast(TextIO, None)  # It follows sys.stderr again.


def _show_warning(message: Warning | str, *origin: Any, **named: Any) -> None:
    report("warning", message, "yellow")


class _Warner(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _show_warning(record.getMessage())


class _Muted:
    """A library keeps the stream that it finds at import, so this one has to speak again later."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.silent = stream, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return len(text) if self.silent else self._stream.write(text)
