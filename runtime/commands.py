"""Keeps command buffers ready, so that a run starts with a submit and nothing else.

Encoding costs about 6 µs a dispatch, and a small dispatch runs in 3. Two thirds of that cost is
one native call that needs no interpreter lock, so helper threads take it.
"""

from __future__ import annotations

import atexit
import collections
import functools
import queue
import threading
from concurrent.futures import Future

import wgpu

from wgtorch.runtime import native
from wgtorch.runtime.device import is_forked

HELPERS = 3
FEWEST_DISPATCHES = 16
"""Below this, waking a helper takes longer than encoding."""

_Job = tuple[wgpu.GPUCommandEncoder, Future[wgpu.GPUCommandBuffer]]


class Commands:
    """A supply of command buffers for one recording. Its owner serialises the calls."""

    def __init__(self, recording: native.Recording) -> None:
        self._recording: native.Recording | None = recording
        self._ready: collections.deque[Future[wgpu.GPUCommandBuffer]] = collections.deque()

    def take(self) -> wgpu.GPUCommandBuffer:
        assert self._recording is not None
        return self._ready.popleft().result() if self._ready else self._recording.encode()

    def prepare(self) -> None:
        """Call this after a submit, while the GPU is busy."""
        assert self._recording is not None
        helped = len(self._recording) >= FEWEST_DISPATCHES
        while len(self._ready) < (HELPERS if helped else 1):
            job: _Job = self._recording.record(), Future()
            (_helpers().put if helped else _finish)(job)
            self._ready.append(job[1])

    def close(self) -> None:
        while self._ready:
            self._ready.pop().exception()
        self._recording = None


def _finish(job: _Job) -> None:
    encoder, result = job
    try:
        result.set_result(native.finish(encoder))
    except Exception as error:
        result.set_exception(error)


@functools.cache
def _helpers() -> queue.Queue[_Job]:
    """Daemons rather than an executor, which refuses work once the main thread has ended."""
    jobs: queue.Queue[_Job] = queue.Queue()

    def work() -> None:
        while True:
            _finish(jobs.get())
            jobs.task_done()

    for _ in range(HELPERS):
        threading.Thread(target=work, name="wgtorch encoder", daemon=True).start()
    # A helper must not be inside the driver when the process unloads it.
    atexit.register(lambda: is_forked() or jobs.join())
    return jobs
