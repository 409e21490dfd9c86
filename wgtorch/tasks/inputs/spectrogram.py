"""Whisper's log-mel spectrogram of a recording, a window at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from wgtorch.tasks.inputs.audio import Recording, Samples

_RANGE = 8
"""Powers of ten below the loudest level at which levels are cut off."""


@dataclass(frozen=True)
class Mel:
    """The samples in a Fourier `window`. A filter is its first bin and its weights."""

    window: Annotated[int, msgspec.Meta(ge=1, le=2**20)]
    filters: tuple[tuple[Annotated[int, msgspec.Meta(ge=0)], tuple[float, ...]], ...]


class Spectrogram:
    """As transformers makes it of the whole recording, which silence pads to `width` frames."""

    def __init__(self, sound: Recording | Samples, mel: Mel, hop: int, width: int) -> None:
        self._sound, self._mel, self._hop, self._width = sound, mel, hop, width
        self._length = max(len(sound), width * hop)
        self.frames = self._length // hop
        peak = max(self._levels(start).max() for start in range(0, self.frames, width))
        self._floor = peak - _RANGE

    def window(self, start: int = 0) -> Samples:
        """Filters x `width`, from a frame on. Zeros follow the last."""
        levels = (np.maximum(self._levels(start), self._floor) / 4 + 1).astype(np.float32)
        return np.pad(levels, ((0, 0), (0, self._width - levels.shape[1])))

    def _levels(self, start: int) -> Samples:
        size, hop, last = self._mel.window, self._hop, self._length - 1
        count = min(self._width, self.frames - start)
        places = np.arange((count - 1) * hop + size) + start * hop - size // 2
        places = np.abs(last - np.abs(last - np.abs(places)))  # Both ends are mirrored.
        low, high = int(places.min()), int(places.max()) + 1
        samples = self._sound[low:high]
        samples = np.pad(samples, (0, high - low - len(samples)))[places - low]
        pieces = np.lib.stride_tricks.sliding_window_view(samples, size)[::hop]
        spectrum = np.fft.rfft(pieces * np.hanning(size + 1)[:-1]).T
        power = spectrum.real**2 + spectrum.imag**2
        bands = [
            weights @ power[first : first + len(weights)] for first, weights in self._mel.filters
        ]
        return np.log10(np.maximum(bands, 1e-10))
