"""Standard output and error that a command can always write to."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_READER_GONE = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)


@contextmanager
def tolerant_streams() -> Iterator[None]:
    """A character that the terminal lacks is escaped, and text that nobody reads is dropped.

    After `| head` or `>&-`, a command still has files to write and a status to give.
    """
    # A closed stream's number would go to the next file, and a driver's messages into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is None or stream.closed:
                stream = stack.enter_context(open(os.devnull, "w"))
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
                stack.enter_context(redirect(cast(TextIO, _OutlivesReader(stream))))
        yield


class _OutlivesReader:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # Python flushes the stream again as it exits, and a failure then changes the status.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if error.errno not in _READER_GONE:
                raise
        return len(text)
