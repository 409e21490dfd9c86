"""Threads for native work that needs no interpreter lock: compiling, packing and encoding.

`concurrent.futures` will not do. Its executors refuse work once the main thread has ended, and its
futures take locks in Python code, where Ctrl-C can leave one held for ever.
"""

from __future__ import annotations

import atexit
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class Job(Generic[_Result]):
    def __init__(self, function: Callable[..., _Result], *arguments: Any) -> None:
        self._work: Callable[[], _Result] | None = functools.partial(function, *arguments)
        self._error: Exception | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> Job[_Result]:
        assert self._work is not None
        try:
            self._result = self._work()
        except Exception as error:
            self._error = error
        self._work = None
        self._unfinished.release()
        return self

    @property
    def succeeded(self) -> bool:
        return self._work is None and self._error is None

    def result(self) -> _Result:
        if self._work is not None:
            with self._unfinished:
                pass
        if self._error is not None:
            raise self._error
        return self._result


def start(function: Callable[..., _Result], *arguments: Any) -> Job[_Result]:
    """Call a function in the background. It may wait only for jobs started before it."""
    job = Job(function, *arguments)
    _jobs().put(job)
    return job


@functools.cache
def _jobs() -> queue.SimpleQueue[Job[Any]]:
    jobs: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()
    count, owner = min(os.cpu_count() or 1, 16), os.getpid()

    def work() -> None:
        while True:
            jobs.get().run()

    def drain() -> None:
        """No worker may be inside the driver when it is unloaded. A forked child has none."""
        if os.getpid() == owner:
            everyone = threading.Barrier(count + 1)
            for _ in range(count):
                jobs.put(Job(everyone.wait))
            everyone.wait()

    for _ in range(count):
        threading.Thread(target=work, name="wgtorch worker", daemon=True).start()
    atexit.register(drain)
    return jobs
