"""Threads for native work that needs no interpreter lock: compiling, packing and encoding."""

from __future__ import annotations

import atexit
import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Job = tuple[Callable[..., Any], tuple[Any, ...], Future[Any]]


def start(function: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
    """Call a function in the background. It must not wait for other background work."""
    result: Future[_Result] = Future()
    _jobs().put((function, arguments, result))
    return result


def _do(function: Callable[..., Any], arguments: tuple[Any, ...], result: Future[Any]) -> None:
    try:
        result.set_result(function(*arguments))
    except Exception as error:
        result.set_exception(error)


@functools.cache
def _jobs() -> queue.Queue[_Job]:
    """Daemons rather than an executor, which refuses work once the main thread has ended."""
    jobs: queue.Queue[_Job] = queue.Queue()

    def work() -> None:
        while True:
            _do(*jobs.get())
            jobs.task_done()

    for _ in range(min(os.cpu_count() or 1, 16)):
        threading.Thread(target=work, name="wgtorch worker", daemon=True).start()
    # No worker may be inside the driver when the process unloads it. A forked child has none.
    owner = os.getpid()
    atexit.register(lambda: jobs.join() if os.getpid() == owner else None)
    return jobs
