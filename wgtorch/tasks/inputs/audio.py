"""A recording as a model's input: one channel, at the model's rate, read a window at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Generator, Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wgtorch.environment import readable
from wgtorch.errors import require
from wgtorch.program.messages import located
from wgtorch.runtime.inputs import as_numbers

Samples = NDArray[np.float32]
_MOST_CHANNELS = 8
_BLOCK = 2**18
_IN_MEMORY = 2**24


class Recording:
    """A file, or `(samples, their rate)`, read once. A long one is kept in a temporary file.

    So what is wrong with it is known before a model hears any of it. Reading stops once there are
    more than `enough` samples.
    """

    def __init__(self, source: Any, rate: int, enough: float = math.inf) -> None:
        self.rate, self._length = rate, 0
        with contextlib.ExitStack() as stack, located(name_of(source)):
            self._file = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY))
            with contextlib.closing(_blocks(source)) as blocks:
                for samples in _resampled(blocks, rate):
                    self._file.write(samples.tobytes())
                    self._length += len(samples)
                    if self._length > enough:
                        break
            require(self._length, "it has no sound")
            stack.pop_all()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> Samples:
        start, stop, _ = span.indices(self._length)
        self._file.seek(4 * start)
        return np.frombuffer(self._file.read(4 * max(stop - start, 0)), np.float32)

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


class Window(NamedTuple):
    """`before` and `after` count the samples at its ends that are there only as context."""

    samples: Samples
    before: int
    after: int


def load_audio(source: Any, rate: int, enough: float = math.inf) -> Samples:
    """A `Recording` in memory."""
    with Recording(source, rate, enough) as recording:
        return recording[:].copy()


def name_of(source: Any) -> str:
    """What messages call a recording. Anything else is refused."""
    if isinstance(source, str | os.PathLike):
        return readable(os.fsdecode(source))
    paired = isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Real)
    wanted = "a recording is a file or a pair (samples, rate)"
    require(paired or hasattr(source, "read"), f"{wanted}, not {type(source).__name__}")
    return "the recording"


def _blocks(source: Any) -> Generator[tuple[Samples, float], None, None]:
    if not isinstance(source, tuple):
        from wgtorch.tasks.inputs.audio_files import decoded

        yield from decoded(source)
        return
    samples = as_numbers(source[0], "samples")
    require(samples.dtype.kind == "f", f"samples must be floats from -1 to 1, not {samples.dtype}")
    require(samples.size, "it has no sound")
    samples = samples[:, None] if samples.ndim == 1 else samples
    fits = samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS
    require(fits, f"samples must be [time] or [time, channels], not {list(samples.shape)}")
    # Libraries differ on which axis comes first, and the channels are the shorter.
    samples = samples if len(samples) >= samples.shape[1] else samples.T
    for start in range(0, len(samples), _BLOCK):
        yield samples[start : start + _BLOCK].mean(1, dtype=np.float32), source[1]


def _resampled(blocks: Iterable[tuple[Samples, float]], rate: int) -> Iterator[Samples]:
    import soxr

    for own, run in itertools.groupby(blocks, key=lambda block: block[1]):
        require(1000 <= own <= 2**20, f"a rate of {own} samples a second is not that of sound")
        stream = None if own == rate else soxr.ResampleStream(own, rate, 1)
        count = 0
        for samples, _ in run:
            require(np.isfinite(samples).all(), "it holds NaN or infinity")
            count += len(samples)
            yield samples if stream is None else stream.resample_chunk(samples)
        if stream is not None:
            # Less than one sample at the new rate would leave nothing.
            spare = max(math.ceil(own / rate) - count, 0)
            yield stream.resample_chunk(np.zeros(spare, np.float32), last=True)


def windows(samples: Recording, length: int, hop: int) -> Iterator[Window]:
    """Each shares a third of its length with the next, as in transformers' chunked pipeline."""
    context = round(length / 6 / hop) * hop
    start = 0
    while start + length < len(samples):
        yield Window(samples[start : start + length], context * (start > 0), context)
        start += length - 2 * context
    yield Window(samples[start:], context * (start > 0), 0)


def standardised(samples: Samples) -> Samples:
    return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)  # type: ignore[no-any-return]
