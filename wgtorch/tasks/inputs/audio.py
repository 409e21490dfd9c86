"""A recording as a model's input: read, resampled, cut into windows and made a spectrogram."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require
from wgtorch.program.messages import located
from wgtorch.runtime.inputs import as_numbers

Samples = NDArray[np.float32]
_MOST_CHANNELS = 8


@dataclass(frozen=True)
class Mel:
    """A log-mel spectrogram, scaled as Whisper's. A filter is its first bin and its weights."""

    window: Annotated[int, msgspec.Meta(ge=1, le=2**20)]
    filters: tuple[tuple[Annotated[int, msgspec.Meta(ge=0)], tuple[float, ...]], ...]


class Window(NamedTuple):
    """`before` and `after` count the samples at its ends that are there only as context."""

    samples: Samples
    before: int
    after: int


def load_audio(source: Any, rate: int) -> Samples:
    """A file, or `(samples, their rate)`, as one channel at `rate`."""
    import soxr

    named = isinstance(source, str | os.PathLike)
    paired = isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Real)
    wanted = "a recording is a file or a pair (samples, rate)"
    require(named or paired or hasattr(source, "read"), f"{wanted}, not {type(source).__name__}")
    with located(source if named else "the recording"):
        samples, own = (_channels(source[0]), source[1]) if paired else _read(source)
        require(samples.size, "it has no sound")
        require(np.isfinite(samples).all(), "it holds NaN or infinity")
        require(1000 <= own <= 2**20, f"a rate of {own} samples a second is not that of sound")
    mono: Samples = samples.mean(1, dtype=np.float32)
    return mono if own == rate else soxr.resample(mono, own, rate)


def _channels(given: Any) -> NDArray[Any]:
    """Libraries differ on which axis comes first, and the channels are the shorter."""
    samples = as_numbers(given, "samples")
    require(samples.dtype.kind == "f", f"samples must be floats from -1 to 1, not {samples.dtype}")
    samples = samples[:, None] if samples.ndim == 1 else samples
    fits = samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS
    require(fits, f"samples must be [time] or [time, channels], not {list(samples.shape)}")
    return samples if len(samples) >= samples.shape[1] else samples.T


def _read(source: Any) -> tuple[Samples, int]:
    import soundfile

    require(hasattr(source, "read") or os.path.exists(source), "no such file")
    try:
        return soundfile.read(source, dtype="float32", always_2d=True)  # type: ignore[no-any-return]
    except (soundfile.LibsndfileError, TypeError) as error:  # The second is for a .raw file.
        raise WgtorchError(
            f"cannot read it as audio: {getattr(error, 'error_string', error)} WAV, FLAC, MP3, "
            "Ogg and AIFF are read. Convert others with `ffmpeg -i IN OUT.wav`"
        ) from None


def windows(samples: Samples, length: int, hop: int) -> Iterator[Window]:
    """Each shares a third of its length with the next, as in transformers' chunked pipeline."""
    context = round(length / 6 / hop) * hop
    start = 0
    while start + length < len(samples):
        yield Window(samples[start : start + length], context * (start > 0), context)
        start += length - 2 * context
    yield Window(samples[start:], context * (start > 0), 0)


def standardised(samples: Samples) -> Samples:
    return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)  # type: ignore[no-any-return]


def log_mel(samples: Samples, mel: Mel, hop: int, frames: int) -> Samples:
    """Filters x frames. Silence makes up the length."""
    padded = np.pad(np.pad(samples, (0, frames * hop - len(samples))), mel.window // 2, "reflect")
    pieces = np.lib.stride_tricks.sliding_window_view(padded, mel.window)[::hop][:frames]
    power = np.abs(np.fft.rfft(pieces * np.hanning(mel.window + 1)[:-1])) ** 2
    bands = [power[:, first : first + len(weights)] @ weights for first, weights in mel.filters]
    levels = np.log10(np.maximum(bands, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)  # type: ignore[no-any-return]
